"""What every part of a spec is built from: names, labels, and a model that refuses unknown fields."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from orthostream.spec.labels import label_text

MAX_LABEL_LENGTH = 256


def _as_label(value: Any) -> Any:
    return value if value is None or isinstance(value, list | dict) else label_text(value)


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Name = Annotated[str, Field(min_length=1, max_length=MAX_LABEL_LENGTH)]
Label = Annotated[Name, BeforeValidator(_as_label)]
Names = Annotated[list[Name], BeforeValidator(as_list)]


def nearest(name: str, known: Iterable[str]) -> str:
    """The closing words of a message about a name that is not among `known`."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _suggest_field(cls, fields: Any) -> Any:
        if not isinstance(fields, Mapping):
            return fields
        for name in fields:
            if name not in cls.model_fields:
                raise ValueError(f"unknown field {name!r}; {nearest(str(name), cls.model_fields)}")
        return {name: value for name, value in fields.items() if value is not None}

    def given(self, name: str) -> bool:
        return getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True)
