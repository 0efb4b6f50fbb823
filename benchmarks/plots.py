"""One look for the docs' plots."""

from pathlib import Path

from matplotlib.figure import Figure

OURS, PEER, THIRD, FOURTH = "#0072B2", "#D55E00", "#009E73", "#7B6D8D"  # told apart with any colour vision


def panels(rows: int, columns: int, **options: bool) -> tuple[Figure, list]:
    figure = Figure(figsize=(3.9 * columns, 3.2 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options).ravel()
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.2)
    return figure, list(axes)


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)
