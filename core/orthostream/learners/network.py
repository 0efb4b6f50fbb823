"""A small ReLU network with a linear skip and a head per group and target. It trains on through the stream."""

from dataclasses import dataclass, replace

import numpy as np

from orthostream.learners.passes import AVERAGE, BATCH, MOMENTUM, WEIGHTS, Hidden, forward, train_pass
from orthostream.learners.sample import Sample, columns_of
from orthostream.numerics.arrays import Array, widened
from orthostream.storage import stored

FIRST, SECOND = 64, 32  # the hidden layers' widths
_START_SIZE = 0.2  # small first weights let the few directions that matter emerge before noise does
_FADED = 0.002  # an input this much weaker than the strongest is not worth computing with
_SILENT = 1e-6  # nor is a unit whose outgoing weights are all below this
_AT_REST = 1e-10  # the momentum of a unit that has not fired for about 200 batches
_PROBED_ROWS = 1_920
_BATCHES_PER_LOOK, _MOST_LOOKS, _PATIENCE = 48, 20, 3


@stored("network")
@dataclass
class Network:
    # Two hidden layers, the heads and the skip. Each holds its weights, Adam's moments and the weights'
    # average, as (bias and inputs) × outputs.
    layers: list[Array]
    groups: int
    spread: Array  # per target, the size of what was left to learn at the start
    steps: int = 0

    @classmethod
    def start(cls, sample: Sample, linear: Array, salience: Array, rng: np.random.Generator) -> "Network":
        """Equal to the `linear` fit. The hidden layers first see each input in proportion to its `salience`."""
        heads, width = sample.groups * len(sample.y), 1 + len(sample.products) + len(sample.x)
        shapes = (width, FIRST), (1 + FIRST, SECOND), (1 + SECOND, heads), (width, heads)
        first, second, last, skip = (np.zeros((4, *shape), np.float32) for shape in shapes)
        sizes = _START_SIZE * np.r_[0.5, salience / np.linalg.norm(salience)][:, None]
        first[[WEIGHTS, AVERAGE]] = rng.normal(0, sizes, shapes[0])
        second[[WEIGHTS, AVERAGE]] = rng.normal(0, FIRST**-0.5, shapes[1])
        spread: Array = np.ones(len(sample.y))
        if not sample.logistic:
            spread = np.sqrt(
                2 * sample.loss(sample.offset + sample.own(forward(linear, sample.x, sample.products)))
            )
        spread = np.maximum(spread, 1e-3).astype(np.float32)[:, None]
        skip[[WEIGHTS, AVERAGE]] = (linear / spread).reshape(heads, -1).T
        return cls([first, second, last, skip], sample.groups, spread)

    @property
    def linear(self) -> Array:
        """The skip's coefficients, as groups × targets × (intercept and inputs)."""
        return self._heads(self.layers[3])

    def hidden_path(self, scale: Array | float = 1.0) -> Hidden:
        """With its heads times `scale` per target, and without faded inputs or units that nothing listens to."""
        first, second, last = (layer[AVERAGE].T for layer in self.layers[:3])
        heads = (self._heads(self.layers[2]) * scale).reshape(-1, 1 + SECOND)
        top = np.flatnonzero((np.abs(last[:, 1:]) > _SILENT).any(axis=0))
        hidden = np.flatnonzero((np.abs(second[top, 1:]) > _SILENT).any(axis=0))
        sizes = np.linalg.norm(first[hidden, 1:], axis=0)
        used = np.flatnonzero(sizes > _FADED * sizes.max())
        layers = (
            first[hidden][:, _with_bias(used)],
            second[top][:, _with_bias(hidden)],
            heads[:, _with_bias(top)],
        )
        return Hidden._make([*(np.ascontiguousarray(layer, np.float32) for layer in layers), used])

    def _heads(self, layer: Array) -> Array:
        targets = len(self.spread)
        return layer[AVERAGE].T[: self.groups * targets].reshape(self.groups, targets, -1) * self.spread

    def fit_of(self, sample: Sample) -> Array:
        return sample.offset + sample.own(forward(self.linear, sample.x, sample.products, self.hidden_path()))

    def trained(self, training: Sample, held_out: Sample) -> "Network":
        """The best that this network becomes before held-out rows stop improving."""
        network, best = self._copy(), self
        passes = -(-_BATCHES_PER_LOOK * BATCH // len(training))
        lowest, stalled = np.inf, 0
        for _ in range(_MOST_LOOKS):
            loss = float(np.log(held_out.loss(network.fit_of(held_out)) + 1e-12).mean())
            stalled = 0 if loss < lowest - 1e-3 else stalled + 1
            if loss < lowest:
                lowest, best = loss, network._copy()
            if stalled == _PATIENCE:
                break
            network.train(training, passes)
        return best

    def _copy(self) -> "Network":
        return replace(self, layers=[layer.copy() for layer in self.layers])

    def grown(self, width: int, at: int = 0, more: int = 0) -> "Network":
        """A copy that takes `width` inputs, and then `more` new ones after the first `at`."""
        first, second, last, skip = self.layers
        first, skip = (
            np.insert(widened(layer, 1 + width, 1), [1 + at] * more, 0, 1) for layer in (first, skip)
        )
        return replace(self, layers=[np.array(layer, order="C") for layer in (first, second, last, skip)])

    def train(self, sample: Sample, passes: int, sparing: bool = False) -> None:
        """If `sparing`, and there are rows enough to tell, idle units sit out: they would learn nothing."""
        if len(sample) < BATCH:
            return
        sparing = sparing and len(sample) >= _PROBED_ROWS
        hidden, top = self._silence_idle(sample) if sparing else (np.arange(FIRST), np.arange(SECOND))
        inputs, heads = np.arange(self.layers[0].shape[1]), np.arange(self.groups * len(self.spread))
        wiring = (inputs, hidden), (_with_bias(hidden), top), (_with_bias(top), heads), (inputs, heads)
        places = [(slice(None), sources, units[:, None]) for sources, units in wiring]
        working = [np.ascontiguousarray(layer[at]) for layer, at in zip(self.layers, places, strict=True)]
        scaled = replace(sample, y=sample.y / self.spread, offset=sample.offset / self.spread)
        for _ in range(passes):
            self.steps = train_pass(working, scaled, self.steps)
        for layer, at, trained in zip(self.layers, places, working, strict=True):
            layer[at] = trained

    def _silence_idle(self, sample: Sample) -> tuple[Array, Array]:
        """Cut the outputs of units that have fired neither in recent training nor on these rows; return the others.

        Most fall idle as training goes on. One that later rows wake again starts with no say.
        """
        fires = [np.abs(layer[MOMENTUM, 0]) > _AT_REST for layer in self.layers[:2]]
        x, (first, second) = columns_of(sample.x, slice(_PROBED_ROWS)), self.layers[:2]
        for version in (WEIGHTS, AVERAGE):
            hidden = forward(first[version].T, x, sample.products)
            fires[0] |= hidden.max(axis=1) > 0
            fires[1] |= forward(second[version].T, np.maximum(hidden, 0, out=hidden)).max(axis=1) > 0
        for following, fired in zip(self.layers[1:], fires, strict=False):
            following[:, 1 + np.flatnonzero(~fired)] = 0
        return np.flatnonzero(fires[0]), np.flatnonzero(fires[1])


def _with_bias(units: Array) -> Array:
    """The places of a layer's bias and of its weights on `units`."""
    return np.concatenate([[0], 1 + units])
