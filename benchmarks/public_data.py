"""Public data sets against reference estimates: python -m benchmarks.public_data

The files are not in the repository. Set ORTHOSTREAM_PUBLIC_DATA to their folder.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import orthostream

FOLDER = Path(os.environ.get("ORTHOSTREAM_PUBLIC_DATA", Path(__file__).parents[2] / "shared" / "data"))


@dataclass(frozen=True)
class Reference:
    file: str
    spec: dict
    expected: dict  # (outcome, arm) → estimate, standard error, lift
    rows: str | None = None

    def fit(self, seed: int) -> orthostream.Result:
        table = pd.read_csv(FOLDER / f"{self.file}.csv.gz")
        return orthostream.fit(table.query(self.rows) if self.rows else table, **self.spec, seed=seed)

    def paired_with(self, result: orthostream.Result) -> list:
        effects = {(effect.outcome, effect.arm): effect for effect in result.effects}
        return [(effects[key], expected) for key, expected in self.expected.items()]


def _spec(outcomes: str, treatment: str, covariates: str, **more: object) -> dict:
    return {"outcomes": outcomes.split(), "treatment": treatment, "covariates": covariates.split(), **more}


_SAVINGS = _spec("net_tfa", "e401", "age inc educ fsize marr twoearn db pira hown")
_BIRTHS = _spec(
    "bweight",
    "mbsmoke",
    "mmarried mage medu fage fedu mrace frace mhisp fhisp foreign alcohol deadkids monthslb order fbaby prenatal1",
    control="nonsmoker",
)
_BONUS = _spec(
    "log_inuidur1",
    "tg",
    "female black othrace dep q2 q3 q4 q5 q6 agelt35 agegt54 durable lusd husd",
    control=0,
)
_MEN, _WOMEN = "Mens E-Mail", "Womens E-Mail"
REFERENCES = {
    "401(k), ate": Reference("sipp1991_401k", _SAVINGS, {("net_tfa", "1"): (7982, 1134, None)}),
    "401(k), plm": Reference(
        "sipp1991_401k", _SAVINGS | {"model": "plm"}, {("net_tfa", None): (8920, 1339, None)}
    ),
    "401(k), late": Reference(
        "sipp1991_401k",
        _SAVINGS | {"model": "late", "treatment": "p401", "instrument": "e401"},
        {("net_tfa", None): (11465, 1601, None)},
    ),
    "Cattaneo, ate": Reference("cattaneo_birthweight", _BIRTHS, {("bweight", "smoker"): (-236, 28, None)}),
    "Cattaneo, plm": Reference(
        "cattaneo_birthweight", _BIRTHS | {"model": "plm"}, {("bweight", "smoker"): (-237, 23, None)}
    ),
    "Pennsylvania 4": Reference(
        "penn_bonus", _BONUS, {("log_inuidur1", "4"): (-0.080, 0.036, None)}, "tg in (0, 4)"
    ),
    "Pennsylvania 2": Reference(
        "penn_bonus", _BONUS, {("log_inuidur1", "2"): (-0.068, 0.032, None)}, "tg in (0, 2)"
    ),
    "Hillstrom": Reference(
        "hillstrom",
        _spec(
            "visit conversion spend",
            "segment",
            "recency history mens womens zip_code newbie channel",
            control="No E-Mail",
            allocation=dict.fromkeys(["No E-Mail", _MEN, _WOMEN], 1 / 3),
        ),
        {
            ("visit", _MEN): (0.0761, 0.0033, 0.72),
            ("conversion", _MEN): (0.0067, 0.0009, 1.17),
            ("spend", _MEN): (0.770, 0.146, 1.17),
            ("visit", _WOMEN): (0.0454, 0.0032, 0.43),
            ("conversion", _WOMEN): (0.0031, 0.0008, 0.54),
            ("spend", _WOMEN): (0.421, 0.130, 0.64),
        },
    ),
    "Cookie Cats": Reference(
        "cookie_cats",
        _spec(
            "retention_1 retention_7 sum_gamerounds",
            "version",
            "",
            control="gate_30",
            allocation={"gate_30": 0.5, "gate_40": 0.5},
        ),
        {
            ("retention_1", "gate_40"): (-0.0059, 0.0033, None),
            ("retention_7", "gate_40"): (-0.0082, 0.0026, None),
            ("sum_gamerounds", "gate_40"): (-1.16, 1.31, None),
        },
    ),
    "Social pressure": Reference(
        "ggl_social_pressure",
        _spec(
            "voted01",
            "treatment",
            "sex age hh_size g2000 g2002 p2000 p2002 p2004",
            control="Control",
            cluster="hh_id",
        ),
        {("voted01", "Neighbors"): (0.0801, 0.0032, None)},
    ),
}


def main() -> None:
    print("| data | reference | ours | furthest of 5 seeds | std. error ratio | lift | variance removed |")
    print("|---|---|---|---|---|---|---|")
    for name, reference in REFERENCES.items():
        for seeds in zip(*(reference.paired_with(reference.fit(seed)) for seed in range(5)), strict=True):
            first, (estimate, error, _) = seeds[0]
            furthest = max(abs(effect.estimate - estimate) for effect, _ in seeds) / error
            ratios = [effect.std_error / error for effect, _ in seeds]
            digits = 5 if error > 10 else 3
            cells = [
                f"{name}, {first.outcome}, {first.arm}" if len(reference.expected) > 1 else name,
                f"{estimate:g} ({error:g})",
                f"{first.estimate:.{digits}g} ({first.std_error:.{digits - 1}g})",
                f"{furthest:.2f}",
                f"{min(ratios):.2f}–{max(ratios):.2f}",
                f"{first.lift.estimate:+.1%}" if "allocation" in reference.spec else "",
                "" if first.variance_removed is None else f"{first.variance_removed:.1%}",
            ]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
