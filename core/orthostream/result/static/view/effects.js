// What an effect is called and how its numbers read, for every model.

import { named } from "./dom.js";
import { liftText, number, quantileName, signed, UNKNOWN } from "./format.js";
import { MODELS, OWN_LOSS } from "./models.js";

/** What the model declares about itself. One with a `ratio` estimates its logarithm, labelled as the ratio. */
export const declared = (model) => (Object.hasOwn(MODELS, model) ? MODELS[model] : OWN_LOSS);

export const modelTitle = (model) => (Object.hasOwn(MODELS, model) ? MODELS[model].title : model);

export const armsAreInstrument = (spec) => declared(spec.model).arms_in === "instrument";

export const armColumn = (spec) => (armsAreInstrument(spec) ? spec.instrument : [spec.treatment].flat()[0]);

export const isRandomised = (spec) => spec.allocation != null || spec.propensity != null;

export const effectKey = (effect) => JSON.stringify([effect.outcome, effect.arm, effect.term]);

/** A bare 0, 1, true or false says nothing without its column. */
export function armName(spec, arm) {
  return /^(-?[\d.]+|true|false|yes|no)$/i.test(arm) ? `${armColumn(spec)} = ${arm}` : arm;
}

/** What has the effect, then, if the effect varies, which of its terms this is. */
function causeAndTerm(spec, { arm, term }) {
  if (arm == null || armsAreInstrument(spec)) return [term ?? [spec.treatment].flat()[0]];
  return term != null && (spec.modifiers.length || term !== "intercept")
    ? [armName(spec, arm), term]
    : [armName(spec, arm)];
}

/** What tells an effect from the others on its outcome. */
export const effectName = (spec, effect) => causeAndTerm(spec, effect).join(" · ");

/** The outcome, and which of its quantiles if the effect is not on its mean. */
export function measured(spec, effect) {
  const { name, quantile } = outcomeOf(spec, effect);
  return quantile ? `${quantileName(quantile)} of ${name}` : name;
}

export function effectTitle(spec, effect) {
  const [cause, ...term] = causeAndTerm(spec, effect);
  return [`${cause} on ${measured(spec, effect)}`, ...term].join(" · ");
}

/** What a coefficient of a modifier is measured from. */
export function termNote(spec, result, { term }) {
  if (!spec.modifiers.length || !declared(spec.model).modifier_terms || term == null) return null;
  if (term === "average") return "over everyone";
  if (spec.modifiers.includes(term)) return "the change for each unit";
  const base = (modifier) => (Object.hasOwn(result.base_levels, modifier) ? result.base_levels[modifier] : 0);
  if (term === "intercept")
    return `where ${spec.modifiers.map((one) => `${one} is ${base(one)}`).join(", ")}`;
  const modifier = Object.keys(result.base_levels).find((one) => term.startsWith(`${one}=`));
  return modifier && `the change from ${base(modifier)}`;
}

/** 1 or −1 once the interval that verdicts use lies to one side of no effect, and otherwise 0. */
export function side(effect) {
  const interval = effect.adjusted_cs ?? effect.cs;
  if (!interval) return 0;
  return interval[0] > 0 ? 1 : interval[1] < 0 ? -1 : 0;
}

export const outcomeOf = (spec, effect) => spec.outcomes.find((outcome) => outcome.name === effect.outcome);

export const directionText = ({ direction }) => (direction === "up" ? "higher is better" : "lower is better");

export const crossesGuardrail = ({ verdict }, effect) =>
  verdict?.guardrails_crossed.some(({ arm, outcome }) => arm === effect.arm && outcome === effect.outcome);

/** Beside slopes, an intercept is the effect where every modifier is 0, which may describe nobody. */
export const isBaseline = (spec, { term }) => term === "intercept" && spec.modifiers.length > 0;

export const isFifth = ({ term }) => term.startsWith("fifth");

/** Whether the figures are not to be acted on: they are unreliable, or a rebuild is about to replace them. */
export const isDoubtful = (result) => result.status === "unreliable" || result.rebuilding != null;

export const isStopped = (result, arm) => result.arms.some((one) => one.arm === arm && one.allocation === 0);

/** Only an experiment says which way is better, and only a running arm can be good news. */
export function tone(spec, result, effect) {
  if (isDoubtful(result) || !side(effect) || isBaseline(spec, effect)) return "plain";
  if (!result.verdict) return "info";
  if (side(effect) > 0 !== (outcomeOf(spec, effect).direction === "up")) return "bad";
  return isStopped(result, effect.arm) ? "info" : "good";
}

/** An effect's early result, in the shape of an effect. */
export const earlyEffect = ({ outcome, arm, term, early }) => ({ outcome, arm, term, ...early });

/** Nothing ships on an early result, so it is never green. */
export function earlyTone(spec, result, effect) {
  const colour = tone(spec, result, earlyEffect(effect));
  return colour === "good" ? "info" : colour;
}

/** An outcome's margin in its own units, where the spec may give it as a share of the control's mean. */
export function marginOf(spec, effect) {
  const { margin } = outcomeOf(spec, effect);
  return typeof margin === "string"
    ? (parseFloat(margin) / 100) * Math.abs(effect.control_mean ?? 0)
    : margin;
}

/** Writes an effect's values, all to the precision that its interval supports. */
export function writer(model, { estimate, cs }) {
  const resolution = cs ? (cs[1] - cs[0]) / 2 : Math.abs(estimate ?? 0) / 10;
  // The ends of a narrow interval get the same digits. Those of a wide one differ too much in size.
  const gauge = (value) => Math.exp(resolution > 0 && resolution < 1 ? estimate : value);
  const ratio = (value) => number(Math.exp(value), Math.min(1, resolution || 1) * gauge(value));
  const inRatios = declared(model).ratio;
  const value = (x) => (x == null ? UNKNOWN : inRatios ? `×${ratio(x)}` : signed(x, resolution));
  return {
    value,
    size: (x) => (inRatios ? ratio(x) : number(Math.abs(x), resolution)),
    level: (x) => number(x, resolution || undefined),
    range: (interval) => (interval ? `${value(interval[0])} to ${value(interval[1])}` : UNKNOWN),
  };
}

export const liftRange = (interval) => interval.map((end) => liftText(end, interval)).join(" to ");

const shareText = (share) => `${Number((100 * share).toPrecision(3))}%`;

/** From [arm, share] pairs. */
export const splitText = (spec, shares) =>
  shares.map(([arm, share], index) => [
    index > 0 && ", ",
    named(armName(spec, arm)),
    `\u00a0${shareText(share)}`,
  ]);
