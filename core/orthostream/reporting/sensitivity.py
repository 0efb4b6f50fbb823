"""How strong a hidden confounder must be to erase an effect, and what one as strong as a known covariate could do."""

import numpy as np

from orthostream.inference.allowance import padded
from orthostream.numerics.arrays import Array
from orthostream.reporting.effects import Snapshot
from orthostream.result import Confounder

_MOST_INFLATION = 10


def sensitivities(snapshot: Snapshot) -> tuple[Array, list[list[Confounder]]]:
    """Per effect, the robustness value and the bounds. engine/refits/sensitivity.py has the formula."""
    effect, fit, model = snapshot.effect, snapshot.state.fit, snapshot.model
    means = fit.audit.means if fit else {}
    scale = effect.sampling * snapshot.n**0.5  # σν, if the noise has the same size in every row
    if "weighted noise" in means:
        pull = snapshot.delta_method.pull
        products = padded(means["weighted noise"], (len(pull), pull.shape[-1], pull.shape[-1]))
        scale = snapshot.n * np.sqrt(np.abs((pull @ products * pull).sum(axis=-1))).ravel()
    scale = scale + 0 * effect.error + (np.nan if model.spec.randomised else 0)
    # If the covariates leave almost no comparison, the formula would make a wild estimate look robust.
    scale = np.where(effect.error > _MOST_INFLATION * effect.sampling, np.nan, scale)
    with np.errstate(all="ignore"):
        strength = (effect.value / scale) ** 2
    robustness = (np.sqrt(strength**2 + 4 * strength) - strength) / 2
    found: list[list[Confounder]] = [[] for _ in robustness]
    if "gains" not in means:
        return robustness, found
    sources = np.flatnonzero(means["gains"][-1])
    *outcome_shares, shares = np.clip(means["gains"][:-1, sources] / means["gains"][-1, sources], 0, 1)
    outcomes = [outcome.name for outcome in model.spec.outcomes]
    for at in np.flatnonzero(np.isfinite(robustness)):
        own = outcome_shares[outcomes.index(snapshot.names[at].outcome)]
        reach = scale[at] * np.sqrt(own * shares / np.maximum(1 - shares, 1e-300))
        for place in np.argsort(-reach, kind="stable"):
            bounds = (
                (effect.value[at] + reach[place] * np.array([-1, 1])).tolist() if shares[place] < 1 else None
            )
            name = model.layout.columns[sources[place]].name
            found[at].append(Confounder(name, float(own[place]), float(shares[place]), bounds))
    return robustness, found
