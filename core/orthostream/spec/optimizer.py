"""An optimizer's settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from orthostream.spec.fields import Strict

_OPTIMIZER_FIELDS = {
    "newton": set(),
    "sgd": {"learning_rate", "decay"},
    "averaged": {"learning_rate", "decay"},
    "momentum": {"learning_rate", "decay", "momentum"},
    "adam": {"learning_rate", "decay", "beta1", "beta2"},
}
Share = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Strict):
    name: Literal["newton", "sgd", "averaged", "momentum", "adam"] = "newton"
    learning_rate: float | None = Field(None, gt=0)
    decay: float = Field(0, ge=0, le=1, description="The rate at step t is η·(1 + η·t)^−decay")
    momentum: Share = 0.9
    beta1: Share = 0.9
    beta2: Share = 0.999

    @model_validator(mode="after")
    def _no_unused_settings(self) -> Self:
        for name in type(self).model_fields.keys() - {"name"} - _OPTIMIZER_FIELDS[self.name]:
            if self.given(name):
                raise ValueError(f"{self.name} does not use {name}; remove it or name another optimizer")
        return self
