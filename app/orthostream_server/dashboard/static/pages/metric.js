// Defining a metric of a source.

import { h } from "../view/dom.js";
import { quantileName } from "../view/format.js";
import { sourcePath, write } from "./api.js";
import { field, input, menu, Mistake, openDialog, showIf, suggestingField } from "./forms.js";
import { AGGREGATES, directionField, QUANTILES } from "./outcomes.js";

const KINDS = [
  ...AGGREGATES.map(([kind, title]) => [kind, `${title}, for each user`]),
  ...QUANTILES.map(([kind, title]) => [kind, `${title} of all events`]),
  ["steps", "Funnel"],
  ["ratio", "Ratio of two metrics"],
];

/** The fields of a source's events, but those that say who did what and when. */
export function freeFields({ fields, spec: { unit, time, event, event_id: id, exposure } }) {
  const used = [...unit, time, event, id, exposure.experiment, exposure.arm];
  return fields.filter((one) => !used.includes(one));
}

/** A metric's definition in words. */
export function definitionText({
  event,
  value,
  aggregate = "sum",
  quantile,
  steps,
  numerator,
  denominator,
  where,
}) {
  const events = (names) => [names].flat().join(" or ");
  const filter = where && Object.keys(where).length ? `, where ${JSON.stringify(where)}` : "";
  if (numerator) return `${numerator} per ${denominator}`;
  if (steps?.length)
    return `Funnel: ${steps.map((step) => events(step.event ?? step)).join(", then ")}${filter}`;
  if (aggregate === "any") return `Whether there is any ${events(event)}${filter}`;
  if (!value || aggregate === "count") return `Count of ${events(event)}${filter}`;
  return `${quantile ? quantileName(quantile) : new Map(AGGREGATES).get(aggregate)} of ${value} in ${events(event)}${filter}`;
}

/** `onSaved` is given the new metric's name. */
export function openMetricDialog(source, onSaved) {
  const form = createMetricForm(source, true);
  openDialog("Add a metric", form.element, "Add", () => form.save().then(onSaved));
}

/** `save` adds the metric to the source, and gives its name. */
export function createMetricForm(source, asksDirection) {
  const [name, kind] = [input("revenue", { required: true }), menu(KINDS)];
  const question = (key, label, hint, example, several = false) =>
    suggestingField(key, label, hint, input(example, { required: true }), () => several);
  const parts = {
    event: question("event", "Event", null, "Order Completed", true),
    value: question("value", "Value", "The field that holds the number.", "properties.total"),
    steps: question("steps", "Steps", "The events, in their order.", "Cart Viewed, Order Completed", true),
    numerator: question("numerator", "Numerator", null, "revenue"),
    denominator: question("denominator", "Denominator", null, "orders"),
  };
  const direction = asksDirection && directionField();
  const element = h(
    "div.form",
    { oninput: refresh },
    h("div.halves", field("metric-name", "Name", null, name), field("kind", "What to measure", null, kind)),
    Object.values(parts).map((part) => part.element),
    direction,
  );
  let saved = null;

  function asked() {
    if (kind.value === "steps") return ["steps"];
    if (kind.value === "ratio") return ["numerator", "denominator"];
    return ["any", "count"].includes(kind.value) ? ["event"] : ["event", "value"];
  }

  function refresh() {
    const [events, metrics] = [Object.keys(source.event_names), Object.keys(source.spec.metrics)];
    const known = {
      event: events,
      steps: events,
      value: freeFields(source),
      numerator: metrics,
      denominator: metrics,
    };
    for (const [key, part] of Object.entries(parts)) {
      showIf(asked().includes(key), part.element);
      part.suggest(known[key]);
    }
  }

  async function save(more = { direction: direction.querySelector("select").value }) {
    const metric = name.value.trim();
    if (!metric) throw new Mistake("Give it a name.");
    if (metric !== saved && Object.hasOwn(source.spec.metrics, metric))
      throw new Mistake(`That name is taken: the source has a metric “${metric}”. Choose another.`);
    const value = (key) => (["event", "steps"].includes(key) ? parts[key].chosen() : parts[key].chosen()[0]);
    const fields = Object.fromEntries(asked().map((key) => [key, value(key)]));
    if (fields.event)
      fields[Number(kind.value) ? "quantile" : "aggregate"] = Number(kind.value) || kind.value;
    await write(sourcePath(source.name), "PATCH", { metrics: { [metric]: { ...fields, ...more } } });
    return (saved = metric);
  }

  refresh();
  return { element, refresh, save };
}
