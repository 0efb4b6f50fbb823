// The list of sources, and the form that creates one.

import { badge, h, patch } from "../view/dom.js";
import { count, counted } from "../view/format.js";
import { read, sourceLink, sourcePath } from "./api.js";
import { poll } from "./connection.js";
import { createAnew } from "./create.js";
import { checkedName, errorPlace, field, input, NAME_HINT, splitNames, submitting } from "./forms.js";

const WHAT_IT_IS =
  "A source takes a product's whole event stream once, keeps it, and feeds any number of tests.";
// Each field's label, and its value in Segment's convention, which is the default.
const FIELDS = {
  unit: ["User ids", "userId, anonymousId"],
  time: ["Time", "timestamp"],
  event: ["Event name", "event"],
  event_id: ["Event id", "messageId"],
};
const EXPOSURE = {
  event: ["The exposure event", "Experiment Viewed"],
  experiment: ["Its experiment", "properties.experiment_id"],
  arm: ["Its arm", "properties.variation_id"],
};

export const unusableCount = ({ unusable }) =>
  Object.values(unusable).reduce((total, cause) => total + cause.count, 0);

export async function sourcesPage(main, signal) {
  const body = h("div");
  const create = h("a.button.primary", { href: "#/new-source" }, "New source");
  main.append(h("header.page-head", h("div", h("h1", "Sources"), h("p.note", WHAT_IT_IS)), create), body);
  document.title = "Sources · Orthostream";
  await poll(signal, async () => {
    const { sources } = await read("v1/sources", signal);
    patch(
      body,
      sources.length ? h("ul.stack", sources.map(card)) : h("div.card.empty", h("h2", "No sources yet")),
    );
  });
}

function card(source) {
  const { name, events, experiments, spec, problems } = source;
  const facts = [counted(events, "event"), counted(Object.keys(experiments).length, "experiment")];
  const unusable = unusableCount(source);
  return h(
    "li.card.source",
    h("a", { href: sourceLink(name) }, name),
    h("span.note", [...facts, counted(Object.keys(spec.metrics).length, "metric")].join(" · ")),
    problems.length > 0 && badge("warn", "warning", counted(problems.length, "problem")),
    unusable > 0 && badge("warn", "warning", `${count(unusable)} unusable`),
  );
}

export function newSourcePage(main) {
  const [failure, name] = [errorPlace(), input("shop", { required: true })];
  const group = (questions) => {
    const entries = Object.entries(questions).map(([key, [label, usual]]) => [
      key,
      label,
      h("input", { placeholder: usual }),
    ]);
    const given = () => entries.filter(([, , control]) => control.value.trim());
    return {
      element: h(
        "div.halves",
        entries.map(([key, label, control]) => field(key, label, null, control)),
      ),
      read: () => Object.fromEntries(given().map(([key, , control]) => [key, control.value.trim()])),
    };
  };
  const [general, exposure] = [group(FIELDS), group(EXPOSURE)];
  const onsubmit = submitting(failure, async () => {
    const [chosen, { unit, ...fields }] = [checkedName(name.value), general.read()];
    await createAnew(sourcePath(chosen), chosen, {
      ...fields,
      unit: unit && splitNames(unit),
      exposure: exposure.read(),
    });
    location.hash = sourceLink(chosen);
  });
  const form = h(
    "form.card.form",
    { onsubmit },
    field("name", "Name", NAME_HINT, name),
    h("p", "Where do your events keep these? Leave them empty if they come from Segment or RudderStack."),
    general.element,
    exposure.element,
    failure,
    h("div.controls", h("button.primary", "Create source"), h("a.button", { href: "#/sources" }, "Cancel")),
  );
  main.append(
    h("div.narrow", h("header.page-head", h("div", h("h1", "New source"), h("p.note", WHAT_IT_IS))), form),
  );
  document.title = "New source · Orthostream";
}
