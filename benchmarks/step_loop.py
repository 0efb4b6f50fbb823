"""Steps a second in the compiled loop, for four coefficients: python -m benchmarks.step_loop"""

import time

import numpy as np

from orthostream.optim.score import Score
from orthostream.optim.sums import ScoreSums


def measure(events: int = 10_000, repeats: int = 500) -> float:
    """Newton steps with the sandwich's sums, on one core, in pieces of the size that a stream uses."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, events))
    score = Score((-x * (x.sum(axis=0) + rng.normal(size=events)))[None, None], (x[:, None] * x)[None, None])
    sums, rows = ScoreSums.start((1, 1, 4)), np.arange(events)
    sums.add(score, rows)
    start = time.perf_counter()
    for _ in range(repeats):
        sums.add(score, rows)
    return events * repeats / (time.perf_counter() - start)


if __name__ == "__main__":
    print(f"{measure() / 1e6:.1f}M steps/s")
