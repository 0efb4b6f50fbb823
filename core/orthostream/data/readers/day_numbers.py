"""A spreadsheet counts time in days since 1900, which would pass for seconds since 1970."""

from orthostream.data.layout import Batch, Layout
from orthostream.errors import InputError

_FIRST_DAY, _LAST_DAY = 36_526, 55_153  # the years 2000 to 2050


def refuse_day_numbers(layout: Layout, batch: Batch, *, whole_file: bool) -> None:
    """A mere part of a log may be seconds counted from 0, so it takes a second sign to refuse one."""
    if layout.time is None or not len(batch):
        return
    times = batch.values[:, layout.time]
    if not (times.min() >= _FIRST_DAY and times.max() <= _LAST_DAY):
        return
    if whole_file or (layout.spec.window or 0) > _LAST_DAY - _FIRST_DAY or (times % 1).any():
        mend = "format the column as dates, or as seconds since 1970, and save the file again"
        raise InputError(
            f"{times[0]:g} looks like a spreadsheet's day number; {mend}", row=1, column=layout.spec.time
        )
