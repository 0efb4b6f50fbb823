// From what was typed into the form to a spec.

import { declared } from "../view/effects.js";

/** Whether a model uses one of the form's fields. */
export function uses(model, field) {
  const { arms_in: armsIn, fields } = declared(model);
  if (["control", "arms", "assignment"].includes(field)) return armsIn != null;
  if (field === "categorical") return fields.includes("covariates");
  return fields.includes(field) || !["covariates", "modifiers", "instrument"].includes(field);
}

/** A mistake that the form can see for itself. */
export class DraftError extends Error {}

/** Names separated by commas; one that holds a comma goes in double quotes. */
export function splitNames(text, separator = ",") {
  const pattern = new RegExp(`\\s*"((?:[^"]|"")*)"|([^${separator}]+)`, "g");
  const names = [...text.matchAll(pattern)].map(([, quoted, bare]) => quoted?.replaceAll('""', '"') ?? bare);
  return names.map((name) => name.trim()).filter(Boolean);
}

export const joinNames = (names) =>
  names.map((name) => (/[,"]/.test(name) ? `"${name.replaceAll('"', '""')}"` : name)).join(", ");

/** The spec's fields as far as the form gives them; `equalSplit` waits until the arms are known. */
export function readDraft(form) {
  const entries = new FormData(form);
  const text = (name) => entries.get(name)?.trim() || undefined;
  const names = (name) => text(name) && splitNames(text(name));
  const treatments = names("treatment") ?? [];
  const allocation = text("split") && readSplit(text("split"));
  const fields = {
    model: text("model"),
    outcomes: names("outcomes"),
    treatment: treatments.length === 1 ? treatments[0] : treatments,
    control: text("control"),
    arms: names("arms"),
    allocation,
    covariates: names("covariates"),
    categorical: names("categorical"),
    modifiers: names("modifiers"),
    instrument: names("instrument")?.[0],
    ...readMore(text("more") ?? "{}"),
  };
  const equalSplit = text("assignment") === "randomised" && !fields.allocation && !fields.propensity;
  return { name: text("name"), fields, equalSplit };
}

export const equalShares = (arms) => Object.fromEntries(arms.map((arm) => [arm, 1 / arms.length]));

function readSplit(text) {
  const parts = splitNames(text).map((part) => part.match(/^(.+?)\s*[:=]\s*(\d*\.?\d+)\s*%?$/));
  if (!parts.length || parts.includes(null))
    throw new DraftError("Write the planned split as “A: 50, B: 50”.");
  const whole = parts.some(([, , share]) => share > 1) ? 100 : 1;
  return Object.fromEntries(parts.map(([, arm, share]) => [arm, share / whole]));
}

function readMore(text) {
  try {
    const fields = JSON.parse(text);
    if (fields?.constructor === Object) return fields;
  } catch {
    // refused below
  }
  throw new DraftError('Write the further fields as one JSON object, such as {"segments": ["country"]}.');
}

/** The names on a text file's first line or in its first object. Only suggestions: the server reads the file. */
export async function suggestColumns(file, mediaType) {
  const start = await file.slice(0, 65_536).text();
  if (start.includes("\0")) return []; // not text
  const names = mediaType.includes("json")
    ? [...start.split("}")[0].matchAll(/"([^"\\]+)"\s*:/g)].map(([, name]) => name)
    : splitNames(start.split(/[\r\n]/)[0], ",;\\t");
  return [...new Set(names)];
}
