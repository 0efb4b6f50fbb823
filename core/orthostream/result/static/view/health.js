// The health panel: the checks behind the estimate, each with what it means.

import { badge, h, named, pager, sectionHead } from "./dom.js";
import { armName, declared, effectKey, effectTitle, isRandomised, writer } from "./effects.js";
import { count, duration, inWords, number, percent, signed, UNKNOWN } from "./format.js";
import { isWorkerBehind } from "./summary.js";

const BALANCED = 0.1; // the usual limit on a standardised difference
const SYMBOLS = { g: "baseline (g)", gamma: "gradient correction (γ)" };
const COUNTS = { units: "Units exposed", nuisance_events: "Rows taught" }; // the rest read well as they are

export function createHealth(redraw) {
  const [arms, overlaps, covariates, models, effects, bounds] = [6, 3, 6, 6, 6, 6].map((step) =>
    pager(step, redraw),
  );
  return (state) => {
    const panels = [
      sampleRatio(state, arms),
      overlap(state, overlaps),
      balance(state, covariates),
      nuisances(state, models),
      sensitivity(state, effects),
      confounders(state, bounds),
      processing(state),
    ];
    return [sectionHead("Health"), h("div.panels", panels)];
  };
}

const panel = (title, state, note, ...content) =>
  h("section.card.panel", h("header", h("h3", title), state), h("p.note", note), content);

const check = (passes, fine, faulty, colour = "warn") =>
  passes ? badge("good", "check", fine) : badge(colour, "warning", faulty);

function rowsTable(titles, items, pages, cells) {
  const row = (item) => {
    const [label, ...rest] = cells(item);
    return h(
      "tr",
      h("th", { scope: "row" }, label),
      rest.map((cell) => h("td.number", cell)),
    );
  };
  const head = h(
    "tr",
    titles.map((title, index) => h(!title ? "td" : index ? "th.number" : "th", title)),
  );
  return [h("table.compact", h("thead", head), h("tbody", pages.take(items).map(row))), pages.more(items)];
}

function sampleRatio({ spec, result, diagnostics, history }, pages) {
  const test = diagnostics.sample_ratio;
  const observed = test ? Object.entries(test.observed) : result.arms.map((arm) => [arm.arm, arm.count]);
  if (!observed.length) return null;
  observed.sort(([a], [b]) => spec.arms.indexOf(a) - spec.arms.indexOf(b));
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const total = sum(observed.map(([, n]) => n));
  const share = (part, whole) => percent(whole ? part / whole : null, 1);
  const expected = test?.expected;
  const ramped = history.marks.some(({ kind }) => kind === "allocation");
  const cells = ([arm, n]) => [
    named(armName(spec, arm)),
    count(n),
    share(n, total),
    ...(expected ? [share(expected[arm], sum(Object.values(expected)))] : []),
  ];
  const table = rowsTable(
    ["Arm", "Count", "Share", ...(expected ? [ramped ? "Expected" : "Planned"] : [])],
    observed,
    pages,
    cells,
  );
  if (!test) return panel("Arms", null, "No split was planned, so there is none to test.", table);
  const state = check(!test.mismatch, "As planned", "Mismatch", "bad");
  const blend = ramped && expected ? " What is expected adds up every split that the stream has had." : "";
  return panel("Sample ratio", state, `Whether ${test.counted} arrive in the planned split.${blend}`, table);
}

function overlap({ spec, result, diagnostics }, pages) {
  const arms = diagnostics.overlap;
  if (!arms.length) return null;
  const poor = result.problems.some(({ code }) => code === "poor_overlap");
  const entry = ({ arm, histogram, clipped_share, effective_size }) => {
    const tallest = Math.max(...histogram, 1);
    const bar = (rows, index) => {
      const height = rows && Math.max(3, Math.round((100 * rows) / tallest));
      return h("rect", {
        x: `${5 * index + 0.3}%`,
        width: "4.4%",
        y: `${100 - height}%`,
        height: `${height}%`,
      });
    };
    const facts = `${percent(clipped_share, 1)} clipped · worth ${count(effective_size)} rows`;
    return h(
      "div.distribution",
      h("div", named(armName(spec, arm)), h("span.note", facts)),
      h(
        "svg.histogram",
        { role: "img", "aria-label": `Rows by probability: ${histogram.join(", ")}` },
        histogram.map(bar),
      ),
    );
  };
  const scale = h("div.scale.note", h("span", "0"), h("span", "probability of the arm"), h("span", "1"));
  const note = "Every row needs a real chance of each arm.";
  return panel(
    "Overlap",
    check(!poor, "Enough", "Poor", "bad"),
    note,
    pages.take(arms).map(entry),
    scale,
    pages.more(arms),
  );
}

function balance({ spec, result, diagnostics }, pages) {
  // Small arms differ by chance alone, which is no cause for a warning.
  const smallest = Math.min(result.n, ...result.arms.map((arm) => arm.count).filter(Boolean));
  const limit = Math.max(BALANCED, 3 * Math.sqrt(2 / smallest));
  const size = (difference) => Math.abs(difference ?? 0);
  const known = diagnostics.balance.filter(({ before }) => before != null);
  if (!known.length) return null;
  const unbalanced = known.filter(({ after }) => size(after) > limit).length;
  const concern = ({ before, after }) => (size(after) > limit ? 1e6 * size(after) : size(before));
  const worstFirst = known.toSorted((a, b) => concern(b) - concern(a));
  const reach = Math.max(2.5 * limit, ...known.flatMap(({ before, after }) => [size(before), size(after)]));
  const at = (difference) => `${(6 + (88 * size(difference)) / reach).toFixed(1)}%`;
  const text = (difference) => (difference == null ? UNKNOWN : number(size(difference), 0.1));
  const cells = ({ covariate, before, after }) => [
    named(covariate),
    h(
      `svg.interval.shift.${size(after) > limit ? "warn" : "info"}`,
      { "aria-hidden": "true" },
      h("rect.margin", { x: "6%", width: `${(88 * limit) / reach}%`, height: "100%" }),
      after != null && h("line.whisker", { x1: at(before), x2: at(after), y1: "50%", y2: "50%" }),
      h("circle.before", { cx: at(before), cy: "50%", r: 3 }),
      after != null && h("circle", { cx: at(after), cy: "50%", r: 4 }),
    ),
    text(before),
    text(after),
  ];
  const measure = declared(spec.model).arms_in
    ? "How far the arms differ, in standard deviations"
    : `Each covariate's correlation with the ${spec.instrument ? "instrument" : "treatment"}`;
  return panel(
    "Balance",
    check(!unbalanced, "Balanced", `${count(unbalanced)} uneven`),
    `${measure}, before (○) and after (●) adjustment.`,
    rowsTable(["Covariate", "", "Before", "After"], worstFirst, pages, cells),
  );
}

function nuisances({ diagnostics }, pages) {
  if (!diagnostics.nuisances.length) return null;
  const cells = ({ name, learner, held_out_fit, trained_on, age }) => [
    [named(SYMBOLS[name] ?? name), h("div.note", named(`${learner}, on ${count(trained_on)} rows`))],
    percent(held_out_fit),
    count(age),
  ];
  const note = "What each model explains on rows it never saw, and the observations since it was fitted.";
  return panel(
    "What the covariates predict",
    null,
    note,
    rowsTable(["Predicts", "Fit", "Age"], diagnostics.nuisances, pages, cells),
  );
}

function sensitivity({ spec, diagnostics }, pages) {
  const known = diagnostics.effects.filter((effect) => effect.sampling_error != null);
  if (isRandomised(spec) || !known.length) return null;
  const cells = (effect) => {
    const { sampling_error: error, bias_correction: correction, bias_allowance: allowance } = effect;
    const corrected =
      Math.abs(correction) > error / 20 && h("div.note", named(`corrected by ${signed(correction, error)}`));
    const label = [named(effectTitle(spec, effect)), corrected];
    return [label, number(error, error), number(allowance, error), percent(effect.robustness_value)];
  };
  const note =
    "The sampling error, the allowance for the models' bias, and the share of what is unexplained that a " +
    "hidden confounder would need to erase the effect.";
  const titles = ["Effect", "Error", "Bias", "To erase"];
  return panel("Sensitivity", null, note, rowsTable(titles, known, pages, cells));
}

function confounders({ spec, result, diagnostics }, pages) {
  const effect = result.headline.effect;
  const known =
    effect && diagnostics.effects.find((health) => effectKey(health) === effectKey(effect))?.confounders;
  if (!known?.length || effect.estimate == null) return null;
  const keepsSign = ({ bounds }) => bounds && bounds[0] * bounds[1] > 0;
  const cells = (confounder) => [
    [named(confounder.covariate), !keepsSign(confounder) && h("div.note.crossed", "could erase the effect")],
    confounder.bounds ? writer(spec.model, effect).range(confounder.bounds) : "no bound",
  ];
  const note = [
    "Where the estimate for ",
    named(effectTitle(spec, effect)),
    " could lie if a confounder that nobody measured were as strong as a covariate. Sampling error comes on top.",
  ];
  const state = check(known.every(keepsSign), "Keeps its sign", "Fragile");
  return panel("Hidden confounders", state, note, rowsTable(["As strong as", "Effect"], known, pages, cells));
}

function processing({ result, diagnostics, activity }) {
  const isCurrent = activity && result.rebuilding == null; // the lag says nothing of a rebuild
  const lag = activity?.worker_lag;
  const rows = [
    ...(isCurrent ? [["Worker lag", lag >= 0.5 ? duration(lag) : "none"]] : []),
    ["Refits", count(diagnostics.refits)],
    ["In the estimate", count(result.n)],
    ["Pending", count(result.pending)],
    ...Object.entries(result.counts).flatMap(([name, n]) =>
      n ? [[COUNTS[name] ?? inWords(name), count(n)]] : [],
    ),
    ...result.caps.map(({ outcome, cap, changed }) => [
      cap == null ? `No cap yet on ${outcome}` : `${outcome} capped at ${number(cap)}`,
      `${count(changed)} changed`,
    ]),
  ];
  const note = "What became of the events. A refit learns anew how to adjust for the covariates.";
  const row = ([name, value]) => h("tr", h("th", { scope: "row" }, named(name)), h("td.number", value));
  const state = isCurrent && check(!isWorkerBehind(activity), "Keeping up", "Worker behind");
  return panel("Processing", state, note, h("table.compact", h("tbody", rows.map(row))));
}
