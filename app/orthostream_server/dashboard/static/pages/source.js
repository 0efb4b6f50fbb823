// The page of one source: what it has had, its metrics and experiments, and what it could not use.

import { h, named, pager, patch, sectionHead } from "../view/dom.js";
import { directionText } from "../view/effects.js";
import { bytes, count, duration, inWords } from "../view/format.js";
import { stats } from "../view/summary.js";
import { read, sourcePath, streamLink, write } from "./api.js";
import { poll } from "./connection.js";
import { createConvention } from "./convention.js";
import { openDialog } from "./forms.js";
import { definitionText, openMetricDialog } from "./metric.js";
import { problemList, unusableProblems } from "./review.js";
import { createSender, settings } from "./send.js";
import { unusableCount } from "./sources.js";

export async function sourcePage(main, signal, name) {
  const [editing, body, foot] = [h("div.controls"), h("div.view"), h("div.stack")];
  const [events, experiments] = [pager(15, draw), pager(15, draw)];
  main.append(
    h("header.page-head", h("div", h("h1", name), h("p.note", "Source")), editing),
    h("div.stack", body, foot),
  );
  document.title = `${name} · Orthostream`;
  let source, shownSpec;

  function editFields() {
    const convention = createConvention(source.spec);
    const seen =
      source.fields.length > 0 && h("p", "Its events have: ", named(source.fields.join(", ")), ".");
    const note = h("p", "The events that it keeps are read again, and its streams are rebuilt.");
    openDialog("Edit its fields", [note, seen, convention.element], "Save", () =>
      write(sourcePath(name), "PATCH", convention.read()).then(refresh),
    );
  }

  function draw() {
    const add = h("button", { onclick: () => openMetricDialog(source, refresh) }, "Add a metric");
    patch(editing, h("button", { onclick: editFields }, "Edit its fields"));
    patch(
      body,
      overview(source),
      h("section.card", sectionHead("Experiments"), experimentsTable(source, experiments)),
      h("section.card", sectionHead("Metrics", null, add), metricsTable(source)),
      h("section.card", sectionHead("Events"), eventsTable(source, events)),
      h(
        "section.card",
        sectionHead("Unusable events", "These are kept, and count in no test."),
        unusableList(source),
      ),
    );
  }

  async function refresh() {
    source = await read(sourcePath(name), signal);
    if (!shownSpec)
      foot.append(createSender("source", name, source.spec, exampleEvent(source.spec), signal), h("div"));
    if (shownSpec !== JSON.stringify(source.spec))
      foot.lastChild.replaceWith(settings("source", name, source.spec));
    shownSpec = JSON.stringify(source.spec);
    draw();
  }

  await poll(signal, refresh);
}

function overview(source) {
  const { events, duplicates, archive, spec, problems, streams, current } = source;
  const links = streams.map((name, index) => [index > 0 && ", ", h("a", { href: streamLink(name) }, name)]);
  return h(
    "section.card.summary",
    h(
      "div.conclusion",
      h(
        "div.words",
        events > 0
          ? problemList([...problems, ...unusableProblems(source)])
          : h("h2.headline", current ? "Waiting for the first events." : "Counting…"),
        h("p.feeds", streams.length ? ["It feeds ", links, "."] : "It feeds no stream yet."),
        !current && h("p.note", "The latest events are stored, and still being counted by a worker."),
      ),
    ),
    stats([
      ["Events", count(events)],
      ["Duplicates", count(duplicates)],
      ["Unusable", count(unusableCount(source))],
      ["Archive", bytes(archive.bytes)],
      ["Kept for", duration(spec.retention)],
    ]),
  );
}

function plainTable(titles, rows, whenEmpty) {
  const row = ([label, ...cells]) => h("tr", h("th", { scope: "row" }, named(label)), cells);
  return rows.length
    ? h("table.plain", h("thead", h("tr", titles)), h("tbody", rows.map(row)))
    : h("p.note", whenEmpty);
}

function experimentsTable({ name, experiments, spec }, pages) {
  const row = ([experiment, arms]) => {
    const href = `#/new?${new URLSearchParams({ source: name, experiment })}`;
    const counts = Object.entries(arms).map(([arm, n], index) => [
      index > 0 && ", ",
      named(arm || "(no arm)"),
      `\u00a0${count(n)}`,
    ]);
    return [
      experiment,
      h("td", counts),
      h("td.number", h("a.button", { href, "aria-label": `Analyse ${experiment}` }, "Analyse")),
    ];
  };
  const all = Object.entries(experiments);
  const titles = [h("th", "Experiment"), h("th", "Exposures by arm"), h("td")];
  return [
    plainTable(titles, pages.take(all).map(row), `No “${spec.exposure.event}” event has come yet.`),
    pages.more(all),
  ];
}

function metricsTable({ spec }) {
  const row = ([name, metric]) => {
    const direction = metric.direction && h("div.note", directionText(metric));
    return [name, h("td", definitionText(metric), direction)];
  };
  const titles = [h("th", "Metric"), h("th", "Definition")];
  return plainTable(
    titles,
    Object.entries(spec.metrics).map(row),
    "None yet. A metric is defined once, for every test.",
  );
}

function eventsTable(source, pages) {
  const all = Object.entries(source.event_names).sort(([, a], [, b]) => b - a);
  const rows = pages.take(all).map(([name, n]) => [name, h("td.number", count(n))]);
  return [plainTable([h("th", "Event"), h("th.number", "Count")], rows, "None yet."), pages.more(all)];
}

function unusableList({ unusable }) {
  const item = ([cause, { count: n, meaning, examples }]) =>
    h(
      "li",
      h("strong", `${inWords(cause)}: ${count(n)}. `),
      meaning,
      examples
        .filter((example) => Object.keys(example).length) // an example has only the fields that the spec names
        .map((example) => h("p.example", JSON.stringify(example))),
    );
  const causes = Object.entries(unusable);
  return causes.length ? h("ul.stack", causes.map(item)) : h("p.note", "None.");
}

function exampleEvent({ unit, time, event, exposure }) {
  const when = new Date().toISOString();
  return {
    [unit[0]]: "id-1",
    [time]: when,
    [event]: exposure.event,
    [exposure.experiment]: "example",
    [exposure.arm]: "A",
  };
}
