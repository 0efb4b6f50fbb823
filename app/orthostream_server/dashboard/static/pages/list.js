// The list of streams, from one request every two seconds however many there are. Those that need attention lead.

import { badge, chooser, h, named, pager, patch } from "../view/dom.js";
import { modelTitle, side, writer } from "../view/effects.js";
import { ago, count, counted, inOrder, liftText, rate, UNKNOWN } from "../view/format.js";
import { effectValue, intervalPlot } from "../view/intervals.js";
import { appearance } from "../view/summary.js";
import { read, streamLink } from "./api.js";
import { poll } from "./connection.js";
import { copyable, curl } from "./send.js";

const MOST_URGENT_FIRST = [
  "roll_back",
  "broken",
  "unavailable",
  "stalled",
  "unreliable",
  "nothing_counted",
  "ship",
];

const VERDICT_TONES = { ship: "good", roll_back: "bad", rolled_back: "bad" };

function urgency({ attention, standing, closed }) {
  const place = MOST_URGENT_FIRST.indexOf(standing);
  if (attention) return place < 0 ? MOST_URGENT_FIRST.length : place;
  return MOST_URGENT_FIRST.length + 1 + closed;
}

/** The filter is kept in the address, so that Back and a shared link return to it. */
export async function listPage(main, signal, query) {
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter streams",
    value: query.get("filter"),
    hidden: true,
    oninput: () => remember("filter", filter.value),
  });
  const [tally, shelves, body] = [h("p.note", "Loading…"), h("div.controls"), h("div")];
  const controls = h("div.controls", shelves, filter, h("a.button.primary", { href: "#/new" }, "New stream"));
  const pages = pager(100, draw);
  let streams = [];
  main.append(h("header.page-head", h("div", h("h1", "Streams"), tally), controls), body);
  document.title = "Streams · Orthostream";

  function remember(name, value) {
    if (value) query.set(name, value);
    else query.delete(name);
    history.replaceState(null, "", query.size ? `#/?${query}` : "#/");
    draw();
  }

  function draw() {
    const [wanted, shelf] = [filter.value.trim().toLowerCase(), query.get("show") ?? ""];
    const onShelf = streams.filter(({ archived }) => archived === (shelf === "archived"));
    const matching = onShelf.filter(({ name, standing, closed }) =>
      `${name} ${appearance(standing)[2]} ${closed ? "closed" : ""}`.toLowerCase().includes(wanted),
    );
    const urgent = onShelf.filter(({ attention }) => attention).length;
    const options = [
      ["", "Current"],
      ["archived", "Archived"],
    ];
    filter.hidden = !streams.length;
    tally.textContent =
      counted(onShelf.length, "stream") +
      (urgent ? ` · ${count(urgent)} need${urgent > 1 ? "" : "s"} attention` : "");
    const choice = chooser("Which streams", options, shelf, (chosen) => remember("show", chosen));
    patch(shelves, (shelf || streams.some(({ archived }) => archived)) && choice);
    if (!streams.length) {
      if (!body.querySelector(".empty")) body.replaceChildren(welcome());
      return;
    }
    const nothing = h("p.note", wanted ? "No stream matches the filter." : "There is none here.");
    patch(
      body,
      h(
        "section.card.listing",
        matching.length ? table(pages.take(matching)) : nothing,
        pages.more(matching),
      ),
    );
  }

  await poll(signal, async () => {
    streams = (await read("v1/streams", signal)).streams;
    streams.sort((a, b) => urgency(a) - urgency(b) || inOrder(a.name, b.name));
    draw();
  });
}

function table(streams) {
  const titles = [h("th", "Stream"), h("th", "Status"), h("th", { colspan: 2 }, "Leading effect")];
  const numbers = ["Observations", "Rate", "Pending", "Last event"].map((title) => h("th.number", title));
  return h("table.streams", h("thead", h("tr", titles, numbers)), h("tbody", streams.map(row)));
}

function row(stream) {
  const { name, model, standing, leading, attention } = stream;
  const known = leading?.estimate != null && stream.status === "ready" && standing !== "rebuilding";
  const colour = known && side(leading) ? (VERDICT_TONES[standing] ?? "info") : "plain";
  const figure = (label, text) => h("td.number", { "data-label": label }, text);
  const kind = [model && modelTitle(model), stream.closed && "closed"].filter(Boolean).join(" · ");
  return h(
    "tr",
    { onclick: (event) => event.target.closest("a") || location.assign(streamLink(name)) },
    h("th", { scope: "row" }, h("a", { href: streamLink(name) }, named(name)), h("div.note", kind)),
    h("td.standing", badge(...appearance(standing)), attention && h("p.note.reason", attention)),
    h("td.leading", known ? leadingText(stream, colour) : h("span.note", UNKNOWN)),
    h("td.drawn", known && leading.cs && intervalPlot(leading, colour)),
    figure("Observations", count(stream.n)),
    figure("Rate", stream.n == null ? UNKNOWN : rate(stream.event_rate)),
    figure("Pending", count(stream.pending)),
    figure("Last event", ago(stream.last_event_age)),
  );
}

function leadingText({ model, leading: effect, leading_title: title }, colour) {
  const range = effect.cs ? writer(model, effect).range(effect.cs) : "no interval";
  const lift = effect.lift && ` · lift ${liftText(effect.lift.estimate, effect.lift.cs)}`;
  return [
    h("div", effectValue(model, effect, colour), " ", h("span.note", range)),
    h("div.note", named(title ?? effect.outcome), lift),
  ];
}

function welcome() {
  const spec = `{"outcomes": ["revenue"], "treatment": "variant",
       "control": "A", "allocation": {"A": 0.5, "B": 0.5}}`;
  return h(
    "div.card.empty",
    h("h2", "No streams yet"),
    h("p", "A stream estimates an effect from the events that you send it, in files or from your code."),
    h("a.button.primary", { href: "#/new" }, "Create a stream"),
    copyable("Or from a terminal", curl("v1/streams/checkout", spec, "-X PUT ")),
  );
}
