"""Progress bars. They go to stderr, and only when a person is watching it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class OnProgress(Protocol):
    def __call__(self, done: int, total: int, activity: str | None = None) -> None: ...


def unseen(done: int, total: int, activity: str | None = None) -> None:
    """Progress that nobody is shown."""


@contextmanager
def progress_bar(first_activity: str) -> Iterator[OnProgress]:
    """The bar pulses until it is first told of any progress."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield unseen
        return
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(first_activity, total=None)
        yield lambda done, total, activity=None: bar.update(
            task, completed=done, total=total, description=activity
        )
