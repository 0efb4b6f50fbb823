"""Names and numbers as they stand in a sentence."""

import math
import re

from orthostream.result import Effect, Interval
from orthostream.spec import Outcome, Spec

_BARE_LABEL = re.compile(r"-?[\d.]+|true|false|yes|no", re.IGNORECASE)
_MOST_PLACES = 8


def arm_name(spec: Spec, arm: str | None) -> str:
    """A bare 0, 1, true or false says nothing without its column."""
    return f"{spec.arm_column} = {arm}" if _BARE_LABEL.fullmatch(arm or "") else arm or ""


def outcome_name(outcome: Outcome) -> str:
    """With its quantile, which would otherwise pass for its mean."""
    if outcome.quantile is None:
        return outcome.name
    return f"{'the median' if outcome.quantile == 0.5 else f'p{100 * outcome.quantile:g}'} of {outcome.name}"


def joined(parts: list[str]) -> str:
    parts = parts if len(parts) <= 4 else [*parts[:3], f"{len(parts) - 3} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def number(value: float, resolution: float = 0, sign: str = "") -> str:
    """To the second significant digit of `resolution`, or else the third of the value."""
    resolution = resolution or abs(value) / 10
    places = max(1 - math.floor(math.log10(resolution)), 0) if 0 < resolution < math.inf else 0
    style = ".2e" if places > _MOST_PLACES or abs(value) >= 1e12 else f"z,.{places}f"
    return format(value, sign + style).replace("-", "−")


def percent(share: float, sign: str = "") -> str:
    """To one place, or as many more as it takes to show two digits."""
    return number(100 * share, min(abs(100 * share), 1) or 1, sign) + "%"


def ratio(logarithm: float) -> float:
    return math.exp(min(logarithm, 700))  # any more would overflow


def confidence(alpha: float) -> str:
    return f"{100 * (1 - alpha):.10g}%"


class Figures:
    """Writes an effect's values, all to the precision that its interval supports. A logarithm is shown as its ratio."""

    def __init__(self, effect: Effect) -> None:
        self._in_ratios = effect.scale == "log"
        self._estimate = effect.estimate or 0
        self._resolution = (effect.cs[1] - effect.cs[0]) / 2 if effect.cs else abs(effect.estimate or 0) / 10

    def size(self, value: float) -> str:
        if not self._in_ratios:
            return number(abs(value), self._resolution)
        # The ends of a narrow interval get the same digits. Those of a wide one differ too much in size.
        gauge = self._estimate if 0 < self._resolution < 1 else value
        return number(ratio(value), min(self._resolution or 1, 1) * ratio(gauge))

    def value(self, value: float) -> str:
        return f"×{self.size(value)}" if self._in_ratios else number(value, self._resolution, "+")

    def range(self, interval: Interval) -> str:
        return " to ".join(map(self.value, interval))
