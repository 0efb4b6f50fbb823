"""The demo's simulated streams."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Story:
    name: str
    summary: str
    spec: dict[str, Any]
    truths: dict[tuple[str, str], float]  # by outcome and arm
    rate: int  # visitors a second
    draw: Callable[[np.random.Generator, int, int, dict[str, float]], Columns]  # (rng, first, size, split)
    ramp: dict[int, dict[str, float]]  # the allocation from each count of visitors on
    source: dict[str, Any] | None = None  # the spec of the source that it reads


_REVENUE_EFFECTS = {"current": 0.0, "one-page": 1.0, "express": 0.2}
_COUPON_EFFECT = 2.0


def moment_of(visitor: Any) -> Any:
    """The shop's clock runs fast, so that windows end while you watch."""
    return 1_740_000_000 + 20 * visitor


def _draw_checkout(rng: np.random.Generator, first: int, size: int, split: dict[str, float]) -> Columns:
    arm = rng.choice(len(split), size, p=list(split.values()))
    past_spend = rng.gamma(2, 30, size)
    device = rng.choice(["desktop", "phone", "tablet"], size, p=[0.4, 0.5, 0.1])
    # A sale lifts every arm while the split changes, which must not pass for an effect.
    sale = 6 * min(first / 12_000, 1)
    effect = np.array([_REVENUE_EFFECTS[name] for name in split])[arm]
    usual = 12 + 30 * np.tanh(past_spend / 80) + 5 * (device == "desktop") + sale
    seconds, nothing = rng.gamma(9, 4, size) + 8 * (device == "phone"), np.full(size, np.nan)
    visitors = np.arange(first, first + size)
    # Each has three events: an order last week, the exposure, and an order a minute after it.
    return {
        "userId": np.tile(visitors, 3),
        "event": np.repeat(["Order Completed", "Experiment Viewed", "Order Completed"], size),
        "timestamp": np.add.outer([-7 * 86_400, 0, 60], moment_of(visitors)).ravel(),
        "context.device.type": np.tile(device, 3),
        "properties.experiment_id": np.repeat(["", "checkout", ""], size),
        "properties.variation_id": np.concatenate([[""] * size, np.array(list(split))[arm], [""] * size]),
        "properties.total": np.concatenate([past_spend, nothing, usual + effect + rng.normal(0, 6, size)]),
        "properties.seconds": np.concatenate([nothing, nothing, seconds]),
    }


def _draw_coupons(rng: np.random.Generator, first: int, size: int, split: dict[str, float]) -> Columns:
    days_idle = rng.uniform(0, 60, size)
    orders = rng.poisson(4, size)
    # Coupons go to customers who are drifting away, and who would have spent less anyway.
    coupon = rng.random(size) < 0.15 + 0.7 / (1 + np.exp((30 - days_idle) / 8))
    usual = 25 + 30 * np.exp(-days_idle / 20) + 4 * np.sqrt(orders)
    return {
        "offer": np.where(coupon, "coupon", "none"),
        "days_idle": days_idle,
        "orders": orders,
        "spend": usual + _COUPON_EFFECT * coupon + rng.normal(0, 6, size),
    }


CHECKOUT = Story(
    name="checkout-test",
    summary="A three-arm test on a shop's own events, which ramps up during a sale.",
    spec={
        "source": "shop",
        "experiment": "checkout",
        "window": "1h",
        "outcomes": ["revenue", {"name": "seconds_to_pay", "role": "guardrail", "margin": 1.5}],
        "control": "current",
        "allocation": {"current": 0.8, "one-page": 0.1, "express": 0.1},
        "covariates": ["context.device.type"],
        "categorical": ["context.device.type"],
        "segments": ["context.device.type"],
        "planned_size": 15_000,
        "min_size": 10_000,
    },
    truths={("revenue", arm): effect for arm, effect in _REVENUE_EFFECTS.items() if arm != "current"},
    rate=500,
    draw=_draw_checkout,
    ramp={
        3_000: {"current": 0.6, "one-page": 0.2, "express": 0.2},
        6_000: {"current": 0.34, "one-page": 0.33, "express": 0.33},
    },
    source={
        "metrics": {
            "revenue": {"event": "Order Completed", "value": "properties.total"},
            "seconds_to_pay": {
                "event": "Order Completed",
                "value": "properties.seconds",
                "aggregate": "mean",
                "direction": "down",
            },
        }
    },
)
COUPONS = Story(
    name="win-back-coupons",
    summary="No experiment: coupons go to lapsing customers, so they look harmful.",
    spec={
        "outcomes": ["spend"],
        "treatment": "offer",
        "control": "none",
        "arms": ["none", "coupon"],
        "covariates": ["days_idle", "orders"],
    },
    truths={("spend", "coupon"): _COUPON_EFFECT},
    rate=300,
    draw=_draw_coupons,
    ramp={},
)
STORIES = [CHECKOUT, COUPONS]


class Simulation:
    """A story as it unfolds, a batch at a time."""

    def __init__(self, story: Story, seed: int = 0) -> None:
        self.story = story
        self.sent = 0
        self.allocation: dict[str, float] = story.spec.get("allocation", {})
        self._rng = np.random.default_rng(seed)

    def draw(self, size: int) -> tuple[Columns, dict[str, float] | None]:
        """The next events, and the new allocation if one starts after them."""
        events = self.story.draw(self._rng, self.sent, size, self.allocation)
        due = [split for start, split in self.story.ramp.items() if self.sent < start <= self.sent + size]
        self.sent += size
        if not due:
            return events, None
        self.allocation = due[-1]
        return events, self.allocation
