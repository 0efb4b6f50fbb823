"""Format 3 has another bias check, and level effects for any grouping of rows rather than for one category."""

import numpy as np

from orthostream.storage.record import Record


def upgrade(root: Record) -> None:
    for encoder in root.find("encoder"):
        del encoder.fields["familiar"]
        encoder.fields |= {"subtracted": {}, "dated": {}, "indexes": {}, "factors": {}}
    for blend in root.find("blend"):
        blend.fields["challenger"] = None
    for predictor in root.find("predictor"):
        predictor.fields |= {"slopes": None, "reach": None}
        for source, effects in predictor.fields["levels"].items():
            axis = {"axes": [[source, "category", 0]], "edges": [np.zeros(0)]}
            effects.fields |= axis | {"slope": None, "scaling": np.zeros(0), "contrast": None}
        predictor.fields["levels"] = list(predictor.fields["levels"].values())
    for fit in root.find("fit"):
        audit, nothing = fit.fields["audit"].fields, np.zeros((0, 0, 0, 0))
        measured = {
            "rows": audit["rows"],
            "means": audit["means"].pop("bias", nothing),
            "noise": audit["means"].pop("bias noise", nothing),
            "clustered": len(fit.fields["folds"]) > 1,
            "novel": 0,
        }
        audit |= {"bias": None, "groupings": [], "inherited": Record("format_2_bias", measured)}
    for state in root.find("stream_state"):
        state.fields["check"] = None
        if fit := state.fields["fit"]:
            inherited = fit.fields["audit"].fields["inherited"]
            inherited.fields["novel"] = state.fields["estimation"].fields["novel"]
    for estimation in root.find("estimation"):
        del estimation.fields["novel"]
        estimation.rename(doubt="unchecked")
    for move in root.find("doubt"):
        move.tag = "move"
