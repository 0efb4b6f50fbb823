// The foot of a stream's or a source's page: getting events in, and its spec.

import { h, sectionHead } from "../view/dom.js";
import { request, savedKey, shellQuoted, sourcePath, streamPath } from "./api.js";
import { dropZone } from "./files.js";
import { attempt, errorPlace } from "./forms.js";
import { upload } from "./uploads.js";

const PATHS = { stream: streamPath, source: sourcePath };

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

/** `kind` is "stream" or "source". */
export function createSender(kind, name, spec, example, signal) {
  const together = kind === "stream" && Boolean(spec.time);
  return h(
    "section.card.sender",
    sectionHead(
      "Send events",
      together
        ? "Files that are dropped together are merged in order of time."
        : "Each file is taken whole or not at all.",
    ),
    h(
      "div.halves",
      dropZone("Drop files, or choose them", (files) => upload(kind, name, files, { together }), signal),
      copyable(
        "One event, with example values",
        curl(`${PATHS[kind](name)}/events`, JSON.stringify(example)),
      ),
    ),
  );
}

export const settings = (kind, name, spec) =>
  h(
    "details.card",
    h("summary", "Spec and settings"),
    copyable("The spec, with its defaults", JSON.stringify(spec, null, 2)),
    deleteButton(kind, name),
  );

export function deleteButton(kind, name) {
  const failure = errorPlace();
  const remove = async () => {
    await request(PATHS[kind](name), { method: "DELETE" });
    location.hash = kind === "source" ? "#/sources" : "#/";
  };
  const lost = kind === "source" ? "the events that it keeps" : "its estimate and history";
  const onclick = () =>
    confirm(`Delete “${name}”, with ${lost}? This cannot be undone.`) && attempt(failure, remove);
  return h("div.controls.deleting", h("button.danger", { onclick }, `Delete this ${kind}`), failure);
}
