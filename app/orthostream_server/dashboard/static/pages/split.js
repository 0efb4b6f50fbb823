// Editing the shares of a test's arms.

import { h, named } from "../view/dom.js";
import { keyed, Mistake } from "./forms.js";

/** `shares` are those to start from. An arm left empty gets an equal part of what remains. */
export function createSplit(legend, shares = new Map()) {
  const holder = h("div.shares");
  const hint = "In percent. Arms left empty share what remains equally.";
  const element = h(
    "fieldset.field",
    { "data-field": "split" },
    h("legend", legend),
    holder,
    h("p.note", hint),
  );
  const rowsFor = keyed(holder, (arm) => {
    const value = shares.has(arm) ? Number((100 * shares.get(arm)).toFixed(4)) : null;
    const share = h("input", { type: "number", min: 0, max: 100, step: "any", value, oninput: refresh });
    return { arm, share, element: h("label", named(arm), share) };
  });
  let rows = [];

  function remainder() {
    const given = rows.filter(({ share }) => share.value !== "");
    const total = given.reduce((sum, { share }) => sum + share.valueAsNumber, 0);
    return {
      total,
      each: given.length < rows.length ? Math.max(100 - total, 0) / (rows.length - given.length) : null,
    };
  }

  function refresh() {
    for (const { share } of rows) share.placeholder = Number(remainder().each?.toFixed(1) ?? 0);
  }

  return {
    element,
    show(arms) {
      rows = rowsFor(arms);
      refresh();
    },
    read() {
      const { total, each } = remainder();
      if (total > 101 || (each == null && total < 99))
        throw new Mistake(`The shares add up to ${Number(total.toFixed(2))}%. Make them add up to 100%.`);
      const shareOf = ({ share }) => (share.value === "" ? each : share.valueAsNumber) / 100;
      return Object.fromEntries(rows.map((row) => [row.arm, shareOf(row)]));
    },
  };
}
