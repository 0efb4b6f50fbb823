// The top of a stream's view: what to conclude, then the figures that say how far along it is.

import { badge, h, named } from "./dom.js";
import { armName, declared, effectName, isRandomised, modelTitle, tone, writer } from "./effects.js";
import { ago, confidence, count, counted, inWords, percent, rate } from "./format.js";
import { describe, evidence, leadingEffect, stillNeeded } from "./sentences.js";

const STANDINGS = {
  ship: ["good", "check", "Ship"],
  roll_back: ["bad", "cross", "Roll back"],
  no_effect: ["plain", "level", "No effect that matters"],
  keep_running: ["info", "clock", "Keep running"],
  unreliable: ["bad", "warning", "Unreliable"],
  warming_up: ["plain", "clock", "Warming up"],
  empty: ["plain", "clock", "No events yet"],
  broken: ["bad", "warning", "Damaged"],
  stalled: ["bad", "clock", "Waiting for a worker"],
  unavailable: ["bad", "warning", "Out of reach"],
  ready: ["info", "effect", "Ready"],
};

/** The tone, icon and word for where a result, or a row of the list of streams, stands. */
export function standing({ status, verdict, n, pending, skipped }) {
  if (status === "ready") return STANDINGS[verdict?.decision ?? "ready"];
  return STANDINGS[status === "warming_up" && !n && !pending && !skipped ? "empty" : status];
}

export function subtitle(spec) {
  const design = isRandomised(spec) ? "Randomised" : "Observational";
  const parts = [design, modelTitle(spec.model), spec.arms && counted(spec.arms.length, "arm")];
  return [...parts, spec.covariates.length && counted(spec.covariates.length, "covariate")]
    .filter(Boolean)
    .join(" · ");
}

export function summary({ spec, result, activity }) {
  const effect = leadingEffect(spec, result);
  const [colour, shape, word] = standing(result);
  const decision = result.status === "ready" && result.verdict?.decision; // which the headline spells out
  const label = !decision ? word : decision === "keep_running" ? "No verdict yet" : "Verdict";
  const { headline, detail, figure } = conclusion(spec, result, effect);
  const remarks = result.problems.filter((problem) => !problem.serious && problem !== awaited(result));
  return h(
    `div.card.summary.${colour}`,
    { class: result.status },
    h(
      "div.conclusion",
      h(
        "div.words",
        h("div", { role: "status" }, badge(colour, shape, label)),
        h("h2.headline", headline),
        detail,
      ),
      figure,
    ),
    remarks.length > 0 &&
      h(
        "ul.remarks",
        remarks.map((problem) => problemItem("warn", problem)),
      ),
    figures(spec, result, effect, activity),
  );
}

function conclusion(spec, result, effect) {
  const { status, verdict, problems } = result;
  if (status === "unreliable") {
    const items = problems.filter(({ serious }) => serious).map((problem) => problemItem("bad", problem));
    return { headline: "Do not act on these numbers.", detail: h("ul.faults", items) };
  }
  if (standing(result) === STANDINGS.empty) {
    const detail = "The estimate appears here as soon as events arrive, and moves with each one.";
    return { headline: "Waiting for the first events.", detail: h("p", detail) };
  }
  if (status === "warming_up" || effect?.estimate == null) {
    return { headline: "Too early to say.", detail: h("p", whyTooEarly(result)) };
  }
  if (verdict) {
    const needed = verdict.decision === "keep_running" && stillNeeded(effect);
    const detail = [h("p", verdict.reason), needed && h("p", needed), breaches(spec, verdict)];
    return { headline: verdict.message, detail, figure: verdictFigure(spec, result, effect) };
  }
  const { headline, detail } = describe(spec, result, effect);
  const caveat = assumption(spec) && h("p.note", assumption(spec));
  return { headline, detail: [h("p", detail), caveat], figure: adjustmentFigure(spec, result, effect) };
}

/** The problem that is no more than the reason for warming up. */
const awaited = ({ status, problems }) =>
  status === "warming_up"
    ? problems.find(({ code }) => ["too_few_events", "awaiting_refit"].includes(code))
    : null;

function whyTooEarly(result) {
  const open = result.counts.open_units;
  if (open && !result.n) return `A unit counts once its window has closed. Still open: ${count(open)}.`;
  return awaited(result)?.message ?? "Intervals appear once there is enough data.";
}

function assumption(spec) {
  const { assumption: stated } = declared(spec.model);
  if (spec.instrument || !stated) return stated;
  if (isRandomised(spec)) return null;
  return spec.covariates.length || spec.modifiers.length
    ? stated
    : "Nothing is adjusted for, so this is causal only if the treatment was assigned at random.";
}

function problemItem(colour, { code, message }) {
  const title = inWords(code);
  return h("li", badge(colour, "warning", title), h("span", message));
}

function breaches(spec, { guardrails_crossed: crossed }) {
  const item = ({ arm, outcome }) =>
    h(
      "li",
      badge("bad", "warning", "Guardrail crossed"),
      h("span", named(armName(spec, arm)), " harms ", named(outcome), "."),
    );
  const rest = crossed.length > 3 && h("li", `And ${crossed.length - 3} more, marked below.`);
  return crossed.length > 0 && h("ul.faults", crossed.slice(0, 3).map(item), rest);
}

const bigFigure = (colour, label, size, note) =>
  h(`div.figure.${colour}`, h("span.label", label), h("strong", size), h("span.note", note));

function verdictFigure(spec, result, effect) {
  const { size, range } = evidence(spec, effect);
  const label = [named(effectName(spec, effect)), " on ", named(effect.outcome)];
  return h("div.figures", bigFigure(tone(spec, result, effect), label, size, range));
}

function adjustmentFigure(spec, result, effect) {
  if (effect.unadjusted == null || spec.modifiers.length || !spec.covariates.length) return null;
  const { value, range } = writer(spec.model, effect);
  const interval = effect.cs && `${range(effect.cs)} (${confidence(spec)})`;
  return h(
    "div.figures",
    bigFigure(tone(spec, result, effect), "Adjusted", value(effect.estimate), interval),
    bigFigure("faint", "Unadjusted", writer(null, effect).value(effect.unadjusted), "difference in means"),
  );
}

function figures(spec, result, effect, activity) {
  const removed = result.status === "ready" && isRandomised(spec) && effect?.variance_removed >= 0.005;
  const entries = [
    [spec.unit ? "Units" : "Observations", count(result.n)],
    activity && ["Event rate", rate(activity.event_rate)],
    activity && ["Last event", ago(activity.last_event_age)],
    (activity || result.pending > 0) && ["Pending", count(result.pending)],
    ["Skipped", count(result.skipped)],
    removed && ["Variance removed", percent(effect.variance_removed)],
  ];
  return h(
    "dl.stats",
    entries.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}
