// Files on their way to a stream or a source. They go one at a time, whichever page is open, and what
// became of each stays in view until it has been seen.

import { badge, h, named } from "../view/dom.js";
import { count, counted } from "../view/format.js";
import {
  announceChange,
  explain,
  needsKey,
  pause,
  read,
  Refusal,
  request,
  sourceLink,
  sourcePath,
  streamLink,
  streamPath,
} from "./api.js";
import { asksForSheet, checkSize, fileNames, postFiles, sendCommand } from "./files.js";
import { keyPrompt, Mistake } from "./forms.js";
import { causesText } from "./review.js";

const KEPT = "orthostream.uploads";
const ATTEMPTS = 4;
const STATES = {
  waiting: ["plain", "clock", "Waiting"],
  sending: ["plain", "clock", "Sending"],
  sent: ["good", "check", "Sent"],
  repeated: ["plain", "check", "Already sent"],
  skipped: ["warn", "warning", "Some skipped"],
  edited: ["warn", "warning", "Repeats dropped"],
  alike: ["warn", "warning", "May overlap"],
  uncounted: ["bad", "warning", "Nothing counted"],
  refused: ["bad", "warning", "Refused"],
  unconfirmed: ["warn", "warning", "Not confirmed"],
};
const MAY_BE_STORED = "It may have been stored. Sending it again is safe, since no row counts twice.";
const EDITED =
  "The source keeps the earlier values of events that were edited. " +
  "To correct them, take back the earlier batch and send this file again.";
const ALIKE =
  "of the new events match earlier ones, as they do when users repeat an action. " +
  "If the files overlap instead, take back this batch and send the file without the shared rows.";
// A result's counts of events that were used.
const NOT_CAUSES = ["units", "open_units", "closed_units", "outcome_events", "held_outcomes", "clusters"];

const tray = document.getElementById("uploads");
const entries = new Set();
let queue = Promise.resolve();

const isUnderWay = ({ state }) => ["waiting", "sending"].includes(state);
const wentWell = ({ state }) => ["sent", "repeated"].includes(state);

/**
 * `kind` is "stream" or "source". Files that go `together` are one request, whose rows the server merges.
 * With `thenClose`, the stream is closed once they are in.
 */
export function upload(kind, name, files, { together = false, choices = {}, thenClose = false } = {}) {
  if (!files.length) return;
  const groups = together ? [files] : files.map((file) => [file]);
  for (const old of entries) {
    const isReplaced = old.name === name && groups.some((group) => fileNames(group) === old.title);
    if (!isUnderWay(old) && (isReplaced || wentWell(old))) dismiss(old);
  }
  for (const group of groups)
    enqueue({ kind, name, files: group, title: fileNames(group), choices, thenClose });
  tray.scrollIntoView({ block: "nearest" });
}

function enqueue(entry) {
  show(entry, "waiting");
  queue = queue.then(async () => {
    show(entry, "sending");
    const command = sendCommand(entry.files[0], `--${entry.kind} ${entry.name}`);
    try {
      await checkSize(entry.files, command);
      show(entry, ...(await (entry.kind === "stream" ? toStream : toSource)(entry)));
    } catch (error) {
      showFailure(entry, error, command);
    }
    announceChange();
  });
}

function showFailure(entry, error, command) {
  const retry = () => enqueue(entry);
  const again = h("button", { onclick: retry }, "Send again");
  if (error instanceof Mistake) return show(entry, "refused", error.message);
  const why = explain(error).replace(/[.?]?$/, (end) => end || ".");
  const state = error.status < 500 && !entry.unheard && !entry.isStored ? "refused" : "unconfirmed";
  if (needsKey(error)) show(entry, state, "", h("div", keyPrompt(error, retry)));
  else if (state === "unconfirmed")
    show(entry, state, `${why} ${MAY_BE_STORED}`, question(entry, error) || again);
  else if (error.status === 413) show(entry, state, `${why} ${command}`);
  else show(entry, state, why, error.status === 429 ? again : question(entry, error));
}

/**
 * Gives the server's answer, in which `accepted` of the `rows` were new. It retries while the server is busy or
 * out of reach, and after a try with no answer the entry is `unheard`.
 */
async function post(entry, path) {
  for (let attempt = 1; ; attempt += 1) {
    try {
      const answer = await (await postFiles(`${path}/files`, entry.files, entry.choices)).json();
      entry.isStored = true;
      // Rows that the server has after a try with no answer are most likely this upload's own.
      return entry.unheard && !answer.accepted ? { ...answer, accepted: answer.rows } : answer;
    } catch (error) {
      const unanswered = !(error instanceof Refusal) || error.status >= 500;
      entry.unheard ||= unanswered;
      if (attempt === ATTEMPTS || !(unanswered || error.status === 429)) throw error;
      await pause(Math.max(error.retryAfter ?? 0, attempt / 2));
    }
  }
}

async function toStream(entry) {
  const path = streamPath(entry.name);
  const before = (entry.before ??= await read(`${path}/estimate`));
  const answer = await post(entry, path);
  const after = await read(`${path}/estimate`);
  if (entry.thenClose) await request(`${path}/close`, { method: "POST" });
  const lost = Object.entries(after.counts)
    .map(([cause, n]) => [cause, n - (before.counts[cause] ?? 0)])
    .filter(([cause, n]) => n > 0 && !NOT_CAUSES.includes(cause));
  const causes = Object.fromEntries(lost);
  const late = causes.late_outcomes ?? 0; // which `skipped` leaves out
  const skipped =
    after.headline.standing === "nothing_counted" ? Infinity : after.skipped - before.skipped + late;
  return whatBecameOf(entry, answer, skipped, causes);
}

async function toSource(entry) {
  const path = sourcePath(entry.name);
  const { unusable: before } = (entry.before ??= await read(path));
  const answer = await post(entry, path);
  const lost = Object.entries((await read(path)).unusable)
    .map(([cause, { count: n }]) => [cause, n - (before[cause]?.count ?? 0)])
    .filter(([, n]) => n > 0);
  const skipped = lost.reduce((total, [, n]) => total + n, 0);
  const [state, message] = whatBecameOf(entry, answer, skipped, Object.fromEntries(lost));
  const told = answer.alike ? `${message} ${count(answer.alike)} ${ALIKE}` : message;
  if (answer.edited) return ["edited", `${told} ${EDITED}`];
  return [answer.alike && state === "sent" ? "alike" : state, told];
}

/** The state and the message for an upload that is stored. */
function whatBecameOf({ kind }, { accepted, rows }, skipped, causes) {
  if (!rows) return ["uncounted", "It has no rows."];
  if (!accepted) return ["repeated", "It was not counted again."];
  const others =
    accepted < rows ? ` The ${kind} already had its other ${counted(rows - accepted, "row")}.` : "";
  const events = counted(accepted, "event");
  if (skipped >= accepted) return ["uncounted", `None of its ${events} counted: ${causesText(causes)}.`];
  if (skipped > 0)
    return ["skipped", `${count(skipped)} of its ${events} did not count: ${causesText(causes)}.${others}`];
  return ["sent", `${events} accepted.${others}`];
}

/** A form for a refusal that the user can settle with an answer. */
function question(entry, error) {
  const choose = (choice) => enqueue(Object.assign(entry, { choices: { ...entry.choices, ...choice } }));
  const ask = (label, attributes, other) => {
    const input = h("input", { required: true, ...attributes });
    const onsubmit = (event) => {
      event.preventDefault();
      choose({ [input.name]: input.value });
    };
    return h("form.answer", { onsubmit }, h("label", label, input), h("button", "Send"), other);
  };
  if (error.status === 409 && error.row) {
    const onclick = () => choose({ skip_matches: true });
    const skip = entry.kind === "source" && h("button", { type: "button", onclick }, "Skip matches");
    return ask("First new row", { name: "from_row", type: "number", min: 1, value: error.row }, skip);
  }
  return asksForSheet(error) && ask("Sheet", { name: "sheet" });
}

function show(entry, state, message = "", remedy = null) {
  const { kind, name, title } = Object.assign(entry, { state, message });
  const link = h("a", { href: (kind === "stream" ? streamLink : sourceLink)(name) }, name);
  const away = !isUnderWay(entry) && h("button.quiet", { onclick: () => dismiss(entry) }, "Dismiss");
  const words = h("span", named(title), " to ", link, message && `: ${message}`);
  const element = h("div.card.outcome", badge(...STATES[state]), words, remedy, away);
  if (entry.element) entry.element.replaceWith(element);
  else tray.append(element);
  entries.add(Object.assign(entry, { element }));
  keep();
}

function dismiss(entry) {
  entry.element.remove();
  entries.delete(entry);
  keep();
}

/** What went wrong, or was under way, outlasts a reload. */
function keep() {
  const facts = ({ kind, name, title, state, message }) => ({ kind, name, title, state, message });
  sessionStorage.setItem(KEPT, JSON.stringify([...entries].filter((entry) => !wentWell(entry)).map(facts)));
}

for (const entry of JSON.parse(sessionStorage.getItem(KEPT) ?? "[]")) {
  if (isUnderWay(entry))
    show(entry, "unconfirmed", `The page was left before the answer came. ${MAY_BE_STORED}`);
  else show(entry, entry.state, entry.message);
}
addEventListener("hashchange", () => [...entries].filter(wentWell).forEach(dismiss));
addEventListener("beforeunload", (event) => [...entries].some(isUnderWay) && event.preventDefault());
addEventListener("reconnected", () =>
  [...entries].filter(({ state, files }) => files && state === "unconfirmed").forEach(enqueue),
);
