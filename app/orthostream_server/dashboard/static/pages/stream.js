// The page of one stream.

import { badge, h, patch } from "../view/dom.js";
import { armColumn } from "../view/effects.js";
import { appearance, subtitle } from "../view/summary.js";
import { chartedOutcome, createView } from "../view/view.js";
import { explain, request, sourceLink, streamPath } from "./api.js";
import { stayConnected } from "./connection.js";
import { follow } from "./feed.js";
import { attempt, errorPlace } from "./forms.js";
import { managingButtons } from "./manage.js";
import { createSender, deleteButton, settings } from "./send.js";

export async function streamPage(main, signal, name) {
  const [description, failure] = [h("p.note", "Loading…"), errorPlace()];
  const [downloads, managing, body] = [h("div.controls"), h("div.controls.managing"), h("div.stack")];
  main.append(
    h("header.page-head", h("div", h("h1", name), description), downloads),
    managing,
    failure,
    body,
  );
  document.title = `${name} · Orthostream`;
  const reporting = (action) => attempt(failure, action);
  const saving = (label, path, fileName) =>
    h("button", { onclick: () => reporting(() => download(`${streamPath(name)}/${path}`, fileName)) }, label);
  let current, queued;

  // The view is made anew only if the stream is deleted and created again, so that what was chosen in it stays.
  function build({ activity }) {
    current?.view.destroy();
    const view = createView(() => dispatchEvent(new Event("outcomechange")));
    current = { view, created: activity.created, foot: h("div.stack") };
    body.replaceChildren(view.element, current.foot);
  }

  function buildFoot({ activity: { spec }, result }) {
    current.lifetime?.abort();
    current.lifetime = new AbortController();
    const ended = AbortSignal.any([signal, current.lifetime.signal]);
    const sender =
      !spec.source && !result.closed && createSender("stream", name, spec, exampleEvent(spec), ended);
    current.foot.replaceChildren(...[sender, settings("stream", name, spec)].filter(Boolean));
    patch(
      downloads,
      sender && h("button", { onclick: () => sender.querySelector("input").focus() }, "Send events"),
      saving("Download report", "report", `${name}.html`),
      saving("Export CSV", "history?format=csv", `${name}-history.csv`),
    );
  }

  function draw() {
    const data = queued;
    queued = null;
    if (signal.aborted) return;
    const { activity } = data;
    const { spec } = activity;
    const source = spec.source && [" · from ", h("a", { href: sourceLink(spec.source) }, spec.source)];
    patch(
      description,
      subtitle(spec),
      source,
      activity.archived && [" ", badge("plain", "lock", "Archived")],
    );
    patch(managing, managingButtons(name, { ...data, spec }, reporting));
    current.view.show(data);
  }

  function show(data) {
    if (data.activity.created !== current?.created) {
      current?.lifetime.abort();
      build(data);
    }
    const shape = JSON.stringify([data.activity.spec, data.result.closed]);
    if (shape !== current.shape) buildFoot(data);
    current.shape = shape;
    document.title = `${appearance(data.result.headline.standing)[2]} · ${name} · Orthostream`;
    if (!queued) requestAnimationFrame(draw);
    queued = { ...data };
  }

  signal.addEventListener("abort", () => current?.view.destroy());
  const charted = (spec, result) => chartedOutcome(spec, result, current?.view.chosenOutcome());
  try {
    await stayConnected(signal, (heard) => follow(name, { signal, chartedOutcome: charted, heard, show }));
  } catch (error) {
    if (!error.isDamage) throw error;
    main.replaceChildren(damageNotice(name, error));
  }
}

function damageNotice(name, refusal) {
  const retry = h("button", { onclick: () => location.reload() }, "Try again");
  return h(
    "div.card.empty",
    h("h1", "This stream cannot be read"),
    h("p", explain(refusal)),
    retry,
    deleteButton("stream", name),
  );
}

async function download(path, fileName) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function exampleEvent(spec) {
  const event = new Map();
  const give = (columns, value) => columns.filter(Boolean).forEach((column) => event.set(column, value));
  give([spec.unit, spec.cluster, spec.event_id], "id-1");
  give([spec.time], new Date().toISOString().replace(/\.\d+/, ""));
  give([spec.treatment, spec.instrument].flat(), 1);
  if (spec.arms) give([armColumn(spec)], spec.arms[1]);
  give([spec.propensity], 0.5);
  const columnsOf = (one) => (one.numerator ? [one.numerator, one.denominator] : [one.column ?? one.name]);
  if (!spec.surrogates.length) give(spec.outcomes.flatMap(columnsOf), 1);
  give([...spec.covariates, ...spec.modifiers, ...spec.surrogates, spec.weights], 1);
  give([...spec.categorical, ...spec.segments], "a");
  return Object.fromEntries(event);
}
