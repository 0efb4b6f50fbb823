"""Overlap, balance, the nuisances' fit, the bias allowance and sensitivity to a hidden confounder."""

import numpy as np

from orthostream.engine.refits.refit import Fit
from orthostream.engine.state import StreamState
from orthostream.learners.predictor import Predictor
from orthostream.models.base import Model
from orthostream.reporting.effects import known, names, overall
from orthostream.reporting.sensitivity import sensitivities
from orthostream.reporting.split_checks import sample_ratio
from orthostream.result import Balance, Diagnostics, EffectHealth, NuisanceFit, Overlap


def report(state: StreamState, model: Model, learner: str) -> Diagnostics:
    fit = state.fit if state.fitted else None
    return Diagnostics(
        n=state.counted,
        refits=state.history_log.refit_count if state.history_log else 0,
        overlap=_overlap(fit, model) if fit else [],
        balance=_balance(fit, model) if fit else [],
        nuisances=_nuisances(fit, learner, state.stepped - fit.rows) if fit else [],
        effects=_effects(state, model),
        sample_ratio=sample_ratio(state, model),
    )


def _overlap(fit: Fit, model: Model) -> list[Overlap]:
    means, rows = fit.audit.means, fit.audit.rows
    if "clipped" not in means:
        return []
    sizes = rows * means["weights"][0] ** 2 / np.maximum(means["weights"][1], 1e-300)  # Kish's
    histograms = np.rint(means["histogram"] * rows).astype(int)
    columns = model.spec.arms or [], means["clipped"].tolist(), sizes.tolist(), histograms.tolist()
    return [Overlap(*row) for row in zip(*columns, strict=True)]


def _balance(fit: Fit, model: Model) -> list[Balance]:
    if "balance" not in fit.audit.means:
        return []
    worst = np.abs(fit.audit.means["balance"]).max(axis=1)
    sources = fit.encoder.sources[: worst.shape[1]]
    return [
        Balance(model.layout.columns[source].name, *known(worst[:, sources == source].max(axis=1)))
        for source in np.unique(sources)
    ]


def _nuisances(fit: Fit, learner: str, age: int) -> list[NuisanceFit]:
    found = []
    for name, predictor in fit.folds[0].items():
        if isinstance(predictor, Predictor):
            own, constant = fit.audit.losses.get(name, np.zeros((2, 0)))
            share = (
                float(1 - np.mean(own[constant > 0] / constant[constant > 0]))
                if (constant > 0).any()
                else None
            )
            found.append(NuisanceFit(name, learner, known(np.array([share], float))[0], predictor.seen, age))
    return found


def _effects(state: StreamState, model: Model) -> list[EffectHealth]:
    snapshot = overall(state, model)
    if snapshot is None:
        return [EffectHealth(*name, None, None, None, None) for name in names(state, model)]
    unknown = 0 * snapshot.effect.error
    sampling = snapshot.effect.sampling + unknown
    robustness, confounders = sensitivities(snapshot)
    arrays = sampling, snapshot.effect.correction + unknown, snapshot.effect.allowance + unknown, robustness
    columns = snapshot.names, *map(known, arrays), confounders
    return [EffectHealth(*name, *figures) for name, *figures in zip(*columns, strict=True)]
