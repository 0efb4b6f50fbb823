"""A stored object as plain data, which is the form that migrations rewrite."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Record:
    tag: str
    fields: dict[str, Any]

    def find(self, tag: str | None = None) -> list["Record"]:
        """This record and all those inside it, or the ones with `tag`. Parents come before their children."""
        return [record for record in _records_in(self) if tag in (None, record.tag)]

    def rename(self, **new_names: str) -> None:
        self.fields = {new_names.get(name, name): value for name, value in self.fields.items()}


def _records_in(value: Any) -> Iterator[Record]:
    if isinstance(value, Record):
        yield value
        value = value.fields
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _records_in(item)
