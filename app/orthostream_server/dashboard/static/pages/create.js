// The form that creates a stream, with or without a file to start from.

import { clipped, h, patch } from "../view/dom.js";
import { MODELS } from "../view/models.js";
import { compact } from "../view/format.js";
import { explain, request, streamPath } from "./api.js";
import {
  DraftError,
  equalShares,
  uses,
  joinNames,
  readDraft,
  splitNames,
  suggestColumns,
} from "./draft.js";
import { dropZone, mediaType } from "./files.js";

const MAX_SUGGESTIONS = 60;
const COLUMN_FIELDS = ["outcomes", "treatment", "instrument", "modifiers", "covariates"];

function field(name, label, hint, control) {
  Object.assign(control, { name, id: `field-${name}`, autocomplete: "off", spellcheck: false });
  control.setAttribute("aria-describedby", `hint-${name}`);
  const parts = [h("label", { for: control.id }, label), control, h("p.note", { id: `hint-${name}` }, hint)];
  return h("div.field", { "data-field": name }, parts, COLUMN_FIELDS.includes(name) && h("div.chips"));
}

const input = (example, required = false) => h("input", { placeholder: `e.g. ${example}`, required });

function assignment() {
  const choice = (value, label, hint) =>
    h(
      "label.choice",
      h("input", { type: "radio", name: "assignment", value, required: true }),
      h("span", label, h("span.note", hint)),
    );
  return h(
    "fieldset.field",
    { "data-field": "assignment" },
    h("legend", "How were the arms assigned?"),
    h(
      "div.halves",
      choice("randomised", "At random", "An experiment, with a planned split."),
      choice("observed", "Not at random", "Assignment is learned from the covariates."),
    ),
  );
}

function fields() {
  const models = Object.entries(MODELS).map(([value, { title }]) =>
    h("option", { value }, `${title} (${value})`),
  );
  const more = h("textarea", { rows: 3, placeholder: '{"segments": ["country"], "min_size": 1000}' });
  return [
    h(
      "div.halves",
      field("name", "Name", "Letters, digits, dots, dashes and underscores.", input("checkout", true)),
      field("model", "Model", "The first suits most A/B tests.", h("select", models)),
    ),
    field("outcomes", "Outcomes", "The columns to measure, separated by commas.", input("revenue", true)),
    field("treatment", "Treatment", "The column that says what each row received.", input("variant", true)),
    field(
      "instrument",
      "Instrument",
      "The column that shifts the treatment and nothing else.",
      input("offered", true),
    ),
    h(
      "div.halves",
      field("control", "Control", "The arm to compare with. Optional for 0 and 1.", input("A")),
      field("arms", "Arms", "Every arm's label. Optional for 0 and 1.", input("A, B")),
    ),
    assignment(),
    field("split", "Planned split", "Leave it empty for equal shares.", input("A: 50, B: 50")),
    field("modifiers", "Modifiers", "What the effect may vary with.", input("age")),
    field(
      "covariates",
      "Covariates",
      "What was known before treatment, to adjust for. Optional.",
      input("age, country"),
    ),
    field("categorical", "Categories", "Which of those columns hold labels, not numbers.", input("country")),
    h(
      "details",
      h("summary", "More settings"),
      field("more", "Further fields", "Any other field of the spec, as JSON.", more),
    ),
  ];
}

/** `open(name, file)` goes to the new stream's page. */
export function createPage(main, signal, open) {
  const failure = h("p.error", { role: "alert" });
  const submit = h("button.primary", "Create stream");
  const zone = dropZone("Start from a file (optional)", takeFile, signal);
  const buttons = h("div.controls", submit, h("a.button", { href: "#/" }, "Cancel"));
  const form = h("form.card.form", { onsubmit: create, oninput: refresh }, zone, fields(), failure, buttons);
  let file = null;
  let columns = [];
  main.append(h("div.narrow", h("header.page-head", h("h1", "New stream")), form));
  document.title = "New stream · Orthostream";
  refresh();

  async function takeFile(chosen) {
    file = chosen;
    zone.classList.add("filled");
    zone.querySelector("strong").textContent = file.name;
    zone.querySelector(".note").textContent =
      `${compact(Math.ceil(file.size / 1000))} kB. Its arms and categories are found for you.`;
    submit.textContent = "Create and send";
    form.elements.name.value ||= file.name
      .split(".")[0]
      .replace(/[^\w-]+/g, "-")
      .replace(/^[_-]+/, "");
    columns = await suggestColumns(file, mediaType(file));
    refresh();
  }

  function applies(name) {
    const model = form.elements.model.value;
    if (name === "split") return applies("assignment") && form.elements.assignment.value === "randomised";
    if (file && ["arms", "categorical"].includes(name)) return false;
    return uses(model, name);
  }

  function refresh() {
    for (const group of form.querySelectorAll("[data-field]")) {
      group.hidden = !applies(group.dataset.field);
      for (const control of group.querySelectorAll("input")) control.disabled = group.hidden;
    }
    for (const name of COLUMN_FIELDS) patch(form.querySelector(`[data-field=${name}] .chips`), chips(name));
  }

  /** The file's columns as buttons that add themselves to a field, less those that have another role. */
  function chips(name) {
    const namesIn = (other) => (applies(other) ? splitNames(form.elements[other].value) : []);
    const shares = (other) => other === name || [name, other].sort().join() === "covariates,modifiers";
    const taken = COLUMN_FIELDS.filter((other) => !shares(other)).flatMap(namesIn);
    const chosen = namesIn(name);
    const chip = (column) => {
      const pressed = chosen.includes(column);
      const onclick = () => {
        form.elements[name].value = joinNames(
          pressed ? chosen.filter((other) => other !== column) : [...chosen, column],
        );
        refresh();
      };
      return h(
        "button",
        {
          type: "button",
          "aria-pressed": String(pressed),
          disabled: taken.includes(column) && !pressed,
          onclick,
        },
        clipped(column),
      );
    };
    return columns.slice(0, MAX_SUGGESTIONS).map(chip);
  }

  async function create(event) {
    event.preventDefault();
    submit.disabled = true;
    patch(failure);
    try {
      const { name, fields: given, equalSplit } = readDraft(form);
      const spec = file ? await completeFromFile(given, file) : given;
      if (equalSplit) spec.allocation = equalShares(spec.arms ?? ["0", "1"]);
      const headers = { "Content-Type": "application/json" };
      await request(streamPath(name), { method: "PUT", headers, body: JSON.stringify(spec) });
      open(name, file);
    } catch (error) {
      patch(failure, error instanceof DraftError ? error.message : explain(error));
    } finally {
      submit.disabled = false;
    }
  }
}

async function completeFromFile(given, file) {
  const path = `v1/specs/infer?${new URLSearchParams({ spec: JSON.stringify(given) })}`;
  return (
    await request(path, { method: "POST", headers: { "Content-Type": mediaType(file) }, body: file })
  ).json();
}
