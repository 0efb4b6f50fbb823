"""Formats 1 and 2 keep Newton's iterate and the scores' squares about it. Format 3 keeps sums that merge."""

import numpy as np

from orthostream.storage.record import Record


def upgrade(root: Record) -> None:
    for estimation in root.find("estimation"):
        estimation.fields["descent"] = _descent(estimation.fields["overall"].fields["tally"], estimation)
    for refit in root.find("refit"):
        refit.rename(restepped="resummed")
    for accumulator in root.find("accumulator"):
        accumulator.rename(tally="sums")
    for tally in root.find("tally"):
        _to_sums(tally)


def _descent(tally: Record, estimation: Record) -> Record | None:
    walk, clock, anchor = tally.fields["walk"], tally.fields["clock"], estimation.fields["anchor"]
    if not walk.shape[1]:
        return None
    names = "theta", "average", "first_moment", "second_moment", "gain", "unit"
    fields = {name: walk[:, place].copy() for place, name in enumerate(names)}
    fields["theta"] += anchor
    fields["average"] += anchor
    fields |= {"point": fields["theta"].copy(), "radius": 0.01, "diverged": clock[:, 0] < 0}
    return Record("descent", fields | {"steps": max(int(clock[:, 0].max()), 0)})


def _to_sums(tally: Record) -> None:
    old = tally.fields
    gradient = old["leftover"] - (old["jacobian"] @ old["shift"][..., None])[..., 0]
    curvature = np.diagonal(old["jacobian"], 0, -2, -1)
    # The old scores were centred at the solution. This multiple of the curvatures takes them back to the anchor.
    back = np.divide(gradient, curvature, np.zeros_like(gradient), where=curvature != 0).reshape(
        len(gradient), -1
    )
    scores, curvatures = old["cluster_sums"][:, :, 0], old["cluster_sums"][:, :, 1]
    dd = old["heft"].reshape(back.shape)[:, None] * np.eye(back.shape[1])
    sd = back[:, :, None] * dd
    ss = (old["moments"] + old["moments"].swapaxes(1, 2)) / 2 + sd * back[:, None]
    tally.tag = "score_sums"
    tally.fields = {name: old[name] for name in ("jacobian", "clusters", "count", "left_out")} | {
        "gradient": gradient,
        "products": np.block([[ss, sd], [sd, dd]]),
        "cluster_sums": np.concatenate([scores + back * curvatures, curvatures], axis=-1),
    }
