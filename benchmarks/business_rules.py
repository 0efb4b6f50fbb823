"""More structures that the learners are developed on, in the form of `benchmarks.structures`: rules of trade."""

import numpy as np
from scipy.stats import rankdata

from benchmarks.designs import sigmoid
from benchmarks.structures import above, day_number, hour, level_effects, standard


def _quintile(values):
    return (5 * (rankdata(values) - 0.5) / len(values)).astype(int)


def _recency_and_value_grid(table, rng):
    """Marketing's segments: customers graded from 1 to 5 on two measures, with a plan for each cell."""
    recency, value = _quintile(table.number()), _quintile(table.amount())
    return 0.4 * (recency + value) + level_effects(5 * recency + value, rng)


def _against_peers(table, rng):
    """Pay or sales against the average of the same team."""
    team, amount = table.category(8, 120), np.log(table.amount())
    average = np.bincount(team, amount) / np.maximum(np.bincount(team), 1)
    return np.tanh(2 * standard(amount - average[team]))


def _renewal_due(table, rng):
    """A contract nears the end of its term, which comes round again and again with tenure."""
    tenure = table.amount()
    term = np.quantile(tenure, rng.uniform(0.3, 0.5))
    return tenure % term > 0.7 * term


def _freight_charge(table, rng):
    """The greater of weight and volume, in whole bands, at the zone's rate."""
    bands = np.minimum(np.ceil(np.maximum(table.amount(), 0.8 * table.amount())), 8)
    return bands * np.exp(0.3 * level_effects(table.category(3, 9), rng))


def _short_of_free_delivery(table, rng):
    """Grows as a basket nears the bar, and is gone once past it."""
    basket = table.amount()
    share = basket / np.quantile(basket, rng.uniform(0.45, 0.8))
    return np.where(share < 1, share**2, 0)


def _queue(table, rng):
    """The wait explodes as demand nears what the staff can serve."""
    load = 0.5 * np.sqrt(table.amount()) * np.exp(-0.25 * table.number())
    busy = np.minimum(load, rng.uniform(0.85, 0.93))
    return busy / (1 - busy)


def _quarter_end(table, rng):
    days = day_number(table).astype("M8[D]")
    next_quarter = ((days.astype("M8[M]").astype(int) // 3 + 1) * 3).astype("M8[M]")
    return np.exp(-(next_quarter - days).astype(int) / rng.uniform(7, 20))


def _life_cycles(table, rng):
    """Each product rises after its own launch, and then fades."""
    product = table.category(4, 25)
    age = np.maximum(standard(table.time()) + 1 - level_effects(product, rng), 0) / rng.uniform(0.4, 0.9)
    return age * np.exp(-age)


def _debt_burden(table, rng):
    """A loan's monthly payment, from its size, rate and term, as a share of income."""
    rate = 0.008 * np.exp(0.4 * table.number())
    months = 12 * (1 + table.category(3, 6))
    payment = table.amount() * rate / (1 - (1 + rate) ** -months)
    return sigmoid(2 * standard(np.log(payment) - 0.7 * np.log(table.amount()) + 0.2 * table.number()))


def _readings_out_of_range(table, rng):
    """A triage score: a reading counts when it is too low or too high."""
    readings = [table.number() for _ in range(rng.integers(3, 6))]
    return sum(~above(each, rng, 0.05, 0.2) | above(each, rng, 0.75, 0.92) for each in readings)


def _thin_file(table, rng):
    """One blank field is let through; two or more go to review."""
    return sum(table.gap() for _ in range(rng.integers(3, 5))) >= 2


def _local_evening(table, rng):
    """Times are logged in UTC, and each market has its own time zone."""
    local = (hour(table) + np.rint(4 * level_effects(table.category(3, 12), rng))) % 24
    return (local >= 17) & (local < 23)


def _key_accounts(table, rng):
    """A few of many accounts have special terms, and the rest are all alike."""
    account = table.category(40, 600)
    terms = level_effects(account, rng)
    return terms >= np.quantile(terms, rng.uniform(0.85, 0.93))


def _regional_weeks(table, rng):
    """Weather or stock-outs: each region has good and bad spells, which last a few weeks."""
    region, week = table.category(3, 12), (day_number(table) - day_number(table).min()) // 7
    shocks = rng.normal(size=(region.max() + 1, week.max() + 3))
    return sum(shocks[region, week + lag] for lag in range(3))


def _own_scorecards(table, rng):
    """Each sales channel judges by a different column."""
    channel = table.category(3, 8)
    columns = np.array([table.number() for _ in range(3)])
    return np.tanh(1.5 * columns[channel % 3, np.arange(table.n)])


def _expected_value(table, rng):
    """A lead's worth: the chance of passing each step of a funnel, times the order's size."""
    chance = np.prod([sigmoid(1.3 * table.number() + rng.normal(0.5, 0.5)) for _ in range(3)], axis=0)
    return chance * np.sqrt(table.amount())


BUSINESS_RULES = {
    "recency and value grid": _recency_and_value_grid,
    "against peers": _against_peers,
    "renewal due": _renewal_due,
    "freight charge": _freight_charge,
    "short of free delivery": _short_of_free_delivery,
    "queue": _queue,
    "quarter end": _quarter_end,
    "life cycles": _life_cycles,
    "debt burden": _debt_burden,
    "readings out of range": _readings_out_of_range,
    "thin file": _thin_file,
    "local evening": _local_evening,
    "key accounts": _key_accounts,
    "regional weeks": _regional_weeks,
    "own scorecards": _own_scorecards,
    "expected value": _expected_value,
}
