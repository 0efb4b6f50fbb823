// Files on their way to a stream or a source. They go one at a time, whichever page is open, and what
// became of each stays in view until it has been seen.

import { badge, h, named } from "../view/dom.js";
import { count, counted } from "../view/format.js";
import {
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
import { asksForSheet, checkSize, postFile, sendCommand } from "./files.js";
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
  uncounted: ["bad", "warning", "Nothing counted"],
  refused: ["bad", "warning", "Refused"],
  unconfirmed: ["warn", "warning", "Not confirmed"],
};
const MAY_BE_STORED = "It may have been stored. Sending it again is safe, since no row counts twice.";
const NOT_CAUSES = ["units", "open_units", "closed_units", "outcome_events", "clusters"];

const tray = document.getElementById("uploads");
const entries = new Set();
let queue = Promise.resolve();

const isUnderWay = ({ state }) => ["waiting", "sending"].includes(state);
const wentWell = ({ state }) => ["sent", "repeated"].includes(state);

/** `kind` is "stream" or "source". With `thenClose`, the stream is closed once all the files are in. */
export function upload(kind, name, files, { choices = {}, thenClose = false } = {}) {
  const batch = files.map((file) => ({ kind, name, file, fileName: file.name, choices }));
  for (const old of entries) {
    const isReplaced = files.some((file) => file.name === old.fileName) && old.name === name;
    if (!isUnderWay(old) && (isReplaced || wentWell(old))) dismiss(old);
  }
  for (const entry of batch) enqueue(Object.assign(entry, { closesWith: thenClose && batch }));
  if (files.length) tray.scrollIntoView({ block: "nearest" });
}

function enqueue(entry) {
  show(entry, "waiting");
  queue = queue.then(async () => {
    show(entry, "sending");
    const command = sendCommand(entry.file, `--${entry.kind} ${entry.name}`);
    try {
      await checkSize(entry.file, command);
      show(entry, ...(await (entry.kind === "stream" ? toStream : toSource)(entry)));
    } catch (error) {
      showFailure(entry, error, command);
    }
  });
}

function showFailure(entry, error, command) {
  const again = h("button", { onclick: () => enqueue(entry) }, "Send again");
  if (error instanceof Mistake) return show(entry, "refused", error.message);
  const why = explain(error).replace(/[.?]?$/, (end) => end || ".");
  const state = error.status < 500 && !entry.unheard && !entry.isStored ? "refused" : "unconfirmed";
  if (needsKey(error))
    show(
      entry,
      state,
      "",
      h(
        "div",
        keyPrompt(error, () => enqueue(entry)),
      ),
    );
  else if (state === "unconfirmed")
    show(entry, state, `${why} ${MAY_BE_STORED}`, question(entry, error) || again);
  else if (error.status === 413) show(entry, state, `${why} ${command}`);
  else show(entry, state, why, error.status === 429 ? again : question(entry, error));
}

/** Retries while the server is busy or out of reach. After a try with no answer, the entry is `unheard`. */
async function post(entry, path, query, headers) {
  for (let attempt = 1; ; attempt += 1) {
    try {
      return await postFile(path, entry.file, query, headers);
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
  entry.before ??= await read(`${path}/estimate`);
  const { accepted, rows } = await (
    await post(entry, `${path}/files`, { file: entry.fileName, ...entry.choices })
  ).json();
  entry.isStored = true;
  const after = await read(`${path}/estimate`);
  if (entry.closesWith && entry.closesWith.every(({ isStored }) => isStored))
    await request(`${path}/close`, { method: "POST" });
  // Rows that the stream has after a try with no answer are most likely this upload's own.
  const added = entry.unheard && !accepted ? rows : accepted;
  if (rows && !added) return ["repeated", "It was not counted again."];
  const others = added < rows ? ` The stream already had its other ${counted(rows - added, "row")}.` : "";
  const skipped = Math.min(after.skipped - entry.before.skipped, added);
  const grown = Object.entries(after.counts).map(([cause, n]) => [
    cause,
    n - (entry.before.counts[cause] ?? 0),
  ]);
  const causes = causesText(
    Object.fromEntries(grown.filter(([cause, n]) => n > 0 && !NOT_CAUSES.includes(cause))),
  );
  if (!rows) return ["uncounted", "It has no rows."];
  if (skipped === added || after.headline.standing === "nothing_counted")
    return ["uncounted", `None of its ${counted(added, "row")} counted: ${causes}.`];
  if (skipped > 0)
    return [
      "skipped",
      `${count(skipped)} of its ${counted(added, "event")} did not count: ${causes}.${others}`,
    ];
  return ["sent", `${counted(added, "event")} accepted.${others}`];
}

async function toSource(entry) {
  const { name, file } = entry;
  const unusable = async () =>
    Object.values((await read(sourcePath(name))).unusable).reduce((total, cause) => total + cause.count, 0);
  entry.before ??= await unusable();
  const key = `file-${file.size}-${file.lastModified}-${encodeURIComponent(file.name).slice(-100)}`;
  const response = await post(entry, `${sourcePath(name)}/events`, {}, { "Idempotency-Key": key });
  if (response.headers.has("Idempotent-Replayed") && !entry.unheard)
    return ["repeated", "It was not counted again."];
  const [{ accepted }, skipped] = [await response.json(), (await unusable()) - entry.before];
  if (skipped <= 0) return ["sent", `${counted(accepted, "event")} accepted.`];
  const text = `${count(Math.min(skipped, accepted))} of its ${counted(accepted, "event")} could not be used.`;
  return [skipped >= accepted ? "uncounted" : "skipped", text];
}

/** A form for a refusal that the user can settle with an answer. */
function question(entry, error) {
  const ask = (label, attributes) => {
    const input = h("input", { required: true, ...attributes });
    const onsubmit = (event) => {
      event.preventDefault();
      enqueue(Object.assign(entry, { choices: { ...entry.choices, [input.name]: input.value } }));
    };
    return h("form.answer", { onsubmit }, h("label", label, input), h("button", "Send"));
  };
  if (error.status === 409 && error.row)
    return ask("First new row", { name: "from_row", type: "number", min: 1, value: error.row });
  return asksForSheet(error) && ask("Sheet", { name: "sheet" });
}

function show(entry, state, message = "", remedy = null) {
  const { kind, name, fileName } = Object.assign(entry, { state, message });
  const link = h("a", { href: (kind === "stream" ? streamLink : sourceLink)(name) }, name);
  const away = !isUnderWay(entry) && h("button.quiet", { onclick: () => dismiss(entry) }, "Dismiss");
  const words = h("span", named(fileName), " to ", link, message && `: ${message}`);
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
  const facts = ({ kind, name, fileName, state, message }) => ({ kind, name, fileName, state, message });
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
  [...entries].filter(({ state, file }) => file && state === "unconfirmed").forEach(enqueue),
);
