// An effect in plain words. Each function returns text and nodes, ready for `h`.

import { joined, named } from "./dom.js";
import {
  armName,
  causeAndTerm,
  crossesGuardrail,
  declared,
  firstGoal,
  liftRange,
  outcomeOf,
  side,
  tone,
  writer,
} from "./effects.js";
import { confidence, count, duration, liftText, number } from "./format.js";

/** The effect to lead with: one that decided the verdict, or else a clear one on the first goal. */
export function leadingEffect(spec, result) {
  const { verdict } = result;
  const known = result.effects.filter((effect) => effect.estimate != null);
  const decisive = { ship: "good", roll_back: "bad" }[verdict?.decision];
  const inQuestion = known.filter(({ arm }) => verdict?.arm == null || arm === verdict.arm);
  const crossed = (effect) => decisive === "bad" && crossesGuardrail(result, effect);
  const decided = (effect) =>
    outcomeOf(spec, effect).role === "goal" && tone(spec, result, effect) === decisive;
  const isConstant = ({ arm, term }) => arm == null && term === "intercept";
  const onGoal = inQuestion.filter(
    (effect) => effect.outcome === firstGoal(spec).name && !isConstant(effect),
  );
  return (
    inQuestion.find(crossed) ??
    inQuestion.find(decided) ??
    onGoal.find(side) ??
    onGoal[0] ??
    known[0] ??
    result.effects[0]
  );
}

/** A headline, and the sentences that back it, for an effect that has an estimate. */
export function describe(spec, result, effect) {
  if (spec.modifiers.length && declared(spec.model).modifier_terms) return describeVariation(spec, result, effect);
  const write = writer(spec.model, effect);
  if (effect.cs && !side(effect)) {
    const byChance =
      effect.cs[0] * effect.cs[1] > 0 && " Among this many comparisons, that could still be chance.";
    return {
      headline: ["No clear effect of ", cause(spec, effect), " on ", named(effect.outcome), " so far."],
      detail: [`The estimate is ${write.value(effect.estimate)}. `, plausible(spec, effect), byChance],
    };
  }
  return { headline: claim(spec, effect), detail: plausible(spec, effect) };
}

/** The leading effect beside a verdict, which has already said what follows from it. */
export function evidence(spec, effect) {
  const { lift } = effect;
  const write = writer(spec.model, effect);
  const [size, range] = lift?.cs
    ? [liftText(lift.estimate), liftRange(lift.cs)]
    : [write.value(effect.estimate), write.range(effect.cs)];
  return { size, range: effect.cs && `${range}, with ${confidence(spec)} confidence` };
}

export function stillNeeded({ needed, outcome }) {
  if (!needed?.events) return null;
  const wait = needed.seconds == null ? "" : ` (${duration(needed.seconds)} at this rate)`;
  const opening = `About ${count(Number(needed.events.toPrecision(2)))} more observations${wait} would give an 80% chance of detecting`;
  return [opening, ` a change of ${number(needed.effect, needed.effect)} in `, named(outcome), "."];
}

const cause = (spec, effect) => named(causeAndTerm(spec, effect)[0]);

function claim(spec, effect) {
  const write = writer(spec.model, effect);
  const rises = effect.estimate > 0;
  const words = {
    cause: cause(spec, effect),
    subject: [effect.arm == null && "One more unit of ", cause(spec, effect)],
    outcome: named(effect.outcome),
    instrument: spec.instrument && named(spec.instrument),
    size: write.size(effect.estimate),
    value: write.value(effect.estimate),
    raises: rises ? "raises" : "lowers",
    more: rises ? "more" : "less",
    versus: effect.arm != null && [", compared with ", named(armName(spec, spec.control))],
  };
  const parts = declared(spec.model).claim.split(/\{(\w+)\}/);
  return parts.map((part, index) => (index % 2 ? words[part] : part));
}

function plausible(spec, effect) {
  if (!effect.cs) return "This estimate has no interval.";
  const [low, high] = effect.cs.map(writer(spec.model, effect).value);
  const lift = effect.lift?.cs && `, a lift of ${liftRange(effect.lift.cs)}`;
  return [`With ${confidence(spec)} confidence it lies between ${low} and ${high}`, lift, "."];
}

function describeVariation(spec, result, effect) {
  const terms = result.effects.filter(({ outcome, arm }) => outcome === effect.outcome && arm === effect.arm);
  const slopes = terms.filter(({ term }) => term !== "intercept");
  const clear = slopes.filter(side);
  const value = (term) => writer(spec.model, term).value(term.estimate);
  const subject = ["effect of ", cause(spec, effect), " on ", named(effect.outcome)];
  const some = (items) => [
    joined(items.slice(0, 3), ", "),
    items.length > 3 && ` and ${items.length - 3} more`,
  ];
  const moves = (modifier) => clear.some(({ term }) => term === modifier || term.startsWith(`${modifier}=`));
  const headline = clear.length
    ? ["The ", subject, " varies with ", some(spec.modifiers.filter(moves).map(named)), "."]
    : ["No clear sign so far that the ", subject, " varies with ", some(spec.modifiers.map(named)), "."];
  const step = (slope) => [
    value(slope),
    spec.modifiers.includes(slope.term) ? " for each unit of " : " where ",
    named(slope.term),
  ];
  const intercept = terms.find(({ term }) => term === "intercept") ?? effect;
  const steps = some(clear.map(step));
  const base = `It is ${value(intercept)} where every modifier is zero or at its base level`;
  return { headline, detail: [base, clear.length > 0 && [", and changes by ", steps], "."] };
}
