"""Causal effects from a live stream, with intervals that survive constant peeking."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orthostream.client import Client
    from orthostream.conformance import check_model
    from orthostream.errors import InputError
    from orthostream.estimator import Estimator, fit
    from orthostream.models.loss import Loss
    from orthostream.planning import plan
    from orthostream.result import Result
    from orthostream.row_scores import scores
    from orthostream.spec import Spec

__version__ = "0.1.0"
__all__ = [
    "Client",
    "Estimator",
    "InputError",
    "Loss",
    "Result",
    "Spec",
    "check_model",
    "fit",
    "plan",
    "scores",
]

# Imported on first use, so that a program which only sends events does not pay for numba.
_HOMES = {
    "Client": "client",
    "Estimator": "estimator",
    "InputError": "errors",
    "Loss": "models.loss",
    "Result": "result",
    "Spec": "spec",
    "check_model": "conformance",
    "fit": "estimator",
    "plan": "planning",
    "scores": "row_scores",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orthostream' has no attribute {name!r}")
    return getattr(import_module(f"orthostream.{_HOMES[name]}"), name)
