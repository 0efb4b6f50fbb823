"""The models. A new one is a subclass of `Model`, a line here, and its fields in `spec.MODEL_FIELDS`."""

from collections.abc import Callable

from orthostream.data.layout import Layout
from orthostream.errors import SpecError
from orthostream.models.averages import AverageEffect, EffectOnTreated
from orthostream.models.base import Model
from orthostream.models.conditional import ConditionalEffect, RelativeRisk
from orthostream.models.custom import Loss
from orthostream.models.derivative import AverageDerivative
from orthostream.models.instruments import LocalAverageEffect, PartiallyLinearInstrument
from orthostream.models.partially_linear import Logistic, partially_linear
from orthostream.models.robust import RobustRegression
from orthostream.spec import nearest

ENTRY_POINT_GROUP = "orthostream.losses"
MODELS: dict[str, Callable[[Layout], Model]] = {
    "ate": AverageEffect,
    "att": EffectOnTreated,
    "cate": ConditionalEffect,
    "relative_risk": RelativeRisk,
    "plm": partially_linear,
    "logistic_plm": Logistic,
    "iv": PartiallyLinearInstrument,
    "late": LocalAverageEffect,
    "average_derivative": AverageDerivative,
    "robust_regression": RobustRegression,
}


def model_for(layout: Layout) -> Model:
    """A built-in model, or a loss that an installed package offers. A name alone never imports anything."""
    name = layout.spec.model
    if name in MODELS:
        return MODELS[name](layout)
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise SpecError(f"spec: unknown model {name!r}; {nearest(name, [*MODELS, *installed.names])}")
    loss = installed[name].load()
    if not isinstance(loss, Loss):
        raise SpecError(f"spec: the entry point {name!r} must name an orthostream.Loss")
    return loss(layout)
