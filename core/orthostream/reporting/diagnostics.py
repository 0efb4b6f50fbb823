"""Overlap, balance, the nuisances' fit, the bias allowance and sensitivity to a hidden confounder."""

import numpy as np

from orthostream.models.base import Model
from orthostream.nuisance.predictor import Predictor
from orthostream.refitting.refit import Fit
from orthostream.reporting.effects import known, names, overall
from orthostream.reporting.input_checks import sample_ratio
from orthostream.result import Balance, Diagnostics, EffectHealth, NuisanceFit, Overlap
from orthostream.state import State


def report(state: State, model: Model, learner: str) -> Diagnostics:
    fit = state.fit if state.fitted else None
    return Diagnostics(
        n=state.n,
        refits=state.trail.refit_count if state.trail else 0,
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


def _effects(state: State, model: Model) -> list[EffectHealth]:
    view = overall(state, model)
    if view is None:
        return [EffectHealth(*name, None, None, None, None) for name in names(state, model)]
    unknown = 0 * view.effect.error
    sampling = view.effect.sampling + unknown
    # Cinelli and Hazlett's (2020) robustness value: the share of the residual variance of both the treatment
    # and the outcome that a confounder must explain to bring the estimate to 0.
    strength = (view.effect.value / sampling) ** 2 / view.n
    robustness = (np.sqrt(strength**2 + 4 * strength) - strength) / 2 + (
        np.nan if model.spec.randomised else 0
    )
    arrays = sampling, view.effect.correction + unknown, view.effect.allowance + unknown, robustness
    columns = view.names, *map(known, arrays)
    return [EffectHealth(*name, *figures) for name, *figures in zip(*columns, strict=True)]
