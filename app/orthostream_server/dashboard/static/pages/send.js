// Getting events into a stream: a file, or a line of curl.

import { badge, h, patch, sectionHead } from "../view/dom.js";
import { counted } from "../view/format.js";
import { armColumn } from "../view/effects.js";
import { explain, savedKey, streamPath } from "./api.js";
import { dropZone, upload } from "./files.js";

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function exampleEvent(spec) {
  const event = new Map();
  const give = (columns, value) => columns.filter(Boolean).forEach((column) => event.set(column, value));
  give([spec.unit, spec.cluster, spec.event_id], "id-1");
  give([spec.time], new Date().toISOString().replace(/\.\d+/, ""));
  give([spec.treatment, spec.instrument].flat(), 1);
  if (spec.arms) give([armColumn(spec)], spec.arms[1]);
  give([spec.propensity], 0.5);
  give(
    spec.outcomes.flatMap((one) =>
      one.numerator ? [one.numerator, one.denominator] : [one.column ?? one.name],
    ),
    1,
  );
  give([...spec.covariates, ...spec.modifiers, ...spec.segments], 1);
  give([...spec.categorical, ...spec.segments], "a");
  return Object.fromEntries(event);
}

/** A command that sends `json` to `path`. It names the variable that holds the key, never the key. */
export function curl(path, json, options = "") {
  return [
    `curl ${options}${shellQuoted(new URL(path, location.href).href)}`,
    ...(savedKey() ? ['-H "Authorization: Bearer $ORTHOSTREAM_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${shellQuoted(json)}`,
  ].join(" \\\n  ");
}

export function copyable(label, text) {
  const code = h("pre", { tabindex: 0, "aria-label": label }, text);
  const copy = async () => {
    getSelection().selectAllChildren(code);
    // There is no clipboard to write to on plain HTTP; the selection is then left for the user to copy.
    const copied = await navigator.clipboard?.writeText(text).then(
      () => true,
      () => false,
    );
    button.textContent = copied ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  const button = h("button", { type: "button", onclick: copy }, "Copy");
  return h("div.code", h("div", h("span.note", label), button), code);
}

/** A form for a refusal that the user can settle with an answer. */
function question(error, answer) {
  const ask = (label, attributes) => {
    const input = h("input", { required: true, ...attributes });
    const onsubmit = (event) => {
      event.preventDefault();
      answer({ [input.name]: input.value });
    };
    return h("form", { onsubmit }, h("label", label, input), h("button", "Send"));
  };
  if (error.status === 409 && error.row)
    return ask("First new row", { name: "from_row", type: "number", min: 1, value: error.row });
  return /^the (sheets|workbook has no sheet) /.test(error.message) ? ask("Sheet", { name: "sheet" }) : null;
}

/** The section, the function that sends a file, and the line that says how that went. */
export function createSender(name, spec, signal) {
  const outcome = h("div.card.outcome", { role: "status" });

  async function send(file, choices = {}) {
    const say = (...content) => {
      patch(outcome, content);
      outcome.scrollIntoView({ block: "nearest" });
    };
    say(badge("plain", "clock", "Sending"), h("span", file.name));
    try {
      const { accepted, rows, retried } = await upload(name, file, choices, signal);
      const sent = (text) => say(badge("good", "check", "Sent"), `${file.name}: ${text}`);
      if (retried) sent(`the stream has its ${counted(rows, "row")}.`);
      else if (accepted === rows) sent(`${counted(accepted, "event")} accepted.`);
      else if (accepted) sent(`${counted(accepted, "event")} accepted; the rest did not count again.`);
      else say(badge("plain", "check", "Already sent"), `${file.name} was not counted again.`);
    } catch (error) {
      const mend = error.status === 413 ? " The command “orthostream send” takes a file of any size." : "";
      say(
        badge("bad", "warning", error.status ? "Refused" : "Not confirmed"),
        h("span", `${file.name}: ${explain(error)}${mend}`),
        question(error, (answer) => send(file, { ...choices, ...answer })),
      );
    }
  }

  const command = curl(`${streamPath(name)}/events`, JSON.stringify(exampleEvent(spec)));
  const element = h(
    "section.card.sender",
    sectionHead("Send events", "A request is taken whole or not at all."),
    h(
      "div.halves",
      dropZone("Drop a file, or choose one", send, signal),
      copyable("One event, with example values", command),
    ),
  );
  return { element, outcome, send };
}
