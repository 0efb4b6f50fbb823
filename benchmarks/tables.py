"""Random business tables with a known effect. Every confounder is among the covariates.

A seed fixes the size, the columns, the kind of treatment and outcome, any clusters or drift, and which of
`benchmarks.structures` move the treatment, the outcome, or both.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from benchmarks.business_rules import BUSINESS_RULES
from benchmarks.designs import sigmoid
from benchmarks.formulas import FORMULAS
from benchmarks.records import RECORDS
from benchmarks.set_aside import SET_ASIDE
from benchmarks.structures import DAY, SHAPES, standard

DEVELOPMENT = SHAPES | BUSINESS_RULES | RECORDS | FORMULAS
SIZES = 1_000, 3_000, 10_000, 30_000, 100_000
_MOST_CELLS = 3_000_000  # rows × covariates, which keeps a run short


class Columns:
    """Covariates, made as structures ask for them. About half of the requests get a column that exists."""

    def __init__(self, n, rng, cluster, drifts):
        self.n, self.rng, self.cluster = n, rng, cluster
        self.shown, self.categorical = {}, []
        self._numbers, self._amounts, self._categories, self._times = [], [], [], {}
        self._factors = rng.normal(size=(3, n))
        self._age = np.linspace(0, 1, n) if drifts else rng.random(n)
        self._drifts = drifts

    def _show(self, kind, values):
        name = f"{kind}_{len(self.shown)}"
        self.shown[name] = values
        return name

    def _reused(self, made):
        return (
            made[self.rng.integers(len(made))]
            if made and self.rng.random() < len(made) / (len(made) + 4)
            else None
        )

    def _latent(self):
        """A standard normal that may follow other columns, a category or time, or be constant within clusters."""
        rng = self.rng
        if self.cluster is not None and rng.random() < 0.35:
            return rng.normal(size=self.cluster.max() + 1)[self.cluster]
        values = rng.normal(size=self.n) + rng.choice([0, 0.5, 1]) * self._factors[rng.integers(3)]
        if self._categories and rng.random() < 0.2:
            codes = self._categories[rng.integers(len(self._categories))]
            values += rng.normal(size=codes.max() + 1)[codes]
        return standard(values + (self._drifts and rng.random() < 0.4) * 2 * self._age)

    def new_number(self):
        z, rng = self._latent(), self.rng
        kinds = {
            "score": lambda: 50 + 10 * z,
            "share": lambda: sigmoid(1.7 * z),
            "age": lambda: np.clip(np.rint(42 + 13 * z), 18, 90),
            "count": lambda: np.floor(np.exp(1 + 0.6 * z)),
            "rating": lambda: np.clip(np.rint(3.3 + 1.1 * z), 1, 5),
            "spend": lambda: np.maximum(z + 0.3, 0) * 40,
        }
        kind = rng.choice(list(kinds), p=[0.35, 0.2, 0.15, 0.1, 0.1, 0.1])
        values = kinds[kind]()
        self._show(kind, values)
        self._numbers.append(standard(values))
        return self._numbers[-1]

    def number(self):
        found = self._reused(self._numbers)
        return self.new_number() if found is None else found

    def numbers(self):
        return np.array(self._numbers or [self.new_number()])

    def amount(self):
        found = self._reused(self._amounts)
        if found is None:
            found = np.exp(self.rng.uniform(0.5, 1.5) * self._latent())
            self._show("amount", 100 * found)
            self._amounts.append(found)
        return found

    def gap(self):
        missing = self._latent() > self.rng.uniform(0.3, 1.3)
        self._show("optional", np.where(missing, np.nan, self._latent()))
        return missing

    def category(self, fewest, most, numbered=False):
        rng, most = self.rng, max(min(most, self.n // 12), fewest + 1)
        found = None if numbered else self._reused([c for c in self._categories if fewest <= c.max() < most])
        if found is not None:
            return found
        levels = int(np.exp(rng.uniform(np.log(fewest), np.log(most + 1))))
        shares = np.arange(1, levels + 1) ** -rng.choice([0, 0.5, 1.0])
        codes = rng.choice(levels, self.n, p=shares / shares.sum())
        if self.cluster is not None and levels < self.cluster.max() / 8 and rng.random() < 0.35:
            codes = codes[self.cluster]
        name = self._show("code" if numbered else "kind", codes + 100)
        self.categorical += [] if numbered else [name]
        self._categories.append(codes)
        return codes

    def time(self, clock=False):
        """Seconds since 1970: a date, or with `clock` a moment."""
        if not self._times:
            moment = 1.6e9 + DAY * (
                self.rng.uniform(0, 900) + self.rng.choice([90, 365, 730, 1500]) * self._age
            )
            self._times = {"moment": np.floor(moment), "clock": self.rng.random() < 0.4}
        self._times["clock"] |= clock
        self.shown["date"] = (
            self._times["moment"].astype("M8[s]").astype("M8[s]" if self._times["clock"] else "M8[D]")
        )
        return self._times["moment"] if clock else self._times["moment"] // DAY * DAY

    def fill(self, count):
        while len(self.shown) < count:
            draw = self.rng.random()
            self.category(2, 40) if draw < 0.12 else self.amount() if draw < 0.22 else self.new_number()


@dataclass
class Table:
    columns: dict
    spec: dict
    effect: float
    ideal_estimate: float  # with the true nuisances
    ideal_error: float
    streamed: bool  # its covariates drift, so it is sent in order
    traits: list[str]


def random_table(seed: int, set_aside: bool = False, n: int | None = None, aligned: float = 0.85) -> Table:
    """A structure pushes both sides the same way with probability `aligned`. Near 1, their biases add up."""
    rng = np.random.default_rng([seed, set_aside])
    n = n or SIZES[seed % len(SIZES)]
    widths = [(4, 12), (12, 40), (40, 150), (150, 501)][rng.choice(4, p=[0.5, 0.36, 0.1, 0.04])]
    width = min(rng.integers(*widths), n // 4, _MOST_CELLS // n)
    cluster = rng.integers(max(n // rng.choice([4, 15, 60]), 60), size=n) if rng.random() < 0.2 else None
    drifts, binary = rng.random() < 0.2, rng.random() < 0.6
    columns = Columns(n, rng, cluster, drifts)
    columns.fill(width - 4)

    names = list(rng.choice(list(DEVELOPMENT), rng.integers(2, 7) - set_aside, replace=False))
    names += list(rng.choice(list(SET_ASIDE), rng.integers(1, 3), replace=False)) if set_aside else []
    shapes = np.array([standard((DEVELOPMENT | SET_ASIDE)[name](columns, rng)) for name in names])
    columns.fill(width)
    pulls = rng.uniform(0.3, 1, (2, len(names))) * (rng.random((2, len(names))) < 0.9)
    pulls[0] *= rng.choice([1, -1], len(names), p=[aligned, 1 - aligned])
    if set_aside:
        pulls[:, -1] = np.maximum(pulls[:, -1], 0.6)
    pull, baseline = (standard(each @ shapes + 0.3 * columns.number()) for each in pulls)
    pull, baseline = pull * rng.uniform(0.5, 1.2), baseline * rng.uniform(0.7, 2.5)

    whole = cluster is not None and rng.random() < 0.3  # treatment has a part that a whole cluster shares
    shared = np.zeros((2, n)) if cluster is None else rng.normal(size=(2, cluster.max() + 1))[:, cluster]
    shock = 0.6 * shared[0] + 0.8 * rng.normal(size=n) if whole else rng.normal(size=n)
    noise = rng.normal(size=n) if rng.random() < 0.7 else standard(rng.gamma(2, size=n))
    noise = (noise + 0.5 * shared[1]) * (np.exp(0.3 * np.tanh(baseline)) if rng.random() < 0.4 else 1)
    size, kind = rng.choice([0, 0.2, 0.5, 1]), "additive"
    if binary:
        chance = 0.03 + 0.94 * sigmoid(pull + rng.uniform(-1.2, 0.5))
        d = ndtr(shock) < chance
        kind = rng.choice(["additive", "varied", "conversion", "multiplied"], p=[0.4, 0.3, 0.15, 0.15])
        means = _arm_means(kind, baseline, size, np.tanh(shapes[0]))
        own = np.where(d, means[1], means[0])
        y = (
            rng.random(n) < own
            if kind == "conversion"
            else own + noise * (own / 2 if kind == "multiplied" else 1)
        )
        effect = float(np.mean(means[1] - means[0]))
        influence = means[1] - means[0] - effect + (d / chance - ~d / (1 - chance)) * (y - own)
    else:
        d, effect = pull + shock, float(size)
        y = effect * d + baseline + noise
        influence = shock * noise / np.mean(shock**2)

    spec = {"outcomes": ["y"], "treatment": "d", "model": "ate" if binary else "plm"}
    spec |= {"covariates": list(columns.shown), "categorical": columns.categorical}
    table = columns.shown | {"d": d, "y": y.astype(float)}
    if cluster is not None:
        spec["cluster"], table["group"] = "group", cluster
    sums = influence if cluster is None else np.bincount(cluster, influence)
    traits = [*names, spec["model"], kind, *["clusters"] * (cluster is not None), *["drift"] * drifts]
    return Table(
        table, spec, effect, effect + influence.mean(), np.linalg.norm(sums) / n, drifts, [*map(str, traits)]
    )


def _arm_means(kind, baseline, size, modifier):
    if kind == "conversion":
        return sigmoid(0.7 * baseline - 1 + size * np.array([[0], [1]]))
    if kind == "multiplied":
        return np.exp(1.5 * np.tanh(0.2 * baseline) + 0.2 * size * np.array([[0], [1]]))
    return np.array([baseline, baseline + size + (kind == "varied") * 0.7 * modifier])
