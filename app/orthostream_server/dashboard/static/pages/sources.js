// The list of sources, and the form that creates one.

import { badge, h, patch } from "../view/dom.js";
import { count, counted } from "../view/format.js";
import { read, sourceLink, sourcePath } from "./api.js";
import { poll } from "./connection.js";
import { createConvention } from "./convention.js";
import { createAnew } from "./create.js";
import { checkedName, errorPlace, field, input, NAME_HINT, submitting } from "./forms.js";

const WHAT_IT_IS =
  "A source takes a product's whole event stream once, keeps it, and feeds any number of tests.";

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
  const [failure, name, convention] = [errorPlace(), input("shop", { required: true }), createConvention()];
  const onsubmit = submitting(failure, async () => {
    const chosen = checkedName(name.value);
    await createAnew(sourcePath(chosen), chosen, convention.read());
    location.hash = sourceLink(chosen);
  });
  const form = h(
    "form.card.form",
    { onsubmit },
    field("name", "Name", NAME_HINT, name),
    h("p", "Leave the rest empty if your events come from Segment or RudderStack. You can change it later."),
    convention.element,
    failure,
    h("div.controls", h("button.primary", "Create source"), h("a.button", { href: "#/sources" }, "Cancel")),
  );
  main.append(
    h("div.narrow", h("header.page-head", h("div", h("h1", "New source"), h("p.note", WHAT_IT_IS))), form),
  );
  document.title = "New source · Orthostream";
}
