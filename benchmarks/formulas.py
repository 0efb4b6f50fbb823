"""More structures that the learners are developed on, in the form of `benchmarks.structures`: applied formulas."""

import numpy as np

from benchmarks.structures import distinct, hour, level_effects, season, standard


def _kidney_stage(table, rng):
    """Kidney function is estimated from a blood test, age and sex, and care follows its stage."""
    creatinine, age = np.sqrt(table.amount()), np.clip(60 + 14 * table.number(), 18, 95)
    female = table.category(2, 3) == rng.integers(2)
    relative = creatinine / np.where(female, 0.7, 0.9)
    filtration = 142 * np.minimum(relative, 1) ** -0.3 * np.maximum(relative, 1) ** -1.2 * 0.9938**age
    return np.digitize(filtration, [90, 60, 45, 30, 15])


def _tax_credit(table, rng):
    """A credit grows with earnings, levels off and is withdrawn, and larger families get more for longer."""
    earnings, children = table.amount(), np.minimum(table.category(3, 6, numbered=True), 3)
    most = rng.uniform(0.3, 0.5) + 0.2 * children
    withdrawn = rng.uniform(0.5, 0.9) * np.maximum(earnings - rng.uniform(0.9, 1.2) - 0.15 * children, 0)
    return np.maximum(np.minimum(earnings, most) - withdrawn, 0)


def _heating_and_cooling(table, rng):
    """A building uses energy by its size when it is cold, and also when it is hot if its type has cooling."""
    temperature = 15 + 8 * season(table, rng.random()) + 4 * table.number()
    building, size = table.category(3, 8), np.minimum(table.amount(), 6) ** 0.6
    cooled = rng.permutation(building.max() + 1)[building] % 2
    heating, cooling = np.maximum(rng.uniform(14, 18) - temperature, 0), np.maximum(temperature - 20, 0)
    return np.log1p(size * (heating + 1.5 * cooled * cooling) / 8)


def _cash_runway(table, rng):
    """A firm is under strain when its costs exceed its revenue and its cash will not cover the loss for long."""
    cash, costs, revenue = distinct(table.amount, 3)
    loss = np.maximum(rng.uniform(1, 1.5) * costs - revenue, 1e-9)
    return np.exp(-rng.uniform(0.4, 1) * cash / loss)


def _change_of_plan(table, rng):
    """A move down from the previous plan weighs more than a move up by as many tiers."""
    before, now = distinct(lambda: table.category(4, 8), 2)
    tier = rng.permutation(max(before.max(), now.max()) + 1)
    move = tier[now] - tier[before]
    return np.sqrt(np.abs(move)) * np.where(move < 0, -rng.uniform(1.5, 2.5), 1)


def _after_dark(table, rng):
    """Whether the sun is down depends on the hour, the time of year and the latitude."""
    latitude = np.radians(np.clip(rng.uniform(40, 52) + 6 * table.number(), 20, 65))
    tilt, turn = 0.409 * season(table, -0.22), 2 * np.pi * (hour(table) - rng.uniform(12, 13.5)) / 24
    return np.sin(latitude) * np.sin(tilt) + np.cos(latitude) * np.cos(tilt) * np.cos(turn) < 0


def _course_grade(table, rng):
    """The worst assignment is dropped, the rest are blended with the exam, and a failed exam fails the course."""
    exam, *assignments = distinct(table.number, rng.integers(4, 7))
    coursework, weight = np.sort(assignments, axis=0)[1:].mean(axis=0), rng.uniform(0.3, 0.6)
    grade = np.digitize(weight * exam + (1 - weight) * coursework, [-0.8, -0.2, 0.4, 1])
    return grade * (exam > rng.uniform(-1.2, -0.6))


def _small_for_age(table, rng):
    """A child is followed up when its size falls short of a growth chart that rises and widens with age."""
    size, age = distinct(table.number, 2)
    grown, boy = 1 - np.exp(-np.exp(0.8 * age)), table.category(2, 3) == rng.integers(2)
    expected = rng.uniform(2, 3) * (grown - 0.6) + 0.3 * boy
    return np.clip((expected - size) / (0.4 + 0.6 * grown) - rng.uniform(0, 0.5), 0, 2)


def _worst_diagnosis(table, rng):
    """Several fields hold codes from one list, and the most severe code counts whichever field it is in."""
    codes = distinct(lambda: table.category(12, 50), rng.integers(3, 5))
    return rng.gamma(1.5, size=codes.max() + 1)[codes].max(axis=0)


def _revised_eligibility(table, rng):
    """On one date a scheme eases its bar and adds a second condition, from which some groups are exempt."""
    first, second = distinct(table.number, 2)
    group, revised = table.category(4, 12), standard(table.time()) > rng.uniform(-0.7, 0.7)
    exempt, bar = rng.permutation(group.max() + 1)[group] % 3 == 0, rng.uniform(0, 0.6)
    return np.where(revised, (first > bar - 0.8) & (exempt | (second < rng.uniform(-0.3, 0.5))), first > bar)


def _resale_value(table, rng):
    """A vehicle loses value with use and, at its make's own rate, with age, until it is worth only scrap."""
    price, age, mileage = distinct(table.amount, 3)
    rate = rng.uniform(0.3, 0.6) * np.exp(0.4 * level_effects(table.category(5, 30), rng))
    value = np.sqrt(np.minimum(price, 8)) * np.exp(-rate * age) / (1 + 0.3 * mileage)
    return np.maximum(value, rng.uniform(0.08, 0.15))


def _spreading_outbreak(table, rng):
    """An outbreak peaks later and lower in places that are further from where it began."""
    east, north = distinct(table.number, 2)
    distance = np.hypot(east - rng.normal(0, 0.8), north - rng.normal(0, 0.8))
    since_peak = standard(table.time()) + rng.uniform(0.8, 1.4) - rng.uniform(0.6, 1) * distance
    return np.exp(-0.2 * distance) / np.cosh(since_peak / rng.uniform(0.4, 0.8)) ** 2


def _headwind(table, rng):
    """A trip takes longer by the part of the wind that blows against its route's heading."""
    route, speed = table.category(4, 20), np.minimum(np.sqrt(table.amount()), 3)
    heading = rng.uniform(0, 2 * np.pi, route.max() + 1)[route]
    return 1 / (1 - 0.15 * speed * np.cos(rng.uniform(0.8, 1.4) * table.number() - heading))


def _close_race(table, rng):
    """Effort goes to districts where the leading party is barely ahead of the runner-up."""
    votes = np.sort(distinct(table.amount, rng.integers(3, 5)), axis=0)
    return np.exp(-(votes[-1] - votes[-2]) / votes.sum(axis=0) / rng.uniform(0.15, 0.3))


def _skills_shortfall(table, rng):
    """Each role asks for its own level of several skills, and a surplus in one does not make up for another."""
    role, skills = table.category(3, 12), distinct(table.number, rng.integers(3, 6))
    return sum(np.maximum(0.7 * level_effects(role, rng) - skill, 0) for skill in skills)


def _drug_level(table, rng):
    """The drug in the blood builds up and then clears after the morning and evening rounds, by dose per weight."""
    dose, weight = np.minimum(table.amount(), 5), np.exp(0.2 * table.number())
    elapsed = (hour(table) - rng.integers(6, 10)) % 12
    half_life = rng.uniform(2, 4) * np.exp(0.3 * np.clip(table.number(), -3, 3))
    return np.log1p(3 * dose / weight * (1 - np.exp(-elapsed)) * 0.5 ** (elapsed / half_life))


FORMULAS = {
    "kidney stage": _kidney_stage,
    "tax credit": _tax_credit,
    "heating and cooling": _heating_and_cooling,
    "cash runway": _cash_runway,
    "change of plan": _change_of_plan,
    "after dark": _after_dark,
    "course grade": _course_grade,
    "small for age": _small_for_age,
    "worst diagnosis": _worst_diagnosis,
    "revised eligibility": _revised_eligibility,
    "resale value": _resale_value,
    "spreading outbreak": _spreading_outbreak,
    "headwind": _headwind,
    "close race": _close_race,
    "skills shortfall": _skills_shortfall,
    "drug level": _drug_level,
}
