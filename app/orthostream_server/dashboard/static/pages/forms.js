// The parts that every form is made of.

import { h, named, patch } from "../view/dom.js";
import { explain, needsKey, Refusal, saveKey } from "./api.js";

const MAX_CHIPS = 60;
let fieldsMade = 0;

/** A mistake that the page can see for itself. */
export class Mistake extends Error {}

export function field(name, label, hint, control, ...more) {
  const id = `field-${(fieldsMade += 1)}`;
  Object.assign(control, { name, id, autocomplete: "off", spellcheck: false });
  if (hint) control.setAttribute("aria-describedby", `${id}-hint`);
  const note = hint && h("p.note", { id: `${id}-hint` }, hint);
  return h("div.field", { "data-field": name }, h("label", { for: id }, label), control, note, more);
}

export const input = (example, attributes) => h("input", { placeholder: `e.g. ${example}`, ...attributes });

/** `options` holds [value, label] pairs. */
export function menu(options, chosen) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", options.map(option));
}

/** Hides a part of a form. Its controls then neither give a value nor demand one. */
export function showIf(shown, part) {
  part.hidden = !shown;
  for (const control of part.querySelectorAll("input, select")) control.disabled = !shown;
}

/** Buttons that fill in a field. */
export function chips(names, chosen, toggle, taken = []) {
  const chip = (name) => {
    const pressed = chosen.includes(name);
    const state = { "aria-pressed": String(pressed), disabled: taken.includes(name) && !pressed };
    return h("button", { type: "button", ...state, onclick: () => toggle(name, !pressed) }, named(name));
  };
  const rest = names.length > MAX_CHIPS && h("span.note", `and ${names.length - MAX_CHIPS} more to type`);
  return [names.slice(0, MAX_CHIPS).map(chip), rest];
}

/** Names separated by commas; one that holds a comma goes in double quotes. */
export function splitNames(text) {
  const names = [...text.matchAll(/\s*"((?:[^"]|"")*)"|([^,]+)/g)];
  return names.map(([, quoted, bare]) => (quoted?.replaceAll('""', '"') ?? bare).trim()).filter(Boolean);
}

export const joinNames = (names) =>
  names.map((name) => (/[,"]/.test(name) ? `"${name.replaceAll('"', '""')}"` : name)).join(", ");

export const NAME_HINT = "Letters, digits, dots, dashes and underscores.";

/** The nearest to `text` that can name a stream or a source. */
export const asName = (text) =>
  text
    .normalize("NFKD")
    .replace(/\p{Mark}/gu, "")
    .replace(/[^\w.-]+/g, "-")
    .replace(/^[_.-]+|-+$/g, "")
    .slice(0, 128);

export function checkedName(text) {
  const name = text.trim();
  if (/^[a-z\d][\w.-]{0,127}$/i.test(name)) return name;
  const rule =
    "A name has only ASCII letters, digits, dots, dashes and underscores, and starts with a letter or a digit.";
  throw new Mistake(name ? `${rule} Try “${asName(name) || "checkout"}”.` : "Give it a name.");
}

export const errorPlace = () => h("div.error", { role: "alert" });

/**
 * Runs `action`, and says in `place` why it failed. If it was for want of a key, that is asked for there, so
 * that nothing typed is lost. Gives whether it succeeded.
 */
export async function attempt(place, action) {
  place.replaceChildren();
  try {
    await action();
    return true;
  } catch (error) {
    const passing = !(error instanceof Mistake) && !(error instanceof Refusal && error.status < 500);
    if (needsKey(error)) place.replaceChildren(...keyPrompt(error, () => attempt(place, action)));
    else place.replaceChildren(error instanceof Mistake ? error.message : explain(error));
    const text = place.firstChild;
    if (passing) addEventListener("reconnected", () => text.remove(), { once: true });
    place.scrollIntoView({ block: "nearest" });
    place.querySelector("input")?.focus();
    return false;
  }
}

export function keyPrompt(refusal, retry) {
  const use = () => {
    if (!/^[!-~]+$/.test(key.value.trim())) return key.focus();
    saveKey(key.value.trim(), false);
    retry();
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    use();
  };
  const key = h("input", { type: "password", autocomplete: "off", onkeydown });
  const why = refusal.status === 403 ? "Your key is not allowed to do this." : "This server needs a key.";
  return [
    h("p", why, " Give an admin key, such as the one in ORTHOSTREAM_API_KEY."),
    h(
      "div.answer",
      h("label", "API key", key),
      h("button", { type: "button", onclick: use }, "Use this key"),
    ),
  ];
}

/** A form's `onsubmit`, which runs `action` once at a time. */
export function submitting(place, action) {
  return async (event) => {
    event.preventDefault();
    const form = event.target;
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    await attempt(place, action);
    form.ariaBusy = "false";
  };
}

/** A form above the page, which stays open until `action` succeeds. */
export function openDialog(title, content, verb, action) {
  const failure = errorPlace();
  const close = () => dialog.close();
  const onsubmit = submitting(failure, () => action().then(close));
  const buttons = [h("button.primary", verb), h("button", { type: "button", onclick: close }, "Cancel")];
  const form = h("form.form", { onsubmit }, h("h2", title), content, failure, h("div.controls", buttons));
  const dialog = h("dialog.card", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.querySelector("main").append(dialog);
  dialog.showModal();
}

/** Keeps `parent` holding one element for each name, so that what was typed into it outlasts a change of names. */
export function keyed(parent, make) {
  const made = new Map();
  return (names) => {
    const parts = names.map((name) => made.get(name) ?? made.set(name, make(name)).get(name));
    const elements = parts.map(({ element }) => element);
    if (elements.length !== parent.children.length || elements.some((one, at) => one !== parent.children[at]))
      parent.replaceChildren(...elements);
    return parts;
  };
}

/** A field whose chips, which `suggest` sets, fill it in. */
export function suggestingField(name, label, hint, control, several) {
  const holder = h("div.chips");
  const chosen = () => (several() ? splitNames(control.value) : [control.value.trim()].filter(Boolean));
  const toggle = (one, on) => {
    const others = chosen().filter((other) => other !== one);
    control.value = several() ? joinNames(on ? [...others, one] : others) : on ? one : "";
    control.dispatchEvent(new Event("input", { bubbles: true }));
  };
  return {
    element: field(name, label, hint, control, holder),
    chosen: () => (control.disabled ? [] : chosen()),
    suggest: (names, taken) => patch(holder, chips(names, chosen(), toggle, taken)),
  };
}
