"""A decision in plain words, from intervals that hold for all arms and outcomes under continuous looking."""

from dataclasses import dataclass, field

from orthostream.result import Breach, Effect, Verdict
from orthostream.spec import Outcome, Spec, absolute


@dataclass
class _Standing:
    """What is established about one arm."""

    arm: str
    merit: float = 0.0  # the first goal's estimate, signed so that more is better
    wins: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    open_goals: list[str] = field(default_factory=list)
    flat_goals: list[str] = field(default_factory=list)
    open_guardrails: list[str] = field(default_factory=list)
    crossed: dict[str, str] = field(default_factory=dict)

    def enter(self, outcome: Outcome, effect: Effect) -> None:
        sign, margin = 1 if outcome.direction == "up" else -1, absolute(outcome.margin, effect.control_mean)
        low, high = sorted(sign * end for end in effect.adjusted_cs or (-float("inf"), float("inf")))
        if outcome.role == "guardrail":
            if high < -(margin or 0):
                self.crossed[outcome.name] = _change(effect)
            elif margin and low <= -margin:
                self.open_guardrails.append(outcome.name)
            return
        if not (self.wins or self.losses or self.open_goals or self.flat_goals):
            self.merit = sign * (effect.estimate or 0)
        if margin and -margin < low and high < margin:
            self.flat_goals.append(f"{outcome.name} is within ±{margin:g} of the control")
        elif low > 0 or high < 0:
            (self.wins if low > 0 else self.losses).append(_change(effect))
        else:
            self.open_goals.append(outcome.name)

    @property
    def harms(self) -> list[str]:
        return [*self.crossed.values(), *([] if self.wins else self.losses)]

    @property
    def ships(self) -> bool:
        return bool(self.wins) and not (self.losses or self.crossed or self.open_guardrails)

    @property
    def is_flat(self) -> bool:
        return bool(self.flat_goals) and not (self.wins or self.losses or self.open_goals)


def decide(spec: Spec, effects: list[Effect], running: list[str], n: int, duration: float | None) -> Verdict:
    """`running` are the arms, but the control, that are still up for a decision."""
    outcomes = {outcome.name: outcome for outcome in spec.outcomes}
    standings = {arm: _Standing(arm) for arm in running}
    for effect in effects:
        if effect.arm in standings:
            standings[effect.arm].enter(outcomes[effect.outcome], effect)
    arms = list(standings.values())
    verdict = _too_early(spec, n, duration) or _choose(spec, arms)
    verdict.guardrails_crossed = [Breach(arm.arm, outcome) for arm in arms for outcome in arm.crossed]
    return verdict


def _choose(spec: Spec, arms: list[_Standing]) -> Verdict:
    if winners := [arm for arm in arms if arm.ships]:
        best = max(winners, key=lambda arm: arm.merit)
        reason = f"Against {spec.control}, it {_joined(best.wins)}"
        if any(outcome.role == "guardrail" for outcome in spec.outcomes):
            reason += ", with no guardrail crossed"
        if len(winners) > 1:
            reason += f". {len(winners)} arms beat the control; this one has the best estimate"
        return Verdict("ship", best.arm, f"Ship {best.arm}.", f"{reason}.")
    if harmful := [arm for arm in arms if arm.harms]:
        worst = min(harmful, key=lambda arm: (not arm.crossed, arm.merit))
        reason = f"Against {spec.control}, it {_joined(worst.harms)}"
        reason += ", which crosses a guardrail." if worst.crossed else "."
        if len(arms) > 1:
            reason += " Give it no allocation to carry on with the others."
        return Verdict("roll_back", worst.arm, f"Roll back {worst.arm}.", reason)
    if all(arm.is_flat for arm in arms):
        goals = _joined(arms[0].flat_goals)
        return Verdict("no_effect", None, "No effect that matters.", f"In every arm, {goals}.")
    for arm in arms:
        if arm.wins and arm.losses:
            return _keep_running(
                f"{arm.arm} {_joined(arm.wins)} but {_joined(arm.losses)}; weigh that yourself."
            )
        if arm.wins:
            open_guardrails = _joined(arm.open_guardrails)
            return _keep_running(
                f"{arm.arm} {_joined(arm.wins)}, but harm to {open_guardrails} is not ruled out."
            )
    goals = _joined(list(dict.fromkeys(goal for arm in arms for goal in arm.open_goals)))
    return _keep_running(
        f"No arm's effect on {goals} can be told from chance yet." if goals else "No harm is shown."
    )


def _too_early(spec: Spec, n: int, duration: float | None) -> Verdict | None:
    if n < spec.min_size:
        return _keep_running(f"The test has {n:,} of the {spec.min_size:,} observations that it must have.")
    if spec.min_duration and duration is None and n:
        return _keep_running(
            "The test has a minimum duration, and its events have no time column to show it."
        )
    if (duration or 0) < spec.min_duration:
        return _keep_running(
            f"The test has run for {_span(duration or 0)} of at least {_span(spec.min_duration)}."
        )
    return None


def _keep_running(reason: str) -> Verdict:
    return Verdict("keep_running", None, "Keep running.", reason)


def _change(effect: Effect) -> str:
    assert effect.estimate is not None
    size = f"{abs(effect.lift.estimate):.1%}" if effect.lift else f"{abs(effect.estimate):.3g}"
    return f"{'raises' if effect.estimate > 0 else 'lowers'} {effect.outcome} by {size}"


def _joined(parts: list[str]) -> str:
    parts = parts if len(parts) <= 4 else [*parts[:3], f"{len(parts) - 3} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _span(seconds: float) -> str:
    size, unit = next(
        ((s, u) for s, u in ((86400, "days"), (3600, "hours"), (60, "minutes")) if seconds >= 2 * s),
        (1, "seconds"),
    )
    return f"{seconds / size:.3g} {unit}"
