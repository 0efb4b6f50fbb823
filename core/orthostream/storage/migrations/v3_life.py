"""Format 3 gives a test a life: splits by event time, stages for units, outcomes that may be missing, and a record.

A stored stream keeps the rules that it was counted by so far, since its log must replay to the same estimates: a
unit with no value has 0, a row that lacks one outcome is left out of all, and there are no early results.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orthostream.storage.record import Record

Array = NDArray[Any]
_LATER = 2**26  # a version plus this times how many versions earlier the row's cluster was assigned


def upgrade(root: Record) -> None:
    for state in root.find("stream_state"):
        _upgrade_state(state.fields)
    for refit in root.find("refit"):
        refit.fields["after_close"] = False
    for estimation in root.find("estimation"):
        extremes, rows = estimation.fields["extremes"].fields, _rows(estimation)
        extremes["spread"] = np.insert(extremes["spread"], 2, rows, axis=1)
    for counts in root.find("outcome_counts"):
        fields, columns = counts.fields, counts.fields["values"].shape[2]
        fields["sizes"] = np.repeat(fields["sizes"][..., None], columns, axis=2)
        fields["origin"] = fields["origin"] if len(fields["origin"]) else np.full(columns, np.nan)


def _rows(estimation: Record | None) -> int:
    return estimation.fields["overall"].fields["sums"].fields["count"] if estimation else 0


def _upgrade_state(state: dict[str, Any]) -> None:
    admission = state["admission"].fields
    assignment, ledger = admission["assignment"].fields, admission["ledger"]
    times = admission.pop("event_times")
    times = times[2:4] if len(times) == 6 else times
    stamped = state["reservoir"].fields["chunks"]
    if ledger:
        old = ledger.fields
        times = np.concatenate([times, old["times"][old["marks"][:, 0] == 2, 0], old["witnesses"][2, 15:16]])
        stamped = [*stamped, old["rows"]]
        _upgrade_ledger(old)
        shape = 2, assignment["allocations"].shape[1], len(old["aggregates"])
        old["presence"] = Record("presence", {"counts": np.zeros(shape, np.int64)})
    _upgrade_assignment(assignment, stamped)
    outcomes = state["spec"]["outcomes"]
    admission |= {
        "unseen_outcomes": _unseen_outcomes(state),
        "uncounted": np.zeros(assignment["allocations"].shape[1], np.int64),
        "until": None,
        "closed": False,
        "fell_silent": False,
        "ending": Record(
            "ending", {"until": math.inf, "lull": math.inf, "is_misdated": False, "timing_differs": False}
        ),
        "periods": 0,
        "complete_cases": True,
        "timeline": _timeline(times[np.isfinite(times)] if "time" in state["spec"] else times[:0], admission),
        "missingness": _missingness(admission.pop("by_outcome_presence"), len(outcomes)),
        "prior_outcomes": _balance_test(),
    }
    state |= {
        "early": Record("early_results", {"by_horizon": {}, "waiting": [], "established": None}),
        "established": None,
        "revision": 0,
    }
    if log := state["history_log"]:
        moments = np.array([[0, 0, np.nan], [admission["observations"]] * 2 + [np.nan]])
        log.fields |= {"moments": moments, "recent_times": np.zeros(0)}


def _unseen_outcomes(state: dict[str, Any]) -> list[int]:
    """The outcome columns that have been 0 throughout. For units, that may be for want of any value."""
    spec, estimation = state["spec"], state["estimation"]
    first = len({*spec["covariates"], *spec["modifiers"]})
    if estimation is None or "unit" not in spec:
        return []
    spread = estimation.fields["extremes"].fields["spread"]
    return (first + np.flatnonzero(~spread.any(axis=1))).tolist()


def _upgrade_assignment(assignment: dict[str, Any], stamped: list[Array]) -> None:
    allocations = assignment["allocations"]
    current = len(allocations) - 1
    for test in assignment["tests"]:
        if test.tag == "propensity_test":
            test.fields["as_treated"] = np.zeros((2, 2))
        else:
            counts = np.zeros(allocations.shape)
            counts[current] = test.fields["counts"]
            test.fields["counts"] = counts
            del test.fields["shares"]
    for rows in stamped:
        for code in np.unique(rows[rows[:, -1] >= _LATER, -1]).tolist():
            age, version = divmod(int(code), _LATER)
            rows[rows[:, -1] == code, -1] = len(allocations)
            allocations = np.vstack([allocations, allocations[version - age] * (allocations[version] > 0)])
    schedule = {"starts": np.array([-np.inf]), "versions": np.array([current], np.int64)}
    assignment |= schedule | {"allocations": allocations, "balance": _balance_test()}


def _upgrade_ledger(ledger: dict[str, Any]) -> None:
    window, columns, closed = ledger.pop("window"), len(ledger["aggregates"]), ledger.pop("closed_units")
    final = np.ones((1, columns), bool)
    witnesses, sizes = ledger.pop("witnesses"), ledger["sizes"]
    dials = np.array([witnesses[2, 15], 0, 0, 0, 0, sizes[3]], float)
    sizes[3] = 0
    ledger["deadlines"][:, 0] += window
    del ledger["closed_early"]
    ledger |= {
        "stages": Record(
            "stages", {"ends": np.array([window], float), "final": final, "early": ~final, "lead": 0.0}
        ),
        "clock": Record("clock", {"witnesses": witnesses, "dials": dials}),
        "follow_up": None,
        "hold": Record(
            "hold", {"at": math.inf, "present": -math.inf, "reached": -math.inf, "spells": np.zeros((0, 4))}
        ),
        "empty": np.zeros(columns),
        "lists": np.zeros(columns, bool),
        "listed": np.zeros((0, 4)),
        "set_aside": [],
        "passed": np.array([closed], np.int64),
        "released": closed,
        "unfinished": 0,
        "marks": np.pad(ledger["marks"], [(0, 0), (0, 2)]),
        "tallies": np.pad(ledger["tallies"], [(0, 0), (0, 1)]),
        "counters": np.pad(ledger["counters"], (0, 2)),
    }


def _timeline(times: Array, admission: dict[str, Any]) -> Record:
    table = np.zeros((1, 7))
    if len(times):
        first, last = times.min(), times.max()
        table[0] = math.floor(last / 3_600), first, last, first, last, max(admission["observations"], 1), 0
    return Record(
        "timeline",
        {
            "table": table,
            "size": min(len(times), 1),
            "width": 3_600.0,
            "recent": np.zeros(0),
            "opening": np.zeros(0),
            "steps_back": 0,
        },
    )


def _missingness(sums: Array, outcomes: int) -> Record:
    if sums.size:
        totals = np.split(sums[:, 1:], 2, axis=1)[0]
        # The planned shares were not kept. Those seen stand in, and so leave the comparison as it was.
        planned = sums[:, :1] * totals.sum(axis=0) / max(sums[:, 0].sum(), 1) * (totals.shape[1] > 1)
        sums = np.tile(np.hstack([sums, planned]), (outcomes, 1, 1))
    return Record("missingness", {"sums": sums})


def _balance_test() -> Record:
    return Record(
        "balance_test", {"origins": np.zeros(0), "codes": np.zeros((0, 64)), "sums": np.zeros((0, 0, 6))}
    )
