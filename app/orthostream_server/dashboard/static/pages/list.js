// The list of streams, from one request every two seconds however many there are.

import { badge, clipped, h, pager, patch } from "../view/dom.js";
import { modelTitle, side, writer } from "../view/effects.js";
import { ago, count, counted, liftText, rate, UNKNOWN } from "../view/format.js";
import { effectValue, intervalPlot } from "../view/intervals.js";
import { standing } from "../view/summary.js";
import { pause, read, streamLink } from "./api.js";
import { stayConnected } from "./connection.js";
import { copyable, curl } from "./send.js";

const EVERY = 2; // seconds
const WHILE_HIDDEN = 30;
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

export async function listPage(main, signal) {
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter streams",
    hidden: true,
    oninput: draw,
  });
  const [tally, body] = [h("p.note", "Loading…"), h("div")];
  const controls = h("div.controls", filter, h("a.button.primary", { href: "#/new" }, "New stream"));
  const pages = pager(100, draw);
  let streams = [];
  main.append(h("header.page-head", h("div", h("h1", "Streams"), tally), controls), body);
  document.title = "Streams · Orthostream";

  function draw() {
    const wanted = filter.value.trim().toLowerCase();
    const matching = streams.filter((stream) =>
      `${stream.name} ${standing(stream)[2]}`.toLowerCase().includes(wanted),
    );
    const unreliable = streams.filter(({ status }) => status === "unreliable").length;
    filter.hidden = streams.length < 8 && !wanted;
    tally.textContent =
      counted(streams.length, "stream") + (unreliable ? ` · ${count(unreliable)} unreliable` : "");
    if (!streams.length) {
      if (!body.querySelector(".empty")) body.replaceChildren(welcome());
      return;
    }
    const nothing = !matching.length && h("p.note", "No stream matches the filter.");
    patch(body, h("section.card.listing", table(pages.take(matching)), nothing, pages.more(matching)));
  }

  await stayConnected(signal, async (heard) => {
    while (!signal.aborted) {
      streams = (await read("v1/streams", signal)).streams.sort((a, b) => inOrder(a.name, b.name));
      heard();
      draw();
      await pause(document.hidden ? WHILE_HIDDEN : EVERY, signal, "visibilitychange");
    }
  });
}

function table(streams) {
  const titles = [h("th", "Stream"), h("th", "Status"), h("th", { colspan: 2 }, "Leading effect")];
  const numbers = ["Observations", "Rate", "Pending", "Last event"].map((title) => h("th.number", title));
  return h("table.streams", h("thead", h("tr", titles, numbers)), h("tbody", streams.map(row)));
}

function row(stream) {
  const { name, model, leading } = stream;
  const known = leading?.estimate != null;
  const colour = known && stream.status === "ready" && side(leading) ? "info" : "plain";
  const figure = (label, text) => h("td.number", { "data-label": label }, text);
  return h(
    "tr",
    { onclick: (event) => event.target.closest("a") || location.assign(streamLink(name)) },
    h(
      "th",
      { scope: "row" },
      h("a", { href: streamLink(name) }, clipped(name)),
      h("div.note", clipped(modelTitle(model) ?? "See the server's log")),
    ),
    h("td.standing", badge(...standing(stream))),
    h("td.leading", known ? leadingText(model, leading, colour) : h("span.note", UNKNOWN)),
    h("td.drawn", leading?.cs && intervalPlot(leading, colour)),
    figure("Observations", count(stream.n)),
    figure("Rate", rate(stream.event_rate)),
    figure("Pending", count(stream.pending)),
    figure("Last event", ago(stream.last_event_age)),
  );
}

function leadingText(model, effect, colour) {
  const { arm, term, outcome } = effect;
  const range = effect.cs ? writer(model, effect).range(effect.cs) : "no interval";
  const cause = arm == null ? (term ?? "Effect") : /^\d+$/.test(arm) ? `Arm ${arm}` : arm;
  const lift = effect.lift && `lift ${liftText(effect.lift.estimate)}`;
  return [
    h("div", effectValue(model, effect, colour), " ", h("span.note", range)),
    h("div.note", clipped([`${cause} on ${outcome}`, arm != null && term, lift].filter(Boolean).join(" · "))),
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
