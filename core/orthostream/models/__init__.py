"""The models. A new one is a subclass of `Model` here, and its declaration in `spec/models.py`."""

import pkgutil

from orthostream.data.layout import Layout
from orthostream.errors import SpecError
from orthostream.models.base import Model
from orthostream.models.custom import CustomModel
from orthostream.models.loss import Loss
from orthostream.spec import nearest
from orthostream.spec.models import MODELS

ENTRY_POINT_GROUP = "orthostream.losses"


def model_for(layout: Layout, loss: Loss | None = None) -> Model:
    name = layout.spec.model
    if name in MODELS:
        implementation = dict(MODELS[name].by_gradient).get(
            layout.spec.gradient or "", MODELS[name].implementation
        )
        return pkgutil.resolve_name(implementation)(layout)
    return CustomModel(layout, loss or _installed_loss(name))


def _installed_loss(name: str) -> Loss:
    """A loss that an installed package offers. A name alone never imports anything."""
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise SpecError(f"spec: unknown model {name!r}; {nearest(name, [*MODELS, *installed.names])}")
    loss = installed[name].load()
    if not isinstance(loss, Loss):
        raise SpecError(f"spec: the entry point {name!r} must name an orthostream.Loss")
    return loss
