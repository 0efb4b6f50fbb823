"""Decides what in a result is news, and words it."""

import hashlib
import html
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from orthostream.result import Breach, Result

# An interval that hovers at its boundary crosses it many times, and that is one change. So a condition is
# announced again only after it has been gone for this many seconds.
QUIET_PERIOD = 600
_MAX_TEXT = 3_000
_GUARDRAILS_NAMED = 10
_PART_OF_WARMING_UP = {
    "too_few_events",
    "too_few_clusters",
    "no_variation",
    "awaiting_refit",
    "rebuilding",
    "no_match",
}

Condition = tuple[str, ...]  # ("verdict", decision, arm), ("guardrail", arm, outcome) or ("problem", code)


class Announced(msgspec.Struct, frozen=True):
    condition: Condition
    times: int
    gone_since: float | None = None


@dataclass
class Alert:
    id: str
    body: str


def review(announced: list[Announced], result: Result, now: float) -> tuple[list[Announced], list[Announced]]:
    """What is known once `result` is taken in, and the part of that which is news."""
    present = _conditions(result)
    decisions = {condition[1] for condition in present if condition[0] == "verdict"}
    known = {entry.condition: entry for entry in announced}
    news = []
    for condition, entry in known.items():
        if condition[0] == "verdict" and decisions - {condition[1]}:
            # Overturned: were it to return, the last word must not be left to the other decision.
            known[condition] = Announced(condition, entry.times, gone_since=0)
        elif condition not in present and entry.gone_since is None:
            known[condition] = Announced(condition, entry.times, gone_since=now)
    for condition in present:
        entry = known.get(condition, Announced(condition, times=0, gone_since=0))
        is_news = entry.gone_since is not None and now - entry.gone_since >= QUIET_PERIOD
        known[condition] = Announced(condition, entry.times + is_news)
        if is_news:
            news.append(known[condition])
    return list(known.values()), news


def compose(name: str, uid: str, result: Result, news: list[Announced], now: float) -> list[Alert]:
    """One alert for each problem, one for all the guardrails just crossed, and one for a verdict."""

    def alert(about: list[Announced], headline: str, detail: str, facts: dict[str, Any]) -> Alert:
        identity = "msg_" + hashlib.sha256(msgspec.json.encode([name, uid, about])).hexdigest()[:32]
        text = f"{name}: {headline}\n{detail[:_MAX_TEXT]}\nAfter {result.n:,} observations."
        payload = {
            "id": identity,
            "type": about[0].condition[0],
            "timestamp": datetime.fromtimestamp(round(now), UTC),
            "data": {"stream": name, "n": result.n, "status": result.status, **facts},
            # Slack shows `text`. Escaped and with markup off, a label can neither ping nor pose as a link.
            "text": html.escape(text, quote=False),
            "mrkdwn": False,
            "parse": "none",
            "unfurl_links": False,
        }
        return Alert(identity, msgspec.json.encode(payload).decode())

    def of_kind(kind: str) -> list[Announced]:
        return [entry for entry in news if entry.condition[0] == kind]

    alerts = []
    for entry in of_kind("problem"):
        problems = [problem for problem in result.problems if problem.code == entry.condition[1]]
        lead = "The result is unreliable" if any(problem.serious for problem in problems) else "Worth a look"
        detail = "\n".join(problem.message for problem in problems)
        alerts.append(alert([entry], f"{lead} ({entry.condition[1]}).", detail, {"problems": problems}))
    if crossed := of_kind("guardrail"):
        breaches = [Breach(*entry.condition[1:]) for entry in crossed]
        alerts.append(alert(crossed, "Guardrail crossed.", _harm(breaches), {"guardrails": breaches}))
    if (reached := of_kind("verdict")) and (headline := result.headline):
        alerts.append(alert(reached, headline.text, "\n".join(headline.details), {"verdict": result.verdict}))
    return alerts


def _conditions(result: Result) -> list[Condition]:
    conditions: list[Condition] = [
        ("problem", problem.code)
        for problem in result.problems
        if problem.serious or problem.code not in _PART_OF_WARMING_UP
    ]
    if verdict := result.verdict:
        conditions += [("guardrail", breach.arm, breach.outcome) for breach in verdict.guardrails_crossed]
        if verdict.decision != "keep_running" and result.rebuilding is None:
            conditions.append(("verdict", verdict.decision, verdict.arm or ""))
    return conditions


def _harm(breaches: list[Breach]) -> str:
    lines = [f"Arm {breach.arm} harms {breach.outcome}." for breach in breaches[:_GUARDRAILS_NAMED]]
    if len(breaches) > len(lines):
        lines.append(f"And {len(breaches) - len(lines)} more.")
    return "\n".join(lines)
