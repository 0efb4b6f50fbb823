"""What effects say, in sentences."""

from orthostream.result import Effect, Result
from orthostream.result.leading import AVERAGE, side
from orthostream.result.wording import Figures, arm_name, confidence, joined, outcome_name, percent
from orthostream.spec import Outcome, Spec

_OTHER_CAUSES_TOLD = 4
_NOTABLE_SHARE = 0.15  # of the variation, for a modifier to be named


def cause(spec: Spec, effect: Effect) -> str:
    if spec.declaration.arms_in == "instrument":
        return spec.treatments[0]
    return arm_name(spec, effect.arm) or effect.term or spec.treatments[0]


def outcome_of(spec: Spec, effect: Effect) -> Outcome:
    return next(outcome for outcome in spec.outcomes if outcome.name == effect.outcome)


def measured(spec: Spec, effect: Effect) -> str:
    return outcome_name(outcome_of(spec, effect))


def title(spec: Spec, effect: Effect) -> str:
    subject = f"{cause(spec, effect)} on {measured(spec, effect)}"
    names_arm = effect.arm is not None and spec.declaration.arms_in != "instrument"
    return f"{subject} · {effect.term}" if names_arm and effect.term not in (None, "intercept") else subject


def account(spec: Spec, result: Result, effect: Effect) -> list[str]:
    """The leading effect, how sure it is and how it varies, and then each other arm or treatment in brief."""
    by_cause: dict[str, list[Effect]] = {cause(spec, effect): []}
    for other in [*result.averages, *result.effects]:
        if other.outcome == effect.outcome and other.estimate is not None:
            by_cause.setdefault(cause(spec, other), []).append(other)
    own, *others = (terms for terms in by_cause.values() if terms)
    sentences = _of_cause(spec, result, effect, own)
    for terms in others[:_OTHER_CAUSES_TOLD]:
        peer = next((term for term in terms if term.term == effect.term), terms[0])
        sentences.append(" ".join(_of_cause(spec, result, peer, terms, brief=True)))
    if (untold := len(others) - _OTHER_CAUSES_TOLD) > 0:
        sentences.append(f"The table has {untold} more.")
    return sentences


def _of_cause(
    spec: Spec, result: Result, effect: Effect, terms: list[Effect], brief: bool = False
) -> list[str]:
    variation = _slopes(spec, result, effect, terms) or _targeting(spec, result, effect, terms)
    if variation and effect.term != AVERAGE:
        return variation
    if brief:
        interval = f" ({Figures(effect).range(effect.cs)})" if effect.cs else ""
        return [_claim(spec, effect).removesuffix(".") + f"{interval}.", *variation[:1]]
    return [_claim(spec, effect), _plausible(spec, effect), *([" ".join(variation)] if variation else [])]


def _claim(spec: Spec, effect: Effect) -> str:
    assert effect.estimate is not None
    figures, name, rises = Figures(effect), cause(spec, effect), effect.estimate > 0
    average = "average " * (effect.term == AVERAGE)
    if effect.cs and not side(effect):
        return f"No clear {average}effect of {name} on {measured(spec, effect)} so far."
    return ("On average, " if average else "") + spec.declaration.claim.format(
        cause=name,
        subject=name if effect.arm is not None else f"One more unit of {name}",
        outcome=measured(spec, effect),
        instrument=spec.instrument,
        size=figures.size(effect.estimate),
        value=figures.value(effect.estimate),
        raises="raises" if rises else "lowers",
        more="more" if rises else "less",
        versus="" if effect.arm is None else f", compared with {arm_name(spec, spec.control)}",
        spec=spec,
    )


def _plausible(spec: Spec, effect: Effect) -> str:
    if not effect.cs or effect.estimate is None:
        return "This estimate has no interval."
    figures, lift = Figures(effect), effect.lift and effect.lift.cs
    low, high = map(figures.value, effect.cs)
    sentence = f"With {confidence(spec.alpha)} confidence it lies between {low} and {high}"
    sentence += f", a lift of {percent(lift[0], '+')} to {percent(lift[1], '+')}." if lift else "."
    if side(effect):
        return sentence
    by_chance = " Among this many comparisons, that could still be chance." * (
        effect.cs[0] * effect.cs[1] > 0
    )
    return f"The estimate is {figures.value(effect.estimate)}. {sentence}{by_chance}"


def _slopes(spec: Spec, result: Result, effect: Effect, terms: list[Effect]) -> list[str]:
    if not (spec.modifiers and spec.declaration.modifier_terms):
        return []
    subject = f"effect of {cause(spec, effect)} on {effect.outcome}"
    clear = {
        term.term or "": term for term in terms if term.term not in ("intercept", AVERAGE) and side(term)
    }
    if not clear:
        return [f"No clear sign so far that the {subject} varies with {joined(spec.modifiers)}."]
    moving = [m for m in spec.modifiers if any(name == m or name.startswith(f"{m}=") for name in clear)]

    def step(name: str, slope: Effect) -> str:
        size = Figures(slope).value(slope.estimate or 0)
        if name in spec.modifiers:
            return f"{size} for each unit of {name}"
        bases = (level for column, level in result.base_levels.items() if name.startswith(f"{column}="))
        return f"{size} where {name}" + next((f" rather than {level}" for level in bases), "")

    steps = joined([step(name, slope) for name, slope in clear.items()])
    return [f"The {subject} varies with {joined(moving)}.", f"It changes by {steps}."]


def _targeting(spec: Spec, result: Result, effect: Effect, terms: list[Effect]) -> list[str]:
    found = next((t for t in result.targeting if (t.outcome, t.arm) == (effect.outcome, effect.arm)), None)
    if found is None:
        return []
    if not found.varies:
        return ["No sign so far that it differs from one person to another."]
    foremost = [modifier for modifier, share in found.importance.items() if share >= _NOTABLE_SHARE]
    sentences = ["It differs between people" + f", mostly by {joined(foremost)}" * bool(foremost) + "."]
    policy, gain = next((term for term in terms if term.term == "policy"), None), found.over_everyone
    if policy and policy.cs and gain.cs and found.share_treated is not None:
        sentences.append(
            f"Treating only the {found.share_treated:.0%} who are predicted to repay it gains, per unit,"
            f" {_with_interval(policy)} over treating nobody, and {_with_interval(gain)} over treating everyone."
        )
    return sentences


def _with_interval(effect: Effect) -> str:
    assert effect.estimate is not None
    assert effect.cs
    return f"{Figures(effect).value(effect.estimate)} ({Figures(effect).range(effect.cs)})"
