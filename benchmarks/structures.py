"""The ways in which a business table's columns can move a treatment or an outcome.

A structure takes the table's columns and a generator, and returns a value for each row, on any scale. It adds any
column that it needs and the table lacks. The learners are developed on these, and not on those in
`benchmarks.set_aside`.
"""

import numpy as np

DAY = 86_400


def standard(values):
    values = np.asarray(values, float)
    return (values - values.mean()) / (values.std() + 1e-12)


def above(values, rng, low=0.15, high=0.85):
    return values > np.quantile(values, rng.uniform(low, high))


def level_effects(codes, rng):
    return rng.normal(size=codes.max() + 1)[codes]


def distinct(draw, count):
    """Calls `draw` until it has given `count` separate columns."""
    columns = []
    while len(columns) < count:
        column = draw()
        if not any(column is each for each in columns):
            columns.append(column)
    return np.array(columns)


def day_number(table):
    return (table.time() // DAY).astype(int)


def weekday(table):
    return (day_number(table) + 3) % 7


def hour(table):
    return table.time(clock=True) % DAY / 3600


def day_of_month(table):
    days = day_number(table).astype("M8[D]")
    return (days - days.astype("M8[M]")).astype(int) + 1


def season(table, phase):
    return np.sin(2 * np.pi * (day_number(table) / 365.25 + phase))


def _index(table, rng, most):
    columns = np.array([table.number() for _ in range(rng.integers(3, most))])
    return standard(rng.normal(size=len(columns)) @ columns)


def _cells(table, rng):
    first, second = table.category(3, 30), table.category(3, 30)
    return level_effects(first * 31 + second, rng)


def _many_weak(table, rng):
    columns = table.numbers()
    return rng.normal(size=len(columns)) @ columns


def _many_categories(table, rng):
    return sum(level_effects(table.category(2, 25), rng) for _ in range(5))


def _tree(table, rng, depth=4):
    if not depth:
        return rng.normal()
    return np.where(above(table.number(), rng, 0.3, 0.7), *(_tree(table, rng, depth - 1) for _ in range(2)))


def _network(table, rng):
    inputs = np.array([table.number() for _ in range(5)])
    return rng.normal(size=8) @ np.tanh(rng.normal(size=(8, 5)) @ inputs * 0.7 + rng.normal(size=(8, 1)))


def _places(table, rng):
    east, north = table.number(), table.number()
    return sum(np.exp(-2 * ((east - a) ** 2 + (north - b) ** 2)) for a, b in rng.normal(size=(4, 2)))


def _tiers(table, rng):
    amount = table.amount()
    return level_effects(np.searchsorted(np.quantile(amount, np.sort(rng.random(7))), amount), rng)


def _own_thresholds(table, rng):
    return table.number() > 0.7 * level_effects(table.category(3, 15), rng)


def _campaigns(table, rng):
    days = day_number(table) - day_number(table).min()
    starts = rng.integers(days.max() + 1, size=(6, 1))
    return ((days >= starts) & (days < starts + 2 + days.max() // 40)).any(axis=0)


def _points(table, rng):
    return sum(rng.integers(1, 4) * above(table.number(), rng) for _ in range(6))


def _nearest(table, rng):
    columns = np.array([table.number() for _ in range(3)])
    distances = ((columns - rng.normal(size=(5, 3, 1))) ** 2).sum(axis=1)
    return rng.normal(size=5)[distances.argmin(axis=0)]


def _own_curves(table, rng):
    codes, number = table.category(3, 8), table.number()
    return (number - level_effects(codes, rng)) ** 2 * level_effects(codes, rng)


def _three_way_cells(table, rng):
    first, second, third = (table.category(2, 6) for _ in range(3))
    return level_effects((first * 7 + second) * 7 + third, rng)


def _price_changes(table, rng):
    moment = standard(table.time())
    return level_effects(np.searchsorted(np.sort(rng.uniform(-1.6, 1.6, 5)), moment), rng) * table.number()


def _holidays(table, rng):
    days = day_number(table).astype("M8[D]")
    return np.isin((days - days.astype("M8[Y]")).astype(int) // 4, rng.choice(91, 14))


def _since_last_sale(table, rng):
    return np.exp(-((day_number(table) + rng.integers(14)) % 14) / 3)


SHAPES = {
    "line": lambda t, rng: t.number(),
    "skewed line": lambda t, rng: t.amount(),
    "logarithm": lambda t, rng: np.log(t.amount()),
    "step": lambda t, rng: above(t.number(), rng),
    "kink": lambda t, rng: np.maximum(t.number() - rng.normal(0, 0.5), 0),
    "bowl": lambda t, rng: (t.number() - rng.normal(0, 0.5)) ** 2,
    "saturation": lambda t, rng: np.tanh(2 * t.number()),
    "wave": lambda t, rng: np.sin(rng.uniform(1, 4) * t.number() + rng.uniform(0, 6)),
    "product": lambda t, rng: t.number() * t.number(),
    "both": lambda t, rng: above(t.number(), rng, 0.2, 0.6) & above(t.number(), rng, 0.2, 0.6),
    "best of two": lambda t, rng: np.maximum(t.number(), t.number()),
    "ratio": lambda t, rng: np.tanh(np.log(t.amount() / t.amount())),
    "bent index": lambda t, rng: np.sin(1.5 * _index(t, rng, 12) + rng.uniform(0, 6)),
    "many weak": _many_weak,
    "gap": lambda t, rng: t.gap(),
    "few levels": lambda t, rng: level_effects(t.category(2, 12), rng),
    "many levels": lambda t, rng: level_effects(t.category(30, 2000), rng),
    "many categories": _many_categories,
    "numbered levels": lambda t, rng: level_effects(t.category(5, 100, numbered=True), rng),
    "cells": _cells,
    "slopes": lambda t, rng: level_effects(t.category(3, 60), rng) * t.number(),
    "weekend": lambda t, rng: weekday(t) >= 5,
    "weekday": lambda t, rng: level_effects(weekday(t), rng),
    "hour": lambda t, rng: np.sin(2 * np.pi * (hour(t) / 24 + rng.random())),
    "season": lambda t, rng: season(t, rng.random()),
    "trend": lambda t, rng: standard(t.time()) + 0.4 * standard(t.time()) ** 2,
    "daily shocks": lambda t, rng: level_effects(day_number(t) - day_number(t).min(), rng),
    "three at once": lambda t, rng: np.prod([above(t.number(), rng, 0.2, 0.5) for _ in range(3)], axis=0),
    "either but not both": lambda t, rng: above(t.number(), rng, 0.4, 0.6) ^ above(t.number(), rng, 0.4, 0.6),
    "decision tree": _tree,
    "random network": _network,
    "places": _places,
    "tiers": _tiers,
    "close to each other": lambda t, rng: np.abs(t.number() - t.number()) < 0.7,
    "own thresholds": _own_thresholds,
    "level times amount": lambda t, rng: (
        np.exp(0.5 * level_effects(t.category(10, 200), rng)) * np.sqrt(t.amount())
    ),
    "payday": lambda t, rng: (day_of_month(t) >= 25) | (day_of_month(t) <= 2),
    "office hours": lambda t, rng: (weekday(t) < 5) & (hour(t) >= 9) & (hour(t) < 17.5),
    "own seasons": lambda t, rng: season(t, level_effects(t.category(3, 10), rng)),
    "campaigns": _campaigns,
    "staggered launch": lambda t, rng: standard(t.time()) > level_effects(t.category(5, 40), rng),
    "points past a bar": lambda t, rng: above(_points(t, rng), rng, 0.3, 0.6),
    "score past a bar": lambda t, rng: above(_index(t, rng, 6), rng, 0.3, 0.7),
    "any of four": lambda t, rng: np.any([above(t.number(), rng, 0.7, 0.9) for _ in range(4)], axis=0),
    "weakest link": lambda t, rng: np.min([t.number() for _ in range(4)], axis=0),
    "nearest branch": _nearest,
    "ring": lambda t, rng: np.exp(-4 * (np.hypot(t.number(), t.number()) - 1.2) ** 2),
    "share of a total": lambda t, rng: (own := t.amount()) / (own + t.amount() + t.amount()),
    "over budget": lambda t, rng: t.amount() > np.exp(0.7 * t.number()),
    "product of three": lambda t, rng: np.tanh(t.number() * t.number() * t.number()),
    "slope where missing": lambda t, rng: np.where(t.gap(), t.number(), -0.5 * t.number()),
    "own curves": _own_curves,
    "three-way cells": _three_way_cells,
    "own weekends": lambda t, rng: (weekday(t) >= 5) * level_effects(t.category(3, 30), rng),
    "price changes": _price_changes,
    "holidays": _holidays,
    "since the last sale": _since_last_sale,
}
