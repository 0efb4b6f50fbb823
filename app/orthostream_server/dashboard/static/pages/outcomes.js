// Editing how each outcome is measured and judged.

import { h, named } from "../view/dom.js";
import { field, input, keyed, menu, showIf } from "./forms.js";

const DIRECTIONS = [
  ["", "Choose…"],
  ["up", "Higher is better"],
  ["down", "Lower is better"],
];
const ROLES = [
  ["goal", "Goal"],
  ["guardrail", "Guardrail"],
  ["secondary", "Secondary"],
];
export const AGGREGATES = [
  ["sum", "Total"],
  ["any", "Whether there is any"],
  ["count", "Count"],
  ["mean", "Average"],
  ["max", "Highest"],
  ["min", "Lowest"],
];
export const QUANTILES = [
  ["0.5", "Median"],
  ["0.9", "90th percentile"],
  ["0.95", "95th percentile"],
  ["0.99", "99th percentile"],
];

/** Which way is better is never assumed: a wrong guess would turn harm into “Ship”. */
export function directionField(chosen = "") {
  const choice = Object.assign(menu(DIRECTIONS, chosen), { required: true });
  return field("direction", "Which way is better", null, choice);
}

/** `given(name)` has the fields that an outcome starts from. */
export function createOutcomes(given = () => ({})) {
  const element = h("div.stack");
  let rows = [];
  const rowsFor = keyed(element, (name) => {
    const { direction, role, margin } = given(name);
    const parts = {
      direction: directionField(direction),
      role: field("role", "Role", "A guardrail must not worsen.", menu(ROLES, role)),
      margin: field(
        "margin",
        "Margin",
        "A change too small to matter.",
        input("2% or 0.5", { value: margin }),
      ),
      aggregate: field("aggregate", "Per user", "How a user's rows become one value.", menu(AGGREGATES)),
      quantile: field(
        "quantile",
        "Statistic",
        "What the arms are compared on.",
        menu([["", "Average"], ...QUANTILES]),
      ),
    };
    const element = h("fieldset.measure", h("legend", named(name)), Object.values(parts));
    return { name, parts, element };
  });
  const valueOf = (part) => (part.hidden ? "" : part.querySelector("input, select").value.trim());

  return {
    element,
    /** `asked` lists the fields that apply. */
    show(names, asked) {
      rows = rowsFor([...new Set(names)]);
      element.hidden = !asked.length || !names.length;
      for (const { parts } of rows) {
        for (const [name, part] of Object.entries(parts)) showIf(asked.includes(name), part);
        if (valueOf(parts.quantile)) showIf(false, parts.aggregate);
      }
    },
    /** A field that was asked for and left empty is null. */
    read: () =>
      rows.map(({ name, parts }) => {
        const asked = Object.entries(parts).filter(([, part]) => !part.hidden);
        const value = (key, part) => (key === "quantile" ? Number(valueOf(part)) : valueOf(part)) || null;
        return { name, ...Object.fromEntries(asked.map(([key, part]) => [key, value(key, part)])) };
      }),
  };
}
