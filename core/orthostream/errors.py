"""What the library raises when it refuses input. A refusal changes nothing."""


class InputError(ValueError):
    """Bad input. `row` counts data rows from 1; the message says how to mend it."""

    def __init__(
        self, message: str, *, row: int | None = None, column: str | None = None, file: str | None = None
    ) -> None:
        place = [f"file {file!r}"] if file is not None else []
        place += [f"row {row}"] if row is not None else []
        place += [f"column {column!r}"] if column is not None else []
        super().__init__(f"{', '.join(place)}: {message}" if place else message)
        self.row = row
        self.column = column
        self.file = file  # if the table has several
        self._message = message

    def moved(self, row: int | None, file: str | None) -> "InputError":
        """The same error, for a table of which only a piece was being read."""
        return type(self)(self._message, row=row, column=self.column, file=file)


class SpecError(InputError):
    """A spec or an allocation that cannot be used."""


class LimitError(InputError):
    """Input past a stated limit."""


class FormatError(InputError):
    """Stored data that is damaged, or was written by a newer release."""


class FixedError(InputError):
    """A change that the stream can no longer take: it is closed, or has counted its events another way."""
