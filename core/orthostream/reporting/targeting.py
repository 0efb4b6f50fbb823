"""What `uplift` adds to a result: whether the effect varies, with what, and what targeting would earn."""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from orthostream.data.layout import Batch
from orthostream.engine.refits.effect_models import effect_models
from orthostream.engine.state import StreamState
from orthostream.models.uplift import (
    COEFFICIENTS,
    FIFTHS,
    OVER_EVERYONE,
    POLICY,
    SHARE_TREATED,
    EffectModel,
    Uplift,
)
from orthostream.reporting.effects import Snapshot, names
from orthostream.result import Effect, Prediction, Problem, Targeting
from orthostream.spec.labels import listed

_FALSE_FINDS = 0.05
_NO_MODEL = "too few events have been learned from"
_NO_INTERVAL = "only the fifths have intervals"


def targeting(snapshot: Snapshot | None) -> list[Targeting]:
    if snapshot is None or not isinstance(snapshot.model, Uplift):
        return []
    design = np.eye(COEFFICIENTS)[:, [0, POLICY, OVER_EVERYONE, SHARE_TREATED]]
    design[0, 0], design[FIFTHS, 0] = 0, np.arange(-2, 3) / 10  # the slope along the fifths
    found = []
    for block, (slope, policy, over_everyone, share) in enumerate(
        zip(*(prediction.effects for prediction in snapshot.at(design)), strict=True)
    ):
        # With one effect for all, the fifths are level, and no policy beats both treating all and treating none.
        varies = _is_positive(slope) or (_is_positive(policy) and _is_positive(over_everyone))
        over_everyone.term = "policy over treating everyone"
        importance = _importance(snapshot, block) if varies else {}
        share_treated = share.estimate and min(max(share.estimate, 0), 1)
        found.append(
            Targeting(slope.outcome, slope.arm or "", varies, share_treated, over_everyone, importance)
        )
    return found


def no_variation(found: list[Targeting], effects: list[Effect]) -> Iterator[Problem]:
    judged = {(effect.outcome, effect.arm) for effect in effects if effect.cs}
    found = [each for each in found if (each.outcome, each.arm) in judged]
    for arm in dict.fromkeys(each.arm for each in found if not each.varies):
        outcomes = listed(each.outcome for each in found if each.arm == arm and not each.varies)
        seen = f"No variation has been found in the effect of arm {arm!r} on {outcomes}"
        mend = "Act on the average effect, or wait for more events."
        yield Problem("no_variation_found", f"{seen}, so the differences between rows may be noise. {mend}")


def predict(state: StreamState, model: Uplift, batch: Batch) -> list[Prediction]:
    blocks = list(dict.fromkeys(name._replace(term=None) for name in names(state, model)))
    models = _models(state)
    if not models or not len(batch):
        return [Prediction([Effect(*name, reason=_NO_MODEL) for name in blocks])] * len(batch)
    modifiers = batch.values.take(model.layout.effect_inputs, axis=1)
    effects = np.mean([each.at(modifiers) for each in models], axis=0).reshape(len(blocks), -1)
    columns = [
        [Effect(outcome, arm, None, value, reason=_NO_INTERVAL) for value in values]
        for (outcome, arm, _), values in zip(blocks, effects.tolist(), strict=True)
    ]
    return [Prediction(list(row)) for row in zip(*columns, strict=True)]


def _is_positive(effect: Effect) -> bool:
    return effect.adjusted_cs is not None and effect.adjusted_cs[0] > 0


def _models(state: StreamState) -> list[EffectModel]:
    return list(filter(None, effect_models(state.fit.folds))) if state.fit else []


def _importance(snapshot: Snapshot, block: int) -> dict[str, float]:
    layout, models = snapshot.model.layout, _models(snapshot.state)
    if not models:
        return {}
    gain, variance = models[0].evidence[..., block]
    clear = gain > np.sqrt(variance) * NormalDist().inv_cdf(1 - _FALSE_FINDS / len(gain))
    # Something matters, since the effect varies. Modifiers that stand in for each other may none of them be clear.
    gain = np.maximum(gain, 0) * (clear if clear.any() else gain > gain.max() / 3)
    return {
        layout.columns[layout.effect_inputs[at]].name: float(gain[at] / gain.sum())
        for at in np.argsort(-gain, kind="stable")
        if gain[at] > 0
    }
