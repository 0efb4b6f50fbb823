// Files of events: choosing one, and sending it so that it counts once.

import { h, icon } from "../view/dom.js";
import { pause, Refusal, request, streamPath } from "./api.js";

const ATTEMPTS = 6;

/** A hint, for the formats that are text. The server tells any other by how it starts. */
export const mediaType = (file) =>
  /\.(json|jsonl|ndjson)(\.gz)?$/i.test(file.name) ? "application/json" : "text/csv";

/** A place to pick a file. One dropped anywhere on the page comes here too. */
export function dropZone(prompt, take, signal) {
  const input = h("input.unseen", { type: "file", onchange: () => chosen(input.files) });
  const formats = h("span.note", "CSV, Excel, JSON, NDJSON, Parquet or Arrow, zipped or not");
  const zone = h("label.drop", input, icon("upload"), h("strong", prompt), formats);
  const chosen = ([file]) => {
    if (file) take(file);
    input.value = "";
  };
  const onDrag = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", event.type === "dragover");
    if (event.type === "drop") chosen(event.dataTransfer.files);
  };
  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag, { signal });
  return zone;
}

/**
 * Posts a file, retrying while the server is busy or out of reach. The stream adds only the rows that it
 * lacks. `choices` may hold `from_row` and `sheet`.
 */
export async function upload(name, file, choices, signal) {
  const path = `${streamPath(name)}/files?${new URLSearchParams({ file: file.name, ...choices })}`;
  const body = await file.arrayBuffer();
  const options = { method: "POST", headers: { "Content-Type": mediaType(file) }, body };
  for (let attempt = 1; ; attempt += 1) {
    try {
      // After a retry, rows that the stream already has are most likely this upload's own.
      return { ...(await (await request(path, options)).json()), retried: attempt > 1 };
    } catch (error) {
      const passing = !(error instanceof Refusal) || [429, 502, 503, 504].includes(error.status);
      if (!passing || attempt === ATTEMPTS || signal.aborted) throw error;
      await pause(Math.max(error.retryAfter ?? 0, attempt), signal);
    }
  }
}
