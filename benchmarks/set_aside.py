"""Structures that the learners are not developed on, in the form of `benchmarks.structures`.

Whoever works on the learners does not read this file. Once its kinds have been seen, they join the development ones
and someone else writes new ones.
"""

import numpy as np

from benchmarks.designs import sigmoid
from benchmarks.structures import above, day_number, day_of_month, distinct, level_effects, standard


def _recorded(table, values):
    """Adds a covariate of a form that the table does not make itself."""
    table.shown[f"field_{len(table.shown)}"] = values
    return values


def _booking_window(table, rng):
    """Fares rise in steps as the gap between the date of booking and the date of travel closes."""
    ahead = np.minimum(
        rng.exponential(rng.uniform(18, 40), table.n) * np.exp(0.3 * table.number()), 330
    ).astype(int)
    _recorded(table, (day_number(table) + ahead).astype("M8[D]"))
    return sum(rng.uniform(0.5, 1.5) * (ahead < days) for days in (3, 7, 14, 21))


def _round_sums(table, rng):
    """Payments in round sums are gifts, transfers or estimates, and are handled unlike those of itemised bills."""
    exact, unit = 5 + 80 * np.sqrt(table.amount()) * rng.lognormal(0, 0.6, table.n), rng.choice([10, 50])
    rounded = rng.random(table.n) < rng.uniform(0.2, 0.4)
    paid = _recorded(table, np.where(rounded, unit * np.ceil(exact / unit), exact.round(2)))
    return paid % unit == 0


def _never_contacted(table, rng):
    """Interest fades with the days since the last contact, a field that holds -1 or 999 if there was none."""
    never, placeholder = (
        table.number() + rng.normal(size=table.n) > rng.uniform(0, 1.2),
        rng.choice([-1, 999]),
    )
    days = _recorded(table, np.where(never, placeholder, np.minimum(rng.geometric(1 / 60, table.n), 365)))
    return np.where(days == placeholder, rng.uniform(-0.5, 0.5), np.exp(-days / rng.uniform(30, 90)))


def _carried_over_advertising(table, rng):
    """The spending of recent weeks carries over at a fading rate, and the response to its sum levels off."""
    spending = distinct(table.amount, rng.integers(3, 6))
    stock = rng.uniform(0.5, 0.85) ** np.arange(len(spending)) @ spending
    return sigmoid(rng.uniform(1.5, 3) * np.log(stock / np.quantile(stock, rng.uniform(0.35, 0.7))))


def _invoice_mismatch(table, rng):
    """An invoice is held when its total differs from quantity times unit price by more than a tolerance."""
    quantity = _recorded(table, np.ceil(np.exp(1 + 0.5 * table.number() + rng.normal(0, 0.4, table.n))))
    due = quantity * 100 * table.amount()
    error = rng.normal(0, 0.3, table.n) * (rng.random(table.n) < rng.uniform(0.25, 0.45))
    return np.abs(_recorded(table, (due * np.exp(error)).round(2)) / due - 1) > rng.uniform(0.03, 0.1)


def _interacting_prescriptions(table, rng):
    """Each of many yes-or-no medicines adds a little risk, and a few particular pairs of them add much more."""
    frailty, count = table.number(), rng.integers(6, 11)
    chances = sigmoid(0.6 * frailty + rng.uniform(-1.8, -0.3, (count, 1)))
    taken = np.array([_recorded(table, (rng.random(table.n) < chance).astype(int)) for chance in chances])
    pairs = (taken[rng.choice(count, 2, replace=False)].all(axis=0) for _ in range(4))
    return rng.uniform(0, 0.4, count) @ taken + sum(rng.uniform(0.7, 1.5) * pair for pair in pairs)


def _overtime_pay(table, rng):
    """Hours past forty earn time and a half, except in salaried jobs and above a ceiling on the hourly rate."""
    hours, rate = np.maximum(rng.uniform(40, 44) + 7 * table.number(), 0), table.amount() ** 0.4
    job = table.category(4, 20)
    salaried = rng.permutation(job.max() + 1)[job] % 4 == 3
    return 1.5 * rate * np.maximum(hours - 40, 0) * ~(salaried | above(rate, rng, 0.75, 0.92))


def _reorder_point(table, rng):
    """An item is reordered when stock on hand and on order will not cover its supplier's lead time with a margin."""
    on_hand, on_order, demand = distinct(table.amount, 3)
    needed = demand * np.exp(0.4 * level_effects(table.category(5, 40), rng))
    return on_hand + 0.5 * on_order < needed + rng.uniform(0.2, 0.7) * np.sqrt(needed)


def _trip_length(table, rng):
    """A fare follows the distance between the coordinates of pick-up and drop-off, above a minimum."""
    start, end = distinct(table.number, 4).reshape(2, 2, -1)
    distance = np.linalg.norm(end - start, ord=rng.integers(1, 3), axis=0)
    return np.maximum(distance, np.quantile(distance, rng.uniform(0.1, 0.3))) ** 0.8


def _faulty_releases(table, rng):
    """On each platform a run of app versions has a fault, which hurts most on weak devices."""
    platform = table.category(2, 5)
    lag = rng.geometric(0.4, table.n)
    version = _recorded(table, np.rint(40 + rng.uniform(2, 4) * standard(table.time()) - lag))
    first = rng.uniform(0.05, 0.65, platform.max() + 1)
    broken, fixed = np.quantile(version, [first, first + rng.uniform(0.15, 0.3, len(first))])[:, platform]
    return ((version >= broken) & (version <= fixed)) * (0.3 + sigmoid(-1.5 * table.number()))


def _behind_quota(table, rng):
    """A seller pushes hardest when somewhat behind the pace of the month's quota, and gives up when far behind."""
    quota, elapsed = table.amount(), day_of_month(table) / 31
    sold = _recorded(
        table, 100 * quota * elapsed * np.exp(0.2 * table.number() + rng.normal(0, 0.4, table.n))
    )
    pace = sold / (100 * quota * elapsed)
    return (0.4 + elapsed) * sigmoid(10 * (1 - pace)) * sigmoid(10 * (pace - rng.uniform(0.4, 0.6)))


def _still_a_customer(table, rng):
    """A silence means that a customer has left only if it is long for someone who used to order that often."""
    orders, active_for, silence = distinct(table.amount, 3)
    missed = (0.5 + 3 * orders) * np.log1p(silence / (0.5 + 2 * active_for))
    return sigmoid(rng.uniform(1, 2.5) - np.minimum(missed, 30))


def _routing_rules(table, rng):
    """A ticket goes to the queue of the first rule that it meets, each on a list of types and a bar on one figure."""
    kinds, rules = distinct(lambda: table.category(4, 20), 2), []
    for _ in range(rng.integers(4, 8)):
        kind = kinds[rng.integers(2)]
        listed = rng.permutation(kind.max() + 1)[kind] % 3 == 0
        rules.append(listed & above(rng.choice([-1, 1]) * table.number(), rng, 0.2, 0.7))
    return np.select(rules, rng.normal(size=len(rules)), rng.normal())


def _main_interest(table, rng):
    """A user is served by the topic that they use most, once their use in all is enough to tell."""
    use = distinct(table.amount, rng.integers(3, 7))
    return rng.normal(size=len(use))[use.argmax(axis=0)] * above(use.sum(axis=0), rng, 0.1, 0.35)


def _worth_refinancing(table, rng):
    """Borrowers refinance when their rate is so far above that month's market rate that the saving repays the fee."""
    month = day_number(table).astype("M8[D]").astype("M8[M]").astype(int)
    market = standard(rng.normal(size=np.ptp(month) + 1).cumsum())[month - month.min()]
    saving = (0.5 + table.number() - 0.7 * market) * np.sqrt(table.amount())
    return sigmoid(3 * (saving - rng.uniform(0.4, 1)))


def _household_means(table, rng):
    """Aid slides with two earners' income less rent, over a scale that counts a child for less than an adult."""
    first, second, rent = distinct(table.amount, 3)
    adults = _recorded(table, 1 + rng.binomial(3, 0.3, table.n))
    children = _recorded(table, rng.poisson(np.exp(0.3 * np.clip(table.number(), -3, 3))))
    means = (first + 0.6 * second - 0.4 * rent) / (0.5 + 0.5 * adults + 0.3 * children)
    full, none = np.quantile(means, [rng.uniform(0.1, 0.25), rng.uniform(0.5, 0.75)])
    return np.interp(means, [full, none], [1, 0])


SET_ASIDE = {
    "booking window": _booking_window,
    "round sums": _round_sums,
    "never contacted": _never_contacted,
    "carried over advertising": _carried_over_advertising,
    "invoice mismatch": _invoice_mismatch,
    "interacting prescriptions": _interacting_prescriptions,
    "overtime pay": _overtime_pay,
    "reorder point": _reorder_point,
    "trip length": _trip_length,
    "faulty releases": _faulty_releases,
    "behind quota": _behind_quota,
    "still a customer": _still_a_customer,
    "routing rules": _routing_rules,
    "main interest": _main_interest,
    "worth refinancing": _worth_refinancing,
    "household means": _household_means,
}
