"""The models. A new one is a subclass of `Model` here, and its declaration in `spec/models.py`."""

import pkgutil

from orthostream.data.layout import Layout
from orthostream.errors import SpecError
from orthostream.models.base import Model
from orthostream.models.custom import Loss
from orthostream.spec import nearest
from orthostream.spec.models import MODELS

ENTRY_POINT_GROUP = "orthostream.losses"


def model_for(layout: Layout) -> Model:
    """A built-in model, or a loss that an installed package offers. A name alone never imports anything."""
    name = layout.spec.model
    if name in MODELS:
        return pkgutil.resolve_name(MODELS[name].implementation)(layout)
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise SpecError(f"spec: unknown model {name!r}; {nearest(name, [*MODELS, *installed.names])}")
    loss = installed[name].load()
    if not isinstance(loss, Loss):
        raise SpecError(f"spec: the entry point {name!r} must name an orthostream.Loss")
    return loss(layout)
