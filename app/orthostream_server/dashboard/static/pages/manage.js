// What can be done to a stream that is under way.

import { h } from "../view/dom.js";
import { armName, declared, isRandomised } from "../view/effects.js";
import { counted } from "../view/format.js";
import { announceChange, read, request, sourcePath, streamPath, write } from "./api.js";
import { field, menu, Mistake, openDialog, showIf } from "./forms.js";
import { createMetricForm } from "./metric.js";
import { createOutcomes } from "./outcomes.js";
import { createSplit } from "./split.js";

const JUDGING = ["direction", "role", "margin"];

const hasVerdict = (spec) => isRandomised(spec) && declared(spec.model).fields.includes("role");

async function change(name, fields) {
  await write(streamPath(name), "PATCH", fields);
  announceChange();
}

/** The buttons that apply to the stream as it stands. `reporting` runs an action, and shows any refusal. */
export function managingButtons(name, data, reporting) {
  const { spec, result, activity } = data;
  const button = (label, act, selector = "button") => h(selector, { onclick: () => act(name, data) }, label);
  const open = !result.closed;
  const harmful = open && result.headline.standing === "roll_back" && result.verdict.arm;
  const splits = open && spec.allocation != null;
  return [
    harmful &&
      splits &&
      button(`Stop ${armName(spec, harmful)}`, () => changeSplit(name, data, harmful), "button.primary"),
    splits && button("Change the split", changeSplit),
    hasVerdict(spec) && button("Edit roles and margins", editOutcomes),
    open && button("Add a metric", () => reporting(() => addMetric(name, data))),
    open && button("Close the test", close),
    button(activity.archived ? "Unarchive" : "Archive", () =>
      reporting(() => archive(name, !activity.archived)),
    ),
  ];
}

/** With `stopping`, that arm's share starts out spread over the others. */
function changeSplit(name, { spec, result }, stopping) {
  const shares = new Map(result.arms.map(({ arm, allocation }) => [arm, allocation]));
  const rest = 1 - shares.get(stopping);
  if (stopping) for (const [arm, share] of shares) shares.set(arm, arm === stopping ? 0 : share / rest);
  const split = createSplit("The new split", shares);
  split.show(spec.arms);
  const at = h("input", { type: "datetime-local" });
  const content = [
    h("p", "This tells the analysis how users are assigned. Make the same change where they are assigned."),
    split.element,
    spec.time && field("at", "Since (UTC)", "Leave it empty for the time of the latest events.", at),
  ];
  openDialog("Change the split", content, "Save", async () =>
    change(name, { allocation: split.read(), at: at.value ? `${at.value}:00Z` : undefined }),
  );
}

function editOutcomes(name, { spec }) {
  const outcomes = createOutcomes((outcome) => spec.outcomes.find((one) => one.name === outcome));
  outcomes.show(
    spec.outcomes.map((outcome) => outcome.name),
    JUDGING,
  );
  const size = h("input", { type: "number", min: 0, value: spec.min_size });
  const days = h("input", { type: "number", min: 0, step: "any", value: spec.min_duration / 86_400 });
  const content = [
    h(
      "p",
      "These change how the same numbers are read. Choosing them after seeing the result weakens a verdict.",
    ),
    outcomes.element,
    h(
      "div.halves",
      field("min_size", "Fewest observations", null, size),
      field("min_duration", "Fewest days", null, days),
    ),
  ];
  openDialog("Roles and margins", content, "Save", () =>
    change(name, {
      outcomes: outcomes.read().map((edited, at) => ({ ...spec.outcomes[at], ...edited })),
      min_size: Number(size.value),
      min_duration: Math.round(86_400 * days.value),
    }),
  );
}

async function addMetric(name, { spec }) {
  if (!spec.source)
    throw new Mistake(
      "A new metric needs the events again, and only a source keeps them. Create a new stream from your " +
        "files with the metric, or send events to a source from now on.",
    );
  const source = await read(sourcePath(spec.source));
  const unused = Object.keys(source.spec.metrics).filter(
    (metric) => !spec.outcomes.some((one) => one.name === metric),
  );
  const choice = menu([...unused.map((metric) => [metric, metric]), ["", "A new one…"]]);
  const definition = createMetricForm(source, false);
  const outcomes = createOutcomes((metric) => ({ ...source.spec.metrics[metric], role: "secondary" }));
  const refresh = () => {
    showIf(!choice.value, definition.element);
    if (!choice.value) definition.refresh();
    outcomes.show([choice.value || "The new metric"], hasVerdict(spec) ? JUDGING : []);
  };
  choice.onchange = refresh;
  refresh();
  const note = h(
    "p",
    "The stream is counted again from the source's events, and shows its old result until then.",
  );
  const content = [note, field("metric", "Metric", null, choice), definition.element, outcomes.element];
  openDialog("Add a metric", content, "Add", async () => {
    const [outcome] = outcomes.read();
    const metric = choice.value || (await definition.save({ direction: outcome.direction }));
    await change(name, { outcomes: [...spec.outcomes, { ...outcome, name: metric }] });
  });
}

function close(name, { spec, result }) {
  const until = h("input", { type: "datetime-local" });
  const open = result.counts.open_units;
  const content = [
    h("p", "The result becomes final, and later events are ignored. This cannot be undone."),
    open > 0 &&
      h("p", `${counted(open, "user")} may not have had a full window. An unfinished window is left out.`),
    spec.time &&
      field("until", "The log is complete up to (UTC)", "Leave it empty for its latest event.", until),
  ];
  openDialog("Close the test", content, "Close for good", async () => {
    const query = until.value ? `?${new URLSearchParams({ until: `${until.value}:00Z` })}` : "";
    await request(`${streamPath(name)}/close${query}`, { method: "POST" });
    announceChange();
  });
}

async function archive(name, archived) {
  await request(`${streamPath(name)}/archive`, { method: archived ? "PUT" : "DELETE" });
  announceChange();
}
