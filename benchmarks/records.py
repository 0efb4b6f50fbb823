"""More structures that the learners are developed on, in the form of `benchmarks.structures`: customers' records."""

import numpy as np

from benchmarks.structures import DAY, day_number, hour, level_effects, standard


def _different(draw, count):
    """Columns from `draw`, none of them twice."""
    found = {}
    while len(found) < count:
        column = draw()
        found[id(column)] = column
    return np.array(list(found.values()))


def _home_region(table, rng):
    """The customer and the warehouse are in the same region."""
    return np.equal(*_different(lambda: table.category(3, 10), 2))


def _tastes(table, rng):
    """How well a product suits a segment, by two traits that each has."""
    segment, product = _different(lambda: table.category(6, 60), 2)
    return sum(level_effects(segment, rng) * level_effects(product, rng) for _ in range(2))


def _erratic_usage(table, rng):
    return _different(table.number, rng.integers(3, 7)).std(axis=0)


def _falling_streak(table, rng):
    """How many periods in a row, up to the latest, were worse than the one before."""
    return np.cumprod(np.diff(_different(table.number, 4), axis=0) > 0, axis=0).sum(axis=0)


def _insured_part(table, rng):
    """What a claim pays, above the plan's deductible and up to its limit."""
    plan, claim = table.category(3, 8), table.amount()
    deductible, limit = np.quantile(claim, rng.uniform([[0.1], [0.6]], [[0.5], [0.95]], (2, plan.max() + 1)))
    return np.clip(claim, deductible[plan], limit[plan]) - deductible[plan]


def _vintage(table, rng):
    """Customers keep the terms in force when they joined: the date less their tenure."""
    joined = standard(standard(table.time()) - np.minimum(table.amount(), 4))
    return level_effects(np.digitize(joined, np.linspace(-1.2, 1.2, 4) + rng.normal(0, 0.1)), rng)


def _verified_or_stated(table, rng):
    """A bar on the verified figure, or where that is blank on the stated one."""
    missing = table.gap()
    verified = next(reversed(table.shown.values()))
    return np.where(missing, table.number(), verified) > rng.normal(0, 0.4)


def _days_to_deliver(table, rng):
    """Calendar days to arrive, given a daily cut-off and the service's number of working days."""
    service, late = table.category(2, 6), hour(table) >= rng.uniform(12, 17)
    ordered = day_number(table).astype("M8[D]")
    working_days = rng.integers(1, 5, service.max() + 1)[service]
    return (np.busday_offset(ordered + late, working_days, roll="forward") - ordered).astype(int)


def _trusted_rating(table, rng):
    """A rating is pulled towards a prior until there are enough reviews behind it."""
    rating, reviews, weight = table.number(), table.amount(), rng.uniform(0.7, 2)
    return (reviews * rating + weight * rng.uniform(-1, 0)) / (reviews + weight)


def _concentration(table, rng):
    """The Herfindahl index of spending over departments."""
    spending = _different(table.amount, rng.integers(3, 6))
    return ((spending / spending.sum(axis=0)) ** 2).sum(axis=0)


def _auction_price(table, rng):
    """A winning bid pays the best rival's bid or the reserve, and a losing one pays nothing."""
    bids = _different(table.amount, 3)
    price = np.maximum(bids[1:].max(axis=0), rng.uniform(0.3, 0.8))
    return np.log1p(price) * (bids[0] * np.exp(0.5 + 0.3 * table.number()) > price)


def _postcodes(table, rng):
    """Codes that share their leading digits are alike."""
    code = table.category(60, 900, numbered=True)
    return level_effects(code // 100, rng) + level_effects(code // 10, rng) + 0.3 * level_effects(code, rng)


def _crew_on_duty(table, rng):
    """Four crews cover twelve-hour days and nights, some days on and as many off."""
    shift = ((table.time(clock=True) / DAY - rng.integers(5, 9) / 24) * 2).astype(int)
    return rng.permutation(4)[shift % 2 + 2 * (shift // (2 * rng.integers(2, 5)) % 2)]


def _middle_score(table, rng):
    """A lender takes the middle one of three bureaus' scores."""
    return np.median(_different(table.number, 3), axis=0)


def _carton_fill(table, rng):
    """The share of shipped space that is used, when each product goes in whole cartons of its own size."""
    product, quantity = table.category(3, 10), table.amount()
    cartons = quantity / (np.median(quantity) * np.exp(0.3 + 0.4 * level_effects(product, rng)))
    return cartons / np.ceil(cartons)


RECORDS = {
    "home region": _home_region,
    "tastes": _tastes,
    "erratic usage": _erratic_usage,
    "falling streak": _falling_streak,
    "insured part": _insured_part,
    "vintage": _vintage,
    "verified or stated": _verified_or_stated,
    "days to deliver": _days_to_deliver,
    "trusted rating": _trusted_rating,
    "concentration": _concentration,
    "auction price": _auction_price,
    "postcodes": _postcodes,
    "crew on duty": _crew_on_duty,
    "middle score": _middle_score,
    "carton fill": _carton_fill,
}
