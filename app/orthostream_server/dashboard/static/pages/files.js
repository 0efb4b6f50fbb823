// Choosing files, and posting one.

import { h, icon } from "../view/dom.js";
import { bytes } from "../view/format.js";
import { read, request, shellQuoted } from "./api.js";
import { Mistake } from "./forms.js";

const FORMATS = "CSV, Excel, JSON, NDJSON, Parquet or Arrow, zipped or not";

/** A place to pick files. Those dropped anywhere on the page come here too. `fill` shows which were taken. */
export function dropZone(prompt, take, signal) {
  const input = h("input.unseen", { type: "file", multiple: true, onchange: () => chosen(input.files) });
  const [title, note] = [h("strong", prompt), h("span.note", FORMATS)];
  const zone = h("label.drop", input, icon("upload"), title, note);
  const chosen = (files) => {
    if (files.length) take([...files]);
    input.value = "";
  };
  const onDrag = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", event.type === "dragover");
    if (event.type === "drop") chosen(event.dataTransfer.files);
  };
  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag, { signal });
  zone.fill = (names, size) => {
    zone.classList.toggle("filled", Boolean(names));
    [title.textContent, note.textContent] = names ? [names, size] : [prompt, FORMATS];
  };
  return zone;
}

/** `target` is the flag that names a stream or a source. */
export function sendCommand(file, target) {
  const address = new URL(".", location.href).href;
  return `This command sends a file of any size: orthostream send ${shellQuoted(file.name)} ${target} --url ${address}`;
}

/** A browser hears of a body that is too large only as a broken connection, so the size is checked first. */
export async function checkSize(file, advice) {
  const { max_body_bytes: limit } = await read("v1/limits");
  if (file.size > limit)
    throw new Mistake(
      `At ${bytes(file.size)}, the file is over this server's limit of ${bytes(limit)}. ${advice}`,
    );
}

/** The type is a hint, for the formats that are text. The server tells any other by how it starts. */
export function postFile(path, file, query, headers) {
  const type = /\.(json|jsonl|ndjson)(\.gz)?$/i.test(file.name) ? "application/json" : "text/csv";
  const options = { method: "POST", headers: { "Content-Type": type, ...headers }, body: file };
  return request(`${path}?${new URLSearchParams(query)}`, options);
}

export const asksForSheet = (error) => /^the (sheets|workbook has no sheet) /.test(error.message);
