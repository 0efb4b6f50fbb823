"""A decision in plain words, from intervals that hold for all arms and outcomes under continuous looking."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from orthostream.experiment.established import Harm
from orthostream.result import Breach, Effect, Verdict
from orthostream.result.wording import arm_name, joined, number, outcome_name, percent
from orthostream.spec import Outcome, Spec, absolute
from orthostream.spec.durations import in_words


class Finding(NamedTuple):
    """All that bears on one effect."""

    outcome: Outcome
    effect: Effect
    bounds: tuple[float, float]  # from complete windows, and exact where the outcome is rare; NaN if unknown
    harm: Harm | None  # beyond the margin, at any look so far
    unseen: str | None  # why nothing is known of it, if that is so
    comparable: bool  # false if the arms lack the outcome at different rates


class Extent(NamedTuple):
    n: int
    duration: float | None
    waiting: int  # the units whose goals' windows are open
    closed: bool


@dataclass
class _Standing:
    """What is established about one arm."""

    arm: str
    merit: float | None = None  # the first goal's estimate, signed so that more is better
    wins: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    open_goals: dict[str, str] = field(default_factory=dict)  # each with how bad it could be
    flat_goals: list[str] = field(default_factory=list)
    open_guardrails: dict[str, str | None] = field(default_factory=dict)  # each with why it is unseen
    crossed: dict[str, str] = field(default_factory=dict)

    def enter(self, finding: Finding) -> None:
        if finding.outcome.role == "guardrail":
            self._enter_guardrail(finding)
        elif finding.outcome.role == "goal":
            self._enter_goal(finding)

    def _enter_guardrail(self, finding: Finding) -> None:
        outcome, harm = finding.outcome, finding.harm
        margin = absolute(outcome.margin, finding.effect.control_mean) or 0
        worst = finding.bounds[0] if outcome.direction == "up" else -finding.bounds[1]
        if harm:
            self.crossed[outcome.name] = _harm(finding, harm)
        elif finding.unseen or (absolute(outcome.margin, 1) and not worst > -margin):
            self.open_guardrails[outcome.name] = finding.unseen

    def _enter_goal(self, finding: Finding) -> None:
        outcome, effect = finding.outcome, finding.effect
        sign, margin = 1 if outcome.direction == "up" else -1, absolute(outcome.margin, effect.control_mean)
        low, high = sorted(sign * end for end in effect.adjusted_cs or (-math.inf, math.inf))
        if self.merit is None:
            self.merit = sign * (effect.estimate or 0)
        if not finding.comparable:
            self.open_goals[outcome.name] = "the arms lack it at different rates"
        elif margin and -margin < low and high < margin:
            shown = outcome.margin if isinstance(outcome.margin, str) else f"{margin:g}"
            self.flat_goals.append(f"{outcome_name(outcome)} is within ±{shown} of the control")
        elif low > 0 or high < 0:
            (self.wins if low > 0 else self.losses).append(_change(finding))
        elif effect.adjusted_cs is None:
            self.open_goals[outcome.name] = finding.unseen or "it has no interval yet"
        else:
            worst = _size(low, effect.control_mean if effect.lift else None)
            self.open_goals[outcome.name] = (
                f"it could be as much as {worst} {'lower' if sign > 0 else 'higher'}"
            )

    @property
    def harms(self) -> list[str]:
        return [*self.crossed.values(), *([] if self.wins else self.losses)]

    @property
    def ships(self) -> bool:
        return bool(self.wins) and not (self.losses or self.crossed or self.open_guardrails)

    @property
    def is_flat(self) -> bool:
        return bool(self.flat_goals) and not (self.wins or self.losses or self.open_goals)


def decide(spec: Spec, findings: list[Finding], candidates: list[str], extent: Extent) -> Verdict:
    """`candidates` are the arms, but the control, that are still up for a decision."""
    standings = {arm: _Standing(arm) for arm in (spec.arms or [])[1:]}
    for finding in findings:
        standings[finding.effect.arm or ""].enter(finding)
    arms = [standings[arm] for arm in candidates]
    if not arms:
        verdict = _keep_running("No arm but the control has had a share yet.")
    elif reason := _too_early(spec, extent):
        # Minimums guard against a hasty launch. They are no reason to go on doing harm.
        verdict = _roll_back(spec, [arm for arm in arms if arm.crossed], len(arms)) or _keep_running(reason)
    else:
        harmful = [arm for arm in arms if arm.harms]
        verdict = _ship(spec, arms) or _roll_back(spec, harmful, len(arms)) or _undecided(spec, arms, extent)
    if extent.closed and verdict.decision == "keep_running":
        verdict.message = "The test ended undecided."
    verdict.guardrails_crossed = [Breach(arm.arm, name) for arm in standings.values() for name in arm.crossed]
    return verdict


def _ship(spec: Spec, arms: list[_Standing]) -> Verdict | None:
    if not (winners := [arm for arm in arms if arm.ships]):
        return None
    best = max(winners, key=lambda arm: arm.merit or 0)
    reason = f"Against {arm_name(spec, spec.control)}, it {joined(best.wins)}"
    if any(outcome.role == "guardrail" for outcome in spec.outcomes):
        reason += ", with no guardrail crossed"
    if len(winners) > 1:
        reason += f". {len(winners)} arms beat the control; this one has the best estimate"
    unresolved = [f"{goal} is unresolved ({worst})" for goal, worst in best.open_goals.items()]
    if unresolved:
        reason += f". But {joined(unresolved)}"
    return Verdict("ship", best.arm, f"Ship {arm_name(spec, best.arm)}.", f"{reason}.")


def _roll_back(spec: Spec, harmful: list[_Standing], candidates: int) -> Verdict | None:
    if not harmful:
        return None
    worst = min(harmful, key=lambda arm: (not arm.crossed, arm.merit or 0))
    reason = f"Against {arm_name(spec, spec.control)}, it {joined(worst.harms)}"
    reason += ", which crosses a guardrail." if worst.crossed else "."
    if candidates > 1:
        reason += " Give it no allocation to carry on with the others."
    return Verdict("roll_back", worst.arm, f"Roll back {arm_name(spec, worst.arm)}.", reason)


def _undecided(spec: Spec, arms: list[_Standing], extent: Extent) -> Verdict:
    if all(arm.is_flat for arm in arms):
        goals = joined(arms[0].flat_goals)
        return Verdict("no_effect", None, "No effect that matters.", f"In every arm, {goals}.")
    for arm in arms:
        if arm.wins and arm.losses:
            return _keep_running(
                f"{arm_name(spec, arm.arm)} {joined(arm.wins)} but {joined(arm.losses)}; weigh that yourself."
            )
        if arm.wins:
            guardrails = [name + (f" ({why})" if why else "") for name, why in arm.open_guardrails.items()]
            return _keep_running(
                f"{arm_name(spec, arm.arm)} {joined(arm.wins)}, but harm to {joined(guardrails)} is not ruled out."
            )
    if extent.waiting and not extent.n:
        return _keep_running(
            f"None of the {extent.waiting:,} units has finished its window, and early results show no harm"
            " beyond a guardrail."
        )
    goals = joined(list(dict.fromkeys(goal for arm in arms for goal in arm.open_goals)))
    yet = "" if extent.closed else " yet"
    return _keep_running(
        f"No arm's effect on {goals} can be told from chance{yet}." if goals else "No harm is shown."
    )


def _too_early(spec: Spec, extent: Extent) -> str | None:
    n, duration = extent.n, extent.duration
    if n < spec.min_size:
        return f"The test has {n:,} of the {spec.min_size:,} observations that it must have."
    if spec.min_duration and duration is None and n:
        return "The test has a minimum duration, and its events have no time column to show it."
    if (duration or 0) < spec.min_duration:
        return f"The test has run for {in_words(duration or 0)} of at least {in_words(spec.min_duration)}."
    return None


def _keep_running(reason: str) -> Verdict:
    return Verdict("keep_running", None, "Keep running.", reason)


def _change(finding: Finding) -> str:
    effect, name = finding.effect, outcome_name(finding.outcome)
    assert effect.estimate is not None
    size = _size(effect.estimate, effect.control_mean if effect.lift else None)
    return f"{'raises' if effect.estimate > 0 else 'lowers'} {name} by {size}"


def _harm(finding: Finding, harm: Harm) -> str:
    effect, name = finding.effect, outcome_name(finding.outcome)
    if math.isnan(harm.horizon) and harm.estimate == effect.estimate:
        return _change(finding)
    verb = "raise" if harm.estimate > 0 else "lower"
    if math.isnan(harm.horizon):
        size = _size(harm.estimate, harm.control_mean if effect.lift else None)
        return f"was seen to {verb} {name} by {size}"
    before, after = (number(harm.control_mean + change, abs(harm.estimate)) for change in (0, harm.estimate))
    seen = f"from {before} to {after}"
    return f"{verb}s {name} {seen} within {in_words(harm.horizon)} of exposure (an early result)"


def _size(change: float, base: float | None) -> str:
    return percent(abs(change / base)) if base else number(abs(change))
