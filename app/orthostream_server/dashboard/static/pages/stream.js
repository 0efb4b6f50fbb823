// The page of one stream.

import { h, patch } from "../view/dom.js";
import { standing, subtitle } from "../view/summary.js";
import { chartedOutcome, createView } from "../view/view.js";
import { explain, request, streamPath } from "./api.js";
import { stayConnected } from "./connection.js";
import { follow } from "./feed.js";
import { copyable, createSender } from "./send.js";

/** `file`, if given, is sent as soon as the page has the stream's spec. */
export async function streamPage(main, signal, name, file) {
  const [description, failure] = [h("p.note", "Loading…"), h("p.error", { role: "alert" })];
  const [actions, body] = [h("div.controls"), h("div.stack")];
  main.append(h("header.page-head", h("div", h("h1", name), description), actions), failure, body);
  document.title = `${name} · Orthostream`;
  const reporting = (action) => () =>
    action(name).then(
      () => patch(failure),
      (error) => patch(failure, explain(error)),
    );
  let current, queued;

  // Everything that depends on the spec is rebuilt if the stream is deleted and created anew.
  function build({ spec, activity }) {
    current?.lifetime.abort();
    const lifetime = new AbortController();
    const ended = AbortSignal.any([signal, lifetime.signal]);
    const view = createView(() => dispatchEvent(new Event("outcomechange")));
    const sender = createSender(name, spec, ended);
    ended.addEventListener("abort", view.destroy);
    const settings = h(
      "details.card",
      h("summary", "Spec and settings"),
      copyable("The spec, with its defaults", JSON.stringify(spec, null, 2)),
      h("button.danger", { onclick: reporting(remove) }, "Delete this stream"),
    );
    description.textContent = subtitle(spec);
    actions.replaceChildren(
      h("button", { onclick: () => sender.element.querySelector("input").focus() }, "Send events"),
      h("button", { onclick: reporting(exportHistory) }, "Export CSV"),
    );
    body.replaceChildren(sender.outcome, view.element, sender.element, settings);
    current = { view, lifetime, created: activity.created };
    if (file) sender.send(file);
    file = null;
  }

  function draw() {
    if (!signal.aborted) current.view.show(queued);
    queued = null;
  }

  function show(data) {
    if (data.activity.created !== current?.created) build(data);
    document.title = `${standing(data.result)[2]} · ${name} · Orthostream`;
    if (!queued) requestAnimationFrame(draw);
    queued = data;
  }

  await stayConnected(signal, (heard) =>
    follow(name, {
      signal,
      chartedOutcome: (spec, result) => chartedOutcome(spec, result, current?.view.chosenOutcome()),
      show(data) {
        heard();
        show(data);
      },
    }),
  );
}

async function exportHistory(name) {
  const response = await request(`${streamPath(name)}/history?format=csv`);
  const href = URL.createObjectURL(await response.blob());
  h("a", { href, download: `${name}-history.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function remove(name) {
  if (!confirm(`Delete “${name}”, with its estimate and history? This cannot be undone.`)) return;
  await request(streamPath(name), { method: "DELETE" });
  location.hash = "#/";
}
