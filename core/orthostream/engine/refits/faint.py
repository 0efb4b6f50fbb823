"""The bias of terms that are too faint for any search to find, presumed from those that the learners did find."""

import math
from statistics import harmonic_mean

from orthostream.engine.refits.dictionary import known_terms
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Predictor
from orthostream.learners.terms import LINE

_USUAL_FEATURES = 32


def faint_terms(predictors: list[Predictor], features: Features, balance: float) -> float:
    """How many terms' worth of bias these rows hold, if the two sides missed as many terms as they found.

    Their signs differ, so k terms count as √k. A term that the stronger side just misses is fainter still on the other,
    by their `balance`. Terms count less where the learners have seen more rows than these, since one must then be
    fainter to be missed.
    """
    if not predictors:
        return 0.0
    # Only a term that both sides have can bias. The weaker side may show none, so it is granted one interaction.
    counts = sorted(map(_finds, predictors))
    shared = harmonic_mean([counts[0] + 2, counts[-1]])
    breadth = math.log(1 + len(features.matrix), _USUAL_FEATURES)  # among more features, more can hide
    return math.sqrt(shared * balance * breadth) * len(features) / max(len(features), predictors[0].seen)


def _finds(predictor: Predictor) -> int:
    """How many groupings it has, and terms with a step or a kink. An interaction counts twice."""
    knotted = [term for term in known_terms([predictor]) if any(factor.shape != LINE for factor in term)]
    return sum(min(len(term), 2) for term in knotted) + len({each.grouping for each in predictor.levels})
