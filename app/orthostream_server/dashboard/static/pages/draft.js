// The questions that make a stream's spec.

import { h } from "../view/dom.js";
import { declared } from "../view/effects.js";
import { MODELS } from "../view/models.js";
import { field, input, joinNames, menu, Mistake, NAME_HINT, showIf, suggestingField } from "./forms.js";
import { freeFields } from "./metric.js";
import { createOutcomes } from "./outcomes.js";
import { createSplit } from "./split.js";

// Each field's label, hint and example. Those in LISTS take several names.
const QUESTIONS = {
  experiment: ["Experiment", "Which of the source's experiments to read.", "checkout-2"],
  treatment: ["Treatment", "The column that says what each row received.", "variant"],
  instrument: ["Instrument", "The column that shifts the treatment and nothing else.", "offered"],
  arms: ["Arms", "Every arm's label. Optional for 0 and 1.", "A, B"],
  control: ["Control", "The arm to compare with. Optional for 0 and 1.", "A"],
  unit: ["User", "The column that names the user, if one can have several rows.", "user_id"],
  time: ["Time", "The column that says when each event happened.", "timestamp"],
  window: ["Window", "How long after a user's first exposure their outcomes count.", "14d, 6h or 30m"],
  outcomes: ["Outcomes", "What to measure, separated by commas.", "revenue"],
  by: ["Shift", "How far the treatment is moved.", "0.5 or 5%"],
  surrogates: ["Surrogates", "The early outcomes that predict the late one.", "visits, orders"],
  modifiers: ["Modifiers", "What the effect may vary with.", "age"],
  cost: ["Cost", "Of treating one user, in the outcome's units. Optional.", "0.5"],
  covariates: ["Covariates", "What was known before treatment, to adjust for. Optional.", "age, country"],
  segments: ["Segments", "Groups to show the effect in. Optional.", "country"],
  categorical: ["Categories", "Which of those columns hold labels, not numbers.", "country"],
};
const LISTS = ["arms", "outcomes", "surrogates", "modifiers", "covariates", "segments", "categorical"];
const ALWAYS_REQUIRED = ["experiment", "treatment", "window", "outcomes"];
// A column has one use. The fields of a group count as the same one.
const COLUMN_USES = [
  ...["treatment", "instrument", "unit", "time", "outcomes", "surrogates"].map((field) => [field]),
  ["modifiers", "covariates", "segments"],
];

function assignmentField() {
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

/**
 * `show` takes what is known of the events: a file's `columns`, or a `source`'s details, or neither.
 * `defineMetric` lets the user add a metric to that source.
 */
export function createDraft(defineMetric) {
  const name = input("checkout", { required: true });
  const model = menu(Object.entries(MODELS).map(([value, { title }]) => [value, `${title} (${value})`]));
  const more = h("textarea", { rows: 3, placeholder: '{"min_size": 1000, "min_duration": "7d"}' });
  const [assignment, split] = [assignmentField(), createSplit("Planned split")];
  const outcomes = createOutcomes((outcome) => source?.spec.metrics[outcome] ?? {});
  const controls = {};
  const questions = {};
  const isList = (key) =>
    LISTS.includes(key) || (key === "treatment" && declared(model.value).several_treatments);
  for (const [key, [label, hint, example]] of Object.entries(QUESTIONS)) {
    controls[key] = input(example);
    questions[key] = suggestingField(key, label, hint, controls[key], () => isList(key));
  }
  // The spec would take a bare number for seconds.
  Object.assign(controls.window, {
    pattern: "\\s*[\\d.]+[smhd]\\s*",
    title: "A number and a unit, such as 14d, 6h or 30m",
  });
  const ask = (...keys) => keys.map((key) => questions[key].element);
  const withoutTime = h(
    "p.note",
    "Without a time, a user's rows cannot be added up. Each row then counts, and the intervals allow for a " +
      "user's rows being alike.",
  );
  const newMetric = h(
    "div.controls",
    h("button", { type: "button", onclick: defineMetric }, "Define a metric"),
  );
  const element = h(
    "div.form",
    { oninput: refresh },
    h(
      "div.halves",
      field("name", "Name", NAME_HINT, name),
      field("model", "Model", "The first suits most A/B tests.", model),
    ),
    ask("experiment", "treatment", "instrument"),
    h("div.halves", ask("arms", "control")),
    assignment,
    split.element,
    h("div.halves", ask("unit", "time")),
    withoutTime,
    ask("window", "outcomes"),
    newMetric,
    outcomes.element,
    ask("by", "surrogates", "modifiers", "cost", "covariates", "segments", "categorical"),
    h(
      "details",
      h("summary", "More settings"),
      field("more", "Further fields", "Any other field of the spec, as JSON.", more),
    ),
  );
  const suggested = {};
  let [columns, source] = [[], null];

  const chosen = (key) => questions[key].chosen();
  const isRandomised = () => assignment.querySelector(":checked:enabled")?.value === "randomised";
  const arms = () => (chosen("arms").length ? chosen("arms") : ["0", "1"]);
  const countsUsers = () => Boolean(source || (chosen("unit").length && chosen("time").length));

  /** Fills a field in, unless the user has put something of their own there. */
  function propose(control, key, value = "") {
    if (control.value === (suggested[key] ?? "")) control.value = value;
    suggested[key] = value;
  }

  function armColumn() {
    const [column] = chosen(declared(model.value).arms_in === "instrument" ? "instrument" : "treatment");
    return columns.find(({ name }) => name === column);
  }

  function applies(key) {
    const { arms_in: armsIn, fields, labels } = declared(model.value);
    if (key === "experiment") return Boolean(source);
    if (["treatment", "unit", "time"].includes(key)) return !source;
    if (key === "window") return countsUsers();
    if (["arms", "control"].includes(key))
      return armsIn != null || (labels && Boolean(source || armColumn()?.kind === "label"));
    if (key === "categorical") return !columns.length && fields.includes("covariates");
    return key === "outcomes" || fields.includes(key);
  }

  function suggestions(key) {
    if (key === "experiment") return Object.keys(source?.experiments ?? {});
    if (key === "control") return chosen("arms");
    if (key === "categorical") return [...new Set([...chosen("covariates"), ...chosen("modifiers")])];
    if (!COLUMN_USES.flat().includes(key)) return [];
    if (source) return key === "outcomes" ? Object.keys(source.spec.metrics) : freeFields(source);
    const suits = {
      unit: ({ levels, kind }) => !levels && kind !== "time",
      time: ({ kind }) => kind === "time",
      outcomes: ({ kind }) => kind === "number",
      segments: ({ levels, kind }) => levels || kind === "label",
    };
    return columns.filter(suits[key] ?? Boolean).map(({ name }) => name);
  }

  function refresh() {
    const { fields, required, learns_effects: learnsPolicy } = declared(model.value);
    for (const [key, question] of Object.entries(questions)) {
      showIf(applies(key), question.element);
      controls[key].required = [...ALWAYS_REQUIRED, ...required].includes(key);
    }
    const levels = source ? source.experiments[chosen("experiment")[0]] : armColumn()?.levels;
    propose(controls.arms, "arms", joinNames(Object.keys(levels ?? {}).filter(Boolean)));
    controls.control.required = chosen("arms").some((arm) => !/^(0|1|true|false)$/i.test(arm));
    for (const [key, question] of Object.entries(questions)) {
      const taken = COLUMN_USES.some((group) => group.includes(key))
        ? COLUMN_USES.filter((group) => !group.includes(key))
        : [];
      question.suggest(suggestions(key), taken.flat().flatMap(chosen));
    }
    showIf(fields.includes("allocation"), assignment);
    split.show(arms());
    showIf(isRandomised(), split.element);
    newMetric.hidden = !source;
    withoutTime.hidden = !chosen("unit").length || countsUsers();
    const judged = fields.includes("role") && assignment.querySelector(":checked")?.value !== "observed";
    outcomes.show(chosen("outcomes"), [
      ...(judged ? ["direction", "role", "margin"] : []),
      ...(learnsPolicy ? ["direction"] : []),
      ...(countsUsers() && !source ? ["aggregate"] : []),
      ...(fields.includes("quantile") && !source ? ["quantile"] : []),
    ]);
  }

  function read() {
    const given = Object.keys(questions).filter((key) => chosen(key).length);
    const value = (key) => (LISTS.includes(key) || chosen(key).length > 1 ? chosen(key) : chosen(key)[0]);
    const { unit, ...fields } = Object.fromEntries(given.map((key) => [key, value(key)]));
    const withoutNulls = (outcome) =>
      Object.fromEntries(Object.entries(outcome).filter(([, one]) => one != null));
    const further = readObject(more.value.trim() || "{}");
    return {
      model: model.value,
      source: source?.name,
      ...fields,
      [countsUsers() ? "unit" : "cluster"]: unit,
      outcomes: outcomes.read().map(withoutNulls),
      allocation: isRandomised() && !further.propensity ? split.read() : undefined,
      ...further,
    };
  }

  function show(known) {
    [columns, source] = [known.columns ?? [], known.source ?? null];
    const unit = columns.find(({ is_user }) => is_user);
    const times = columns.filter(({ kind }) => kind === "time");
    propose(controls.unit, "unit", unit?.name);
    propose(controls.time, "time", unit && times.length === 1 ? times[0].name : "");
    propose(controls.experiment, "experiment", known.experiment);
    propose(name, "name", known.name);
    refresh();
  }

  function addOutcome(outcome) {
    controls.outcomes.value = joinNames([...new Set([...chosen("outcomes"), outcome])]);
    refresh();
  }

  return {
    element,
    show,
    read,
    addOutcome,
    name: () => name.value,
    experiment: () => chosen("experiment")[0],
  };
}

function readObject(text) {
  try {
    const fields = JSON.parse(text);
    if (fields?.constructor === Object) return fields;
  } catch {
    // refused below
  }
  throw new Mistake('Write the further fields as one JSON object, such as {"min_size": 1000}.');
}
