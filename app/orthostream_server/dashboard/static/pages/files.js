// Files of events: choosing one, and sending it so that it counts once.

import { h, icon } from "../view/dom.js";
import { pause, Refusal, request, streamPath } from "./api.js";

const MEDIA_TYPES = {
  json: "application/json",
  ndjson: "application/x-ndjson",
  jsonl: "application/x-ndjson",
  parquet: "application/vnd.apache.parquet",
  arrow: "application/vnd.apache.arrow.stream",
  arrows: "application/vnd.apache.arrow.stream",
};
const ATTEMPTS = 6;

export function mediaType(file) {
  const extension = file.name.toLowerCase().replace(/\.gz$/, "").split(".").pop();
  return Object.hasOwn(MEDIA_TYPES, extension) ? MEDIA_TYPES[extension] : "text/csv";
}

/** A place to pick a file. One dropped anywhere on the page comes here too. */
export function dropZone(prompt, take, signal) {
  const input = h("input.unseen", { type: "file", onchange: () => chosen(input.files) });
  const formats = h("span.note", "CSV, JSON, NDJSON, Parquet or Arrow, gzipped or not");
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

/** Posts a file as events and returns the receipt, retrying while the server is busy or out of reach. */
export async function upload(name, file, signal) {
  const body = await file.arrayBuffer();
  const headers = { "Content-Type": mediaType(file), "Idempotency-Key": `file-${fingerprint(body)}` };
  for (let attempt = 1; ; attempt += 1) {
    try {
      const response = await request(`${streamPath(name)}/events`, { method: "POST", headers, body });
      // After a retry, the earlier copy is most likely this upload's own.
      return {
        ...(await response.json()),
        repeated: attempt === 1 && response.headers.has("Idempotent-Replayed"),
      };
    } catch (error) {
      const passing = !(error instanceof Refusal) || [429, 502, 503, 504].includes(error.status);
      if (!passing || attempt === ATTEMPTS || signal.aborted) throw error;
      await pause(Math.max(error.retryAfter ?? 0, attempt), signal);
    }
  }
}

/**
 * A key made from the content, so that dropping a file twice counts it once. Web Crypto is not offered on
 * plain HTTP; a weak hash will do, as the server refuses a key that comes back with another body.
 */
function fingerprint(buffer) {
  const bytes = new Uint8Array(buffer);
  let [first, second] = [0x811c9dc5, 1];
  for (let index = 0; index < bytes.length; index += 1) {
    first = Math.imul(first ^ bytes[index], 0x01000193);
    second = (Math.imul(second, 65_599) + bytes[index]) | 0;
  }
  return [bytes.length, first >>> 0, second >>> 0].map((part) => part.toString(16)).join("-");
}
