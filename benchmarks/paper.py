"""The claims of Yu, Mehta, Luedtke and Harchaoui (2025), with the product's own code: python -m benchmarks.paper

The model is partially linear with θ₀ = (−0.5, 1), and Gaussian treatments and covariates of means (1, 1) and (2, 2).
"""

import argparse
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd

import orthostream
from benchmarks.plots import FOURTH, OURS, PEER, THIRD, panels, save
from benchmarks.public_data import FOLDER

THETA = np.array([-0.5, 1.0])
CORRELATION = 0.5
PLM = {"model": "plm", "treatment": ["d0", "d1"], "covariates": ["w0", "w1"]}
ERRORS = np.geomspace(0.05, 0.25, 5)


def gamma(w: dict) -> np.ndarray:
    return 1 + CORRELATION * (np.array([w["w0"], w["w1"]]) - 2)


def baseline(w: dict) -> np.ndarray:
    return np.sin(w["w0"] + w["w1"]) + np.cos(w["w0"])


def wrong(w: dict) -> np.ndarray:
    """The direction in which nuisances are made to err."""
    return np.tanh(w["w0"] - 2)


def simulate(n: int, seed: int, outcomes: int = 1) -> dict:
    """Each outcome has its own noise, and so is a run of its own."""
    rng = np.random.default_rng(seed)
    w = dict(zip(("w0", "w1"), 2 + rng.normal(size=(2, n)), strict=True))
    d = gamma(w) + (1 - CORRELATION**2) ** 0.5 * rng.normal(size=(2, n))
    signal = THETA @ d + baseline(w)
    return w | {"d0": d[0], "d1": d[1]} | {f"y{k}": signal + rng.normal(size=n) for k in range(outcomes)}


def squared_error(estimator: orthostream.Estimator, truth: np.ndarray = THETA) -> float:
    return float(
        np.mean(np.sum((np.reshape(estimator.estimate().theta, (-1, len(truth))) - truth) ** 2, axis=1))
    )


def error_after(table: dict, truth: np.ndarray = THETA, **spec: object) -> float:
    outcomes = [name for name in table if name.startswith("y")]
    estimator = orthostream.Estimator(**PLM | {"outcomes": outcomes} | spec)
    estimator.update(table)
    return squared_error(estimator, truth)


def with_errors(table: dict, gradient: str, in_g: float, in_gamma: float) -> float:
    def treatment(w):
        return gamma(w) + in_gamma * wrong(w)

    if gradient == "orthogonal":
        given = {
            "outcome": lambda w: THETA @ gamma(w) + baseline(w) - 2 * in_g * wrong(w),
            "treatment": treatment,
        }
    else:
        given = {"g": lambda w: baseline(w) + 2 * in_g * wrong(w), "gamma": treatment}
    return error_after(table, gradient=gradient, nuisances=given)


def line(axis, x, y, label: str, colour: str, style: str = "o-") -> None:
    slope = np.polyfit(np.log(x), np.log(y), 1)[0]
    axis.loglog(x, y, style, color=colour, label=f"{label}: slope {slope:.2f}")
    print(f"{axis.get_title()}, {label}: slope {slope:.2f}", flush=True)


def nuisance_error(together, apart) -> None:
    table, errors = simulate(3_000_000, 0), ERRORS * 1.5
    together.set(
        title=r"$\hat g$ and $\hat\Gamma$ wrong together", xlabel="nuisance error", ylabel="‖θ − θ₀‖²"
    )
    for gradient, label, colour in (
        ("plain", "plain", PEER),
        ("orthogonal", "orthogonal loss", THIRD),
        ("orthogonalized", "OSGD", OURS),
    ):
        line(together, errors, [with_errors(table, gradient, e, e) for e in errors], label, colour)
    apart.set(title="OSGD's cross term", xlabel="nuisance error")
    line(
        apart,
        errors,
        [with_errors(table, "orthogonalized", e, 0.3) for e in errors],
        r"$\hat g$ varies",
        OURS,
    )
    line(
        apart,
        errors,
        [with_errors(table, "orthogonalized", 0.2, e) for e in errors],
        r"$\hat\Gamma$ varies",
        THIRD,
    )
    line(
        apart,
        errors,
        [with_errors(table, "orthogonalized", e, 0) for e in errors],
        r"$\hat g$ varies, $\hat\Gamma$ exact",
        FOURTH,
        "s:",
    )


def second_order(axis) -> None:
    """One treatment, whose residual is a few discount levels, as in Mackey, Syrgkanis and Zadik (2018)."""
    rng, n = np.random.default_rng(3), 2_000_000
    w = dict(zip(("w0", "w1"), 2 + rng.normal(size=(2, n)), strict=True))
    d = gamma(w)[0] + rng.choice([0.5, 0, -1.5, -3.5], n, p=[0.65, 0.2, 0.1, 0.05])
    table, errors = w | {"d0": d, "y0": THETA[0] * d + baseline(w) + 0.1 * rng.normal(size=n)}, ERRORS * 4
    axis.set(title="A residual that is not Gaussian", xlabel="nuisance error")
    for gradient, label, colour in (
        ("orthogonal", "orthogonal loss", THIRD),
        ("second_order", "second order", FOURTH),
    ):
        found = []
        for e in errors:
            given = {
                "outcome": lambda w, e=e: THETA[0] * gamma(w)[0] + baseline(w) + e * wrong(w),
                "treatment": lambda w, e=e: gamma(w)[0] + e * wrong(w),
            }
            fields = {"treatment": "d0", "gradient": gradient, "nuisances": given, "learner": "linear"}
            found.append(error_after(table, THETA[:1], **fields))
        line(axis, errors, found, label, colour)


def users_loss(axis) -> None:
    def poisson(theta, g, z):
        log_mean = theta @ z.d + g
        return jnp.exp(log_mean) - z.y * log_mean

    table, theta, loss = simulate(1_500_000, 1), THETA / 2, orthostream.Loss(poisson)
    log_mean = theta @ [table["d0"], table["d1"]] + baseline(table) / 2 + 2
    table["y0"] = np.random.default_rng(2).poisson(np.exp(log_mean))
    tilt = (1 - CORRELATION**2) * theta[:, None]  # weighting a Gaussian by exp⟨θ, d⟩ shifts its mean
    axis.set(title="A user's Poisson loss", xlabel="nuisance error")
    for gradient, label, colour in (("plain", "plain", PEER), ("orthogonalized", "OSGD", OURS)):
        found = []
        for e in ERRORS:
            given = {
                "g": lambda w, e=e: baseline(w) / 2 + 2 + e * wrong(w),
                "gamma": lambda w, e=e: gamma(w) + tilt + e * wrong(w),
            }
            found.append(error_after(table, theta, model=loss, gradient=gradient, nuisances=given))
        line(axis, ERRORS, found, label, colour)


def optimizers(floor, averaging) -> None:
    exact = {"outcome": lambda w: np.tile(THETA @ gamma(w) + baseline(w), (50, 1)), "treatment": gamma}
    tables = [simulate(8_000, seed, 50) for seed in range(4)]
    rates = np.geomspace(0.002, 0.064, 6)
    floor.set(title="A constant rate's floor", xlabel="η", ylabel="‖θ − θ₀‖²")
    found = [
        np.mean(
            [error_after(t, nuisances=exact, optimizer={"name": "sgd", "learning_rate": r}) for t in tables]
        )
        for r in rates
    ]
    line(floor, rates, found, "sgd", OURS)
    sizes = 4000 * 2 ** np.arange(6)
    averaging.set(title="Averaging", xlabel="events")
    for name, colour in (("sgd", PEER), ("averaged", OURS)):
        found = [
            np.mean(
                [error_after(simulate(n, seed, 50), nuisances=exact, optimizer=name) for seed in range(3)]
            )
            for n in sizes
        ]
        line(averaging, sizes, found, name, colour)


def interleaving(axis, title: str, tables: list[dict], truth: np.ndarray, **fields: object) -> None:
    """OSGD on random features, against the same frozen after 200 events, both without the bias correction."""
    sizes = np.geomspace(1000, len(tables[0]["y0"]) - 200, 6).astype(int)
    axis.set(title=title, xlabel="events", ylabel="‖θ − θ₀‖²")
    for schedule, label, colour in (("fixed", "frozen early", PEER), ("interleaved", "interleaved", OURS)):
        found = np.zeros(len(sizes))
        for table in map(pd.DataFrame, tables):
            spec = PLM | {
                "outcomes": ["y0"],
                "gradient": "orthogonalized",
                "learner": "rff",
                "schedule": schedule,
            }
            estimator = orthostream.Estimator(**spec | fields)
            (estimator.teach if schedule == "fixed" else estimator.update)(table[:200])
            for at, (start, stop) in enumerate(zip([0, *sizes], sizes, strict=False)):
                estimator.update(table[200 + start : 200 + stop])
                corrections = [health.bias_correction or 0 for health in estimator.diagnostics().effects]
                found[at] += squared_error(estimator, truth + corrections) / len(tables)
        axis.loglog(sizes, found, "o-", color=colour, label=label)
        print(f"{title}, {label}: {found[-1]:.2g} at {sizes[-1]:,} events", flush=True)


def diabetes(seed: int) -> tuple[dict, list[str]]:
    """Real covariates and treatment, and a simulated outcome with θ₀ = −1."""
    rng = np.random.default_rng(seed)
    frame = pd.read_csv(FOLDER / "diabetes130.csv.gz").sample(frac=1, random_state=seed)
    d = (frame.pop("change") != "No").to_numpy(float)
    w = ((frame - frame.mean()) / frame.std()).to_numpy().T
    y = -d + 2 * np.sin(w.sum(axis=0) / 2) + np.abs(w).sum(axis=0) + rng.normal(size=len(d))
    return {name: frame[name].to_numpy() for name in frame} | {"d0": d, "y0": y}, list(frame)


def finish(figure, axes, path: Path) -> None:
    for axis in axes:
        axis.legend(fontsize="small")
        axis.tick_params(which="minor", labelbottom=False, labelleft=False)
    save(figure, path)


def sensitivities(folder: Path) -> None:
    figure, axes = panels(2, 2)
    nuisance_error(*axes[:2])
    users_loss(axes[2])
    second_order(axes[3])
    axes[2].set(ylabel="‖θ − θ₀‖²")
    for axis, ticks in zip(axes, [[0.1, 0.2]] * 3 + [[0.2, 0.5, 1]], strict=True):
        axis.set_xticks(ticks, map(str, ticks))
    finish(figure, axes, folder / "nuisance-error.png")


def main(folder: Path, runs: int) -> None:
    sensitivities(folder)
    second, others = panels(2, 2)
    optimizers(*others[:2])
    interleaving(
        others[2], "Interleaving: simulation", [simulate(100_000, seed) for seed in range(runs)], THETA
    )
    if FOLDER.exists():
        samples = [diabetes(seed) for seed in range(runs)]
        tables, names = [table for table, _ in samples], samples[0][1]
        interleaving(
            others[3], "Interleaving: Diabetes", tables, np.array([-1.0]), treatment="d0", covariates=names
        )
    finish(second, others, folder / "optimizers.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=Path("docs/images"))
    parser.add_argument("--runs", type=int, default=6, help="of each interleaving experiment")
    options = parser.parse_args()
    main(options.images, options.runs)
