"""Which of a result's effects leads."""

from orthostream.result import Breach, Effect, Result
from orthostream.spec import Spec

AVERAGE = "average"  # the term of an effect that varies, taken over everyone


def side(effect: Effect) -> int:
    """1 or −1 once the interval that verdicts use lies to one side of no effect, and otherwise 0."""
    low, high = effect.adjusted_cs or effect.cs or (0, 0)
    return (low > 0) - (high < 0)


def stopped_arms(result: Result) -> set[str]:
    return {arm.arm for arm in result.arms[1:] if arm.allocation == 0}


def leading_effect(spec: Spec, result: Result) -> Effect | None:
    """The one that decided the verdict. Before that, the most promising; with no verdict to come, the clearest."""
    verdict, stopped = result.verdict, stopped_arms(result)
    outcomes = {outcome.name: outcome for outcome in spec.outcomes}
    first_goal = next((o.name for o in spec.outcomes if o.role == "goal"), spec.outcomes[0].name)
    retreating = verdict is not None and verdict.decision == "roll_back"

    def rank(effect: Effect) -> tuple[float, ...]:
        outcome = outcomes[effect.outcome]
        in_question = effect.arm == verdict.arm if verdict and verdict.arm else effect.arm not in stopped
        strength = (effect.estimate or 0) / effect.std_error if effect.std_error else 0
        if verdict is None:
            overall = (effect.term == AVERAGE) - (effect.term == "intercept" and _has_slopes(spec, effect))
            return in_question, outcome.name == first_goal, overall, abs(side(effect)), abs(strength)
        sought = (1 if outcome.direction == "up" else -1) * (-1 if retreating else 1)
        crossed = retreating and Breach(effect.arm or "", outcome.name) in verdict.guardrails_crossed
        decides = outcome.role == "goal" and side(effect) == sought
        # Until one decides, any goal may be the one to end the test.
        on_goal = outcome.name == first_goal if decides else outcome.role == "goal"
        return in_question, crossed, decides, on_goal, effect.cs is not None, sought * strength

    known = [
        effect
        for effect in [*result.averages, *result.effects]
        if effect.estimate is not None or effect.early
    ]
    return max(known, key=rank, default=None)


def _has_slopes(spec: Spec, effect: Effect) -> bool:
    """Beside slopes, an intercept is the value where all else is 0, which may be far from any data."""
    return effect.arm is None or bool(spec.modifiers)
