// The top of a stream's view: the result's headline, then the figures that say how far along it is.

import { badge, h, isolated, named } from "./dom.js";
import {
  armName,
  crossesGuardrail,
  earlyEffect,
  earlyTone,
  effectName,
  isRandomised,
  liftRange,
  measured,
  modelTitle,
  splitText,
  tone,
  writer,
} from "./effects.js";
import { ago, confidence, count, counted, duration, inWords, liftText, percent, rate } from "./format.js";

const STANDINGS = {
  ship: ["good", "check", "Ship"],
  roll_back: ["bad", "cross", "Roll back"],
  rolled_back: ["plain", "cross", "Rolled back"],
  no_effect: ["plain", "level", "No effect that matters"],
  keep_running: ["info", "clock", "Keep running"],
  undecided: ["plain", "level", "Undecided"],
  ready: ["info", "effect", "Ready"],
  unreliable: ["bad", "warning", "Unreliable"],
  warming_up: ["plain", "clock", "Warming up"],
  rebuilding: ["info", "clock", "Rebuilding"],
  empty: ["plain", "clock", "No events yet"],
  nothing_counted: ["bad", "warning", "Nothing counted"],
  broken: ["bad", "warning", "Damaged"],
  stalled: ["bad", "clock", "Waiting for a worker"],
  unavailable: ["bad", "warning", "Out of reach"],
};
// In place of the standing's own word, which these headlines spell out.
const LABELS = {
  ship: "Verdict",
  roll_back: "Verdict",
  no_effect: "Verdict",
  keep_running: "No verdict yet",
};
const PART_OF_WARMING_UP = ["too_few_events", "awaiting_refit"];
const LATE_REFIT = 10; // seconds
const WORKER_BEHIND = {
  code: "worker_behind",
  message:
    "A refit is overdue, so this result may lack recent events. They are safe; check that a worker is running.",
};

export const isWorkerBehind = (activity) => activity?.worker_lag > LATE_REFIT;

/** The tone, icon and word for a headline's `standing`, or that of a row in the list of streams. */
export const appearance = (standing) => STANDINGS[standing];

export function subtitle(spec) {
  const design = isRandomised(spec) ? "Randomised" : "Observational";
  const parts = [design, modelTitle(spec.model), spec.arms && counted(spec.arms.length, "arm")];
  return [...parts, spec.covariates.length && counted(spec.covariates.length, "covariate")]
    .filter(Boolean)
    .join(" · ");
}

export function summary({ spec, result, activity }) {
  const { standing, text, details, caveat, effect } = result.headline;
  const [colour, shape, word] = appearance(standing);
  const labels = [...(spec.arms ?? []), ...spec.outcomes.map(({ name }) => name), spec.treatment].flat();
  const isTold = ({ code }) =>
    code === standing || (result.status === "warming_up" && PART_OF_WARMING_UP.includes(code));
  const remarks = result.problems.filter((problem) => !problem.serious && !isTold(problem));
  if (isWorkerBehind(activity)) remarks.unshift(WORKER_BEHIND);
  const faults = [
    ...result.problems.filter(({ serious }) => serious).map((problem) => problemItem("bad", problem)),
    ...breaches(spec, result.verdict),
  ];
  return h(
    `div.card.summary.${colour}`,
    { class: result.status },
    h(
      "div.conclusion",
      h(
        "div.words",
        h(
          "div.controls",
          { role: "status" },
          badge(colour, shape, LABELS[standing] ?? word),
          result.closed && badge("plain", "lock", "Closed"),
        ),
        h("h2.headline", isolated(text, labels)),
        details.map((detail) => h("p", isolated(detail, labels))),
        caveat && h("p.note", caveat),
        faults.length > 0 && h("ul.faults", faults),
      ),
      effect && leadingFigures(spec, result, effect),
    ),
    remarks.length > 0 &&
      h(
        "ul.remarks",
        remarks.map((problem) => problemItem("warn", problem)),
      ),
    progress(spec, result, effect, activity),
  );
}

export const problemItem = (colour, { code, message }) =>
  h("li", badge(colour, "warning", inWords(code)), h("span", message));

/** The guardrails crossed by the arm that the verdict names. The headline's details recall any others. */
function breaches(spec, verdict) {
  const own = verdict?.guardrails_crossed.filter(({ arm }) => arm === verdict.arm) ?? [];
  const item = ({ arm, outcome }) =>
    h(
      "li",
      badge("bad", "warning", "Guardrail crossed"),
      h("span", named(armName(spec, arm)), " harms ", named(outcome), "."),
    );
  const rest = own.length > 3 ? [h("li", `And ${own.length - 3} more, marked below.`)] : [];
  return [...own.slice(0, 3).map(item), ...rest];
}

const bigFigure = (colour, label, size, note) =>
  h(`div.figure.${colour}`, h("span.label", label), h("strong", size), h("span.note", note));

function leadingFigures(spec, result, effect) {
  if (["unreliable", "rebuilding", "warming_up"].includes(result.headline.standing)) return null;
  return result.verdict ? verdictFigure(spec, result, effect) : adjustmentFigures(spec, result, effect);
}

function verdictFigure(spec, result, effect) {
  const label = [named(effectName(spec, effect)), " on ", named(measured(spec, effect))];
  const colour = tone(spec, result, effect);
  // Harm that only an early result shows must not stand beside the complete windows' harmless figure.
  if (effect.early?.cs && (!effect.cs || (crossesGuardrail(result, effect) && colour !== "bad"))) {
    const early = earlyEffect(effect);
    const { value, range } = writer(spec.model, early);
    const note = `${range(early.cs)} in the first ${duration(effect.early.horizon)}: an early result`;
    return h("div.figures", bigFigure(earlyTone(spec, result, effect), label, value(early.estimate), note));
  }
  if (!effect.cs) return null;
  const { lift } = effect;
  const { value, range } = writer(spec.model, effect);
  const [size, interval] = lift?.cs
    ? [liftText(lift.estimate, lift.cs), liftRange(lift.cs)]
    : [value(effect.estimate), range(effect.cs)];
  return h("div.figures", bigFigure(colour, label, size, `${interval}, with ${confidence(spec)} confidence`));
}

function adjustmentFigures(spec, result, effect) {
  if (effect.unadjusted == null || spec.modifiers.length || !spec.covariates.length) return null;
  const { value, range } = writer(spec.model, effect);
  const interval = effect.cs && `${range(effect.cs)} (${confidence(spec)})`;
  return h(
    "div.figures",
    bigFigure(tone(spec, result, effect), "Adjusted", value(effect.estimate), interval),
    bigFigure("faint", "Unadjusted", writer(null, effect).value(effect.unadjusted), "difference in means"),
  );
}

function progress(spec, result, effect, activity) {
  const removed = result.status === "ready" && isRandomised(spec) && effect?.variance_removed >= 0.005;
  const running = activity && !result.closed;
  const split = result.arms.map(({ arm, allocation }) => [arm, allocation]);
  const entries = [
    [spec.unit ? "Units" : "Observations", count(result.n)],
    running && ["Event rate", rate(activity.event_rate)],
    activity && ["Last event", ago(activity.last_event_age)],
    (running || result.pending > 0) && ["Pending", count(result.pending)],
    ["Skipped", count(result.skipped)],
    removed && ["Variance removed", percent(effect.variance_removed)],
    split[0]?.[1] != null && [result.closed ? "Last split" : "Split now", splitText(spec, split)],
  ];
  return stats(entries);
}

/** A row of figures, from [name, value] pairs and gaps. */
export const stats = (entries) =>
  h(
    "dl.stats",
    entries.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
