"""What to conclude from a result. The dashboard, the report, alerts and the command line all show these words."""

import re

from orthostream.result import Conclusion, Effect, Headline, Needed, Result, Verdict
from orthostream.result.claims import account, measured, outcome_of
from orthostream.result.leading import leading_effect, side, stopped_arms
from orthostream.result.wording import Figures, arm_name, joined, number
from orthostream.spec import Spec
from orthostream.spec.durations import in_words
from orthostream.spec.models import UNCONFOUNDED

_PART_OF_WARMING_UP = ("too_few_events", "awaiting_refit")
_SHORTEST_RATE_SECONDS = 300
_LONGEST_WAIT = 50  # times the observations so far
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")


def headline(spec: Spec, result: Result) -> Headline:
    effect = leading_effect(spec, result)
    standing, (text, *details) = _conclusion(spec, result, effect)
    if result.rebuilding is not None and standing != "unreliable":
        standing, (text, *details) = "rebuilding", _rebuilding(result, text)
    caveat = _caveat(spec) if standing == "ready" else None
    return Headline(standing, text, details, effect, caveat, _attention(result, standing, [text, *details]))


def _conclusion(spec: Spec, result: Result, effect: Effect | None) -> tuple[Conclusion, list[str]]:
    verdict = result.verdict
    if result.status == "unreliable":
        return "unreliable", ["Do not act on these numbers."]
    if not (result.n or result.pending):
        if result.skipped or any(result.counts.values()):
            return "nothing_counted", ["Events have come, but none has counted.", _uncounted(result)]
        if not result.closed:
            return "empty", ["Waiting for the first events."]
    if verdict and (result.status == "ready" or verdict.decision != "keep_running"):
        return _decision(spec, result, verdict, effect)
    if result.status == "ready" and effect and effect.estimate is not None:
        return "ready", account(spec, result, effect)
    if result.closed:
        return "undecided", ["It ended with too little data to say.", *_awaited(result)]
    return "warming_up", [
        "Too early to say.",
        *_awaited(result),
        *_early(spec, effect),
        *_record(spec, result),
    ]


def _rebuilding(result: Result, conclusion: str) -> list[str]:
    """The old conclusion must not lead: it may lack the guardrail that was just added, or hold a bad batch."""
    progress = "None has been read yet. If that lasts, check that a worker is running."
    if result.rebuilding:
        progress = f"It is {int(100 * result.rebuilding)}% done."
    if not (result.n or result.pending):
        return ["Counting the source's events.", progress]
    old = f"The figures shown until then are from before the change, when the result was: {conclusion}"
    return ["Counting the source's events again.", progress, old]


def _decision(
    spec: Spec, result: Result, verdict: Verdict, effect: Effect | None
) -> tuple[Conclusion, list[str]]:
    sentences = [verdict.message, verdict.reason]
    standing: Conclusion = verdict.decision
    if standing == "keep_running":
        standing = "undecided" if result.closed else standing
        sentences += _prospect(spec, result, effect) if effect else []
    elif standing == "roll_back" and verdict.arm in stopped_arms(result):
        standing, sentences[0] = "rolled_back", f"{arm_name(spec, verdict.arm)} has been rolled back."
    return standing, sentences + _record(spec, result)


def _prospect(spec: Spec, result: Result, effect: Effect) -> list[str]:
    """Which arm to watch, and for how long."""
    if effect.estimate is None:
        return _early(spec, effect)
    sentences, outcomes = [], {outcome.name: outcome for outcome in spec.outcomes}
    if len(result.arms) - len(stopped_arms(result)) > 2 and not side(effect):
        helps = (effect.estimate > 0) == (outcomes[effect.outcome].direction == "up")
        promise = f"The most promising arm is {arm_name(spec, effect.arm)}."
        sentences.append(promise if helps else "No arm is ahead of the control.")
    # An arm that has won on its goal still waits for its guardrails.
    own = [other for other in result.effects if other.arm == effect.arm]
    guarded = [e for e in own if outcomes[e.outcome].role == "guardrail" and outcomes[e.outcome].margin]
    waits = [(e.needed, e) for e in (guarded if side(effect) else [effect]) if e.needed and e.needed.events]
    if waits:
        needed, awaited = max(waits, key=lambda wait: wait[0].events)
        sentences.append(_wait(spec, result, awaited, needed, leads=awaited is effect))
    return sentences


def _wait(spec: Spec, result: Result, effect: Effect, needed: Needed, leads: bool) -> str:
    outcome, size = outcome_of(spec, effect), abs(effect.estimate or 0)
    # With no size to aim for, `needed` aims for the estimate, and one near 0 makes the wait absurd.
    if not (outcome.detect or outcome.margin) and needed.events > _LONGEST_WAIT * result.n:
        advice = " Give it a margin, so that the test can end if no effect matters." * (not result.closed)
        return f"The effect on {measured(spec, effect)} is too near 0 to say how much more data it needs.{advice}"
    more = f"{float(f'{needed.events:.2g}'):,.0f} more {'units' if spec.unit else 'observations'}"
    # A file that came all at once says nothing of how fast events happen.
    if needed.seconds and needed.seconds / needed.events * result.n >= _SHORTEST_RATE_SECONDS:
        more += f" ({in_words(needed.seconds)} at this rate)"
    change = f"a change of {number(needed.effect, needed.effect)} in {measured(spec, effect)}"
    if leads and size > needed.effect:
        return (
            f"If its effect is as large as it seems, that will show well before the {more} that"
            f" it takes to detect {change}."
        )
    return f"About {more} would give an 80% chance of detecting {change}."


def _early(spec: Spec, effect: Effect | None) -> list[str]:
    if not (effect and (early := effect.early) and early.cs and early.estimate is not None):
        return []
    figures = Figures(Effect(effect.outcome, effect.arm, None, early.estimate, cs=early.cs))
    seen = f"{figures.value(early.estimate)} ({figures.range(early.cs)})"
    return [
        f"Within {in_words(early.horizon)} of exposure, the effect of {arm_name(spec, effect.arm)} on"
        f" {measured(spec, effect)} is {seen}. That is an early result: it can show harm, and is no reason to ship."
    ]


def _record(spec: Spec, result: Result) -> list[str]:
    """The guardrails crossed by arms that the verdict is not about."""
    if (verdict := result.verdict) is None:
        return []
    crossed: dict[str, list[str]] = {}
    for breach in verdict.guardrails_crossed:
        if breach.arm != verdict.arm:
            crossed.setdefault(breach.arm, []).append(breach.outcome)
    stopped = stopped_arms(result)
    fates = {arm: "and has been stopped" if arm in stopped else "and is still running" for arm in crossed}
    return [
        f"{arm_name(spec, arm)} crossed the guardrail on {joined(outcomes)}"
        + ("." if result.closed else f", {fates[arm]}.")
        for arm, outcomes in crossed.items()
    ]


def _awaited(result: Result) -> list[str]:
    if (open_units := result.counts.get("open_units")) and not result.n:
        return [f"A unit counts once its window has closed. Still open: {open_units:,}."]
    return [problem.message for problem in result.problems if problem.code in _PART_OF_WARMING_UP][:1]


def _uncounted(result: Result) -> str:
    causes = [f"{name.replace('_', ' ')} ({count:,})" for name, count in result.counts.items() if count]
    return f"What became of them: {', '.join(causes)}. Check that they have the columns that the spec names."


def _caveat(spec: Spec) -> str | None:
    if (assumption := spec.declaration.assumption) != UNCONFOUNDED:
        return assumption
    if spec.randomised:
        return None
    if spec.covariates or spec.modifiers:
        return assumption
    return "Nothing is adjusted for, so this is causal only if the treatment was assigned at random."


def _attention(result: Result, standing: Conclusion, sentences: list[str]) -> str | None:
    if standing == "unreliable":
        message = next((problem.message for problem in result.problems if problem.serious), sentences[0])
        return _SENTENCE_END.split(message)[0]  # what was seen; the stream's own page says what to do
    calls_for_action = standing in ("roll_back", "ship", "no_effect", "nothing_counted")
    return " ".join(sentences[:2]) if calls_for_action and not result.closed else None
