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

export const totalSize = (files) => files.reduce((total, file) => total + file.size, 0);

export const fileNames = (files) => files.map(({ name }) => name).join(", ");

/** A browser hears of a body that is too large only as a broken connection, so the size is checked first. */
export async function checkSize(files, advice) {
  const [size, { max_body_bytes: limit }] = [totalSize(files), await read("v1/limits")];
  if (size <= limit) return;
  const over = `over this server's limit of ${bytes(limit)}`;
  if (files.length === 1) throw new Mistake(`At ${bytes(size)}, the file is ${over}. ${advice}`);
  throw new Mistake(
    `At ${bytes(size)} together, the files are ${over}. Zip each one, or send a few at a time, the earliest ` +
      `first and with exposures and outcomes of the same days together. ${advice}`,
  );
}

/** Posts the files in one body, one after another. The server tells each one's format by how it starts. */
export function postFiles(path, files, choices) {
  const query = new URLSearchParams(choices);
  for (const { name, size } of files) {
    query.append("file", name);
    query.append("size", size);
  }
  return request(`${path}?${query}`, { method: "POST", body: new Blob(files, { type: "text/csv" }) });
}

export const asksForSheet = (error) => /(^|: )the (sheets|workbook has no sheet) /.test(error.message);
