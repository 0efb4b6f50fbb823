"""`shift`: the average effect of moving every row's treatment by an amount, or by a share of itself."""

from collections.abc import Iterator

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Rows
from orthostream.errors import InputError
from orthostream.models.base import Findings, Nuisances
from orthostream.models.riesz import Contrast, RieszModel, dose_of, standardised, stranded, unseen_problems
from orthostream.numerics.arrays import Array
from orthostream.result import Problem

_FEW_DOSES = 20  # with no more than these, a dose between two of them has not been seen either
_RARE = 0.001  # the share at each end that is too thin to count as seen
_HOPELESS = 0.5  # the share of the rows that are moved to an unseen dose
_FEWEST_TO_JUDGE = 60
_WIDEST_RESIDUAL = 3.0  # beyond this, real tails are heavier than a Gaussian's


class Shift(RieszModel):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        by = self.spec.by or 0
        self.share, self.amount = (
            (float(by.removesuffix("%")) / 100, 0.0) if isinstance(by, str) else (0.0, by)
        )

    def contrast(self, rows: Rows, dose: Array) -> Contrast:
        return Contrast(dose, dose + self._move(rows, dose), 1.0)

    def shapes(self, rows: Rows, dose: Array, g: Nuisances) -> Array:
        """Here α + 1 is the ratio of the moved doses' density to that of the doses as they are."""
        residual, spread = standardised(dose, g)
        move = self._move(rows, dose)
        back, residual = (
            move / (1 + self.share) / spread,
            np.clip(residual, -_WIDEST_RESIDUAL, _WIDEST_RESIDUAL),
        )
        gaussian = np.exp(back * (residual - back / 2)) / (1 + self.share) - 1
        return np.vstack([np.ones_like(dose), gaussian, move * super().shapes(rows, dose, g)])

    def check_table(self, values: Array) -> None:
        doses = values[:, self.layout.treatments.start]
        doses = doses[~np.isnan(doses)]
        if len(doses) >= _FEWEST_TO_JUDGE and (share := self._unseen(doses).mean()) > _HOPELESS:
            seen = f"which run from {doses.min():.6g} to {doses.max():.6g}"
            raise InputError(
                f"a shift by {self.spec.by} takes {share:.0%} of the rows outside the treatments seen, {seen};"
                " choose a smaller one, or one that leads to treatments in the table",
                column=self.spec.treatments[0],
            )

    def findings(self, rows: Rows, g: Nuisances) -> Findings:
        """A dose is unseen if no row had it, or none with such covariates."""
        low, high, _ = self.contrast(rows, dose_of(rows))
        before, after = (standardised(dose, g)[0][0] for dose in (low, high))
        unseen = self._unseen(rows.d[0]) | _beyond(after, before)
        return {"unseen doses": np.array([len(rows), unseen.sum()])}

    def problems(self, findings: Findings) -> Iterator[Problem]:
        seen = f"A shift by {self.spec.by} takes"
        why = (
            f"beyond the values of {self.spec.treatments[0]!r} in rows like them, so their effect is a guess"
        )
        return unseen_problems(findings, seen, f"{why}. Choose a shift that leads to commoner values.")

    def _move(self, rows: Rows, dose: Array) -> Array:
        centre, scale = rows.coordinates.treatments[:, 0]
        return self.amount / scale + self.share * (dose + centre / scale)

    def _unseen(self, doses: Array) -> Array:
        moved, levels = doses * (1 + self.share) + self.amount, np.unique(doses)
        if len(levels) > _FEW_DOSES:
            return _beyond(moved, doses) | stranded(moved, doses)
        return ~np.isclose(moved[:, None], levels, rtol=0, atol=1e-6 * np.ptp(levels)).any(axis=1)


def _beyond(values: Array, seen: Array) -> Array:
    low, high = np.quantile(seen, [_RARE, 1 - _RARE])
    return (values < low) | (values > high)
