"""A small ReLU network with a linear skip and a head per group and target. It trains on through the stream."""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from orthostream.arrays import Array
from orthostream.nuisance.passes import (
    AVERAGE,
    BATCH,
    FIRST,
    SECOND,
    TILE_COLUMNS,
    WEIGHTS,
    affine,
    forward,
    train_pass,
)
from orthostream.nuisance.sample import Sample, widened
from orthostream.storage import stored

_START_SIZE = 0.2  # small first weights let the few directions that matter emerge before noise does
_FADED = 0.002  # an input this much weaker than the strongest is not worth computing with
_BATCHES_PER_LOOK, _MOST_LOOKS, _PATIENCE = 48, 20, 3


@stored
@dataclass
class Network:
    # Two hidden layers, the heads and the skip. Each holds its weights, Adam's moments and the weights' average.
    layers: list[Array]
    groups: int
    spread: Array  # per target, the size of what was left to learn at the start
    steps: int = 0

    @classmethod
    def start(cls, sample: Sample, linear: Array, salience: Array, rng: np.random.Generator) -> "Network":
        """Equal to the `linear` fit. The hidden layers first see each input in proportion to its `salience`."""
        heads, width = sample.groups * len(sample.y), 1 + len(sample.x)
        padded = -(-heads // TILE_COLUMNS) * TILE_COLUMNS
        shapes = (width, FIRST), (1 + FIRST, SECOND), (1 + SECOND, padded), (width, padded)
        first, second, last, skip = (np.zeros((4, *shape), np.float32) for shape in shapes)
        sizes = _START_SIZE * np.r_[0.5, salience / np.linalg.norm(salience)][:, None]
        first[[WEIGHTS, AVERAGE]] = rng.normal(0, sizes, shapes[0])
        second[[WEIGHTS, AVERAGE]] = rng.normal(0, FIRST**-0.5, shapes[1])
        spread: Array = np.ones(len(sample.y))
        if not sample.logistic:
            spread = np.sqrt(2 * sample.loss(sample.offset + sample.own(affine(linear, sample.x))))
        spread = np.maximum(spread, 1e-3).astype(np.float32)[:, None]
        skip[[WEIGHTS, AVERAGE], :, :heads] = (linear / spread).reshape(heads, -1).T
        return cls([first, second, last, skip], sample.groups, spread)

    @property
    def linear(self) -> Array:
        """The skip's coefficients, as groups × targets × (intercept and inputs)."""
        return self._heads(self.layers[3])

    def hidden_path(self, scale: Array | float = 1.0) -> tuple[list[Array], Array]:
        """For `forward`: the hidden layers and the heads, times `scale` per target; and the inputs still in use."""
        first, second = (layer[AVERAGE].T for layer in self.layers[:2])
        sizes = np.linalg.norm(first[:, 1:], axis=0)
        used = np.flatnonzero(sizes > _FADED * sizes.max())
        heads = (self._heads(self.layers[2]) * scale).reshape(-1, 1 + SECOND)
        return [first.take(np.r_[0, 1 + used], axis=1), second.copy(), heads], used

    def _heads(self, layer: Array) -> Array:
        targets = len(self.spread)
        return layer[AVERAGE].T[: self.groups * targets].reshape(self.groups, targets, -1) * self.spread

    def fit_of(self, sample: Sample) -> Array:
        heads = affine(self.linear, sample.x)
        layers, used = self.hidden_path()
        heads += forward(layers, sample.x, used).reshape(heads.shape)
        return sample.offset + sample.own(heads)

    def trained(self, training: Sample, held_out: Sample) -> "Network":
        """The best that this network becomes before held-out rows stop improving."""
        network, best = deepcopy(self), self
        passes = -(-_BATCHES_PER_LOOK * BATCH // len(training))
        lowest, stalled = np.inf, 0
        for _ in range(_MOST_LOOKS):
            loss = float(np.log(held_out.loss(network.fit_of(held_out)) + 1e-12).mean())
            stalled = 0 if loss < lowest - 1e-3 else stalled + 1
            if loss < lowest:
                lowest, best = loss, deepcopy(network)
            if stalled == _PATIENCE:
                break
            network.train(training, passes)
        return best

    def grown(self, width: int, at: int = 0, more: int = 0) -> "Network":
        """A copy that takes `width` inputs, and then `more` new ones after the first `at`."""
        first, second, last, skip = self.layers
        first, skip = (
            np.insert(widened(layer, 1 + width, 1), [1 + at] * more, 0, 1) for layer in (first, skip)
        )
        return replace(self, layers=[np.array(layer, order="C") for layer in (first, second, last, skip)])

    def train(self, sample: Sample, passes: int) -> None:
        scaled = replace(sample, y=sample.y / self.spread, offset=sample.offset / self.spread)
        for _ in range(passes if len(sample) >= BATCH else 0):
            self.steps = train_pass(self.layers, scaled, self.steps)
