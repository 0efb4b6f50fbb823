"""A small ReLU network that trains on through the stream, and the matrix product that it runs on.

The product is compiled here rather than left to BLAS: at these sizes it is faster, and a row's result is
the same to the last bit in a batch of any size, which keeps estimates independent of packaging.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from orthostream.arrays import Array, kernel
from orthostream.nuisance.sample import Sample, widened
from orthostream.storage import stored

_TILE_ROWS, _TILE_COLUMNS = 4, 32
_FIRST, _SECOND = 64, 32  # the hidden layers' widths
_BATCH = 128
_WEIGHTS, _MOMENTUM, _VARIANCE, _AVERAGE = range(4)


@intrinsic  # type: ignore[untyped-decorator]
def _tile(_: Any, out: Any, left: Any, right: Any, row: Any, column: Any) -> Any:
    """out = left @ right for one tile, held in vector registers. Rows past the end repeat the last one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kinds = signature.args[:3]
        arrays = [context.make_array(k)(context, builder, a) for k, a in zip(kinds, arguments, strict=False)]
        first_row, first_column = arguments[3:]
        vector = ir.VectorType(ir.FloatType(), _TILE_COLUMNS)
        lanes = ir.Constant(ir.VectorType(ir.IntType(32), _TILE_COLUMNS), None)

        def address(which: int, *index: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, kinds[which], arrays[which], index)

        height, depth = cgutils.unpack_tuple(builder, arrays[1].shape)
        last = builder.sub(height, height.type(1))
        rows = [builder.add(first_row, height.type(step)) for step in range(_TILE_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
        with cgutils.for_range(builder, depth) as loop:
            strip = builder.bitcast(address(2, loop.index, first_column), vector.as_pointer())
            strip = builder.load(strip, align=4)
            for row, total in zip(rows, sums, strict=True):
                factor = builder.load(address(1, row, loop.index))
                factor = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
                term = builder.fmul(builder.shuffle_vector(factor, factor, lanes), strip, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for row, total in zip(rows, sums, strict=True):
            target = builder.bitcast(address(0, row, first_column), vector.as_pointer())
            builder.store(builder.load(total), target, align=4)

    return types.void(out, left, right, types.intp, types.intp), emit


@kernel()
def _multiply(out: Array, left: Array, right: Array) -> None:
    """`out` and `right` are C-ordered, and a whole number of tiles wide."""
    for column in range(0, out.shape[1], _TILE_COLUMNS):
        for row in range(0, out.shape[0], _TILE_ROWS):
            _tile(out, left, right, row, column)


@kernel()
def _forward(layers: tuple[Array, ...], x: Array, out: Array) -> None:
    """Each layer is outputs × (bias and inputs). All but the last are rectified."""
    width = max([max(layer.shape) for layer in layers]) + 1
    inputs, outputs = np.zeros((width, _BATCH), np.float32), np.zeros((width, _BATCH), np.float32)
    inputs[0] = outputs[0] = 1
    for start in range(0, x.shape[1], _BATCH):
        size = min(_BATCH, x.shape[1] - start)
        for feature in range(len(x)):
            source, target = x[feature, start : start + size], inputs[1 + feature]
            for row in range(size):
                target[row] = source[row]
        for depth, layer in enumerate(layers):
            _multiply(outputs[1 : 1 + len(layer)], layer, inputs)
            if depth < len(layers) - 1:
                _rectify(outputs[1 : 1 + len(layer)].ravel())
            inputs, outputs = outputs, inputs
        for head in range(len(out)):
            source, target = inputs[1 + head], out[head, start : start + size]
            for row in range(size):
                target[row] = source[row]


@kernel()
def _rectify(values: Array) -> None:
    for index in range(len(values)):
        values[index] = max(values[index], np.float32(0))


def forward(layers: list[Array], x: Array) -> Array:
    """Heads × rows. One layer is a plain affine map."""
    out = np.empty((len(layers[-1]), x.shape[1]), np.float32)
    _forward(tuple(np.ascontiguousarray(layer, np.float32) for layer in layers), x, out)
    return out


@kernel(fastmath=True)
def _dense(inputs: Array, layer: Array, out: Array) -> None:
    _multiply(out, inputs, layer[1:])
    for row in range(len(out)):
        for unit in range(out.shape[1]):
            out[row, unit] = max(out[row, unit] + layer[0, unit], np.float32(0))


@kernel(fastmath=True)
def _dense_gradient(transposed_inputs: Array, out: Array, error: Array, gradient: Array) -> None:
    gradient[0] = 0
    for row in range(len(out)):
        for unit in range(out.shape[1]):
            error[row, unit] *= out[row, unit] > 0
            gradient[0, unit] += error[row, unit]
    _multiply(gradient[1:], transposed_inputs, error)


@kernel(fastmath=True)
def _adam(state: Array, gradient: Array, rate: float, pace: Array, decay: float, averaging: float) -> None:
    """`pace` scales the rate, row by row."""
    one = np.float32
    for row in range(len(gradient)):
        weights, average, slopes = state[_WEIGHTS, row], state[_AVERAGE, row], gradient[row]
        momentum, variance = state[_MOMENTUM, row], state[_VARIANCE, row]
        for index in range(len(slopes)):
            slope = slopes[index] + one(1e-12)  # keeps idle units' moments out of the slow denormal range
            momentum[index] += one(0.1) * (slope - momentum[index])
            variance[index] += one(0.01) * (slope * slope - variance[index])
        size = one(rate * pace[row])
        for index in range(len(slopes)):
            weights[index] -= (
                size * momentum[index] / (np.sqrt(variance[index]) + one(1e-4)) + one(decay) * weights[index]
            )
        for index in range(len(slopes)):
            average[index] += one(averaging) * (weights[index] - average[index])


@kernel(fastmath=True)
def _attend(weights: Array, slopes: Array, fading: float, power: float, pace: Array) -> None:
    """Inputs that have earned little weight fade and learn slowly, rather than feed noise to every unit."""
    sizes = np.zeros(len(weights))
    for feature in range(1, len(weights)):
        square = np.float32(1e-12)
        for unit in range(_FIRST):
            square += weights[feature, unit] ** 2
        sizes[feature] = np.sqrt(square)
    largest = sizes.max()
    for feature in range(1, len(weights)):
        share = min(2 * sizes[feature] / largest, 1.0)
        pace[feature] = max(share, 0.05) ** power
        kept = np.float32(max(1 - fading * (1 - share) * pace[feature] / sizes[feature], 0.5))
        for unit in range(_FIRST):
            weights[feature, unit] *= kept


@kernel(fastmath=True)
def _train(
    layers: tuple[Array, Array, Array, Array],
    rows: tuple[Array, Array, Array, Array, Array],
    logistic: bool,
    schedule: Array,
) -> None:
    """One pass. `schedule` has a row per batch: the rate, the weight decay, the fading and the averaging."""
    first, second, last, skip = layers
    design, y, offset, weight, group = rows
    width, features = len(design), first.shape[1] - 1
    inputs = np.empty((_BATCH, width), np.float32)
    hidden, hidden_error = np.empty((2, _BATCH, _FIRST), np.float32)
    top, top_error = np.empty((2, _BATCH, _SECOND), np.float32)
    backwards = np.empty((_SECOND, _FIRST), np.float32)
    slopes = np.empty_like(first[0]), np.empty_like(second[0]), np.empty_like(last[0]), np.empty_like(skip[0])
    heads, head_slopes, direct, direct_slopes = last[_WEIGHTS], slopes[2], skip[_WEIGHTS], slopes[3]
    pace, even = np.ones((2, max(features + 1, _FIRST + 1, len(heads))))
    for batch in range(len(schedule)):
        start = min(batch * _BATCH, len(weight) - _BATCH)
        for column in range(width):
            values = design[column, start:]
            for row in range(_BATCH):
                inputs[row, column] = values[row]
        x = inputs[:, width - features :]
        _dense(x, first[_WEIGHTS], hidden)
        _dense(hidden, second[_WEIGHTS], top)
        top_error[:] = 0
        head_slopes[:] = 0
        direct_slopes[:] = 0
        for row in range(_BATCH):
            for target in range(len(y)):
                head = np.uint64(group[start + row] * len(y) + target)
                fit = offset[target, start + row] + direct[head, 0]
                for unit in range(_SECOND):
                    fit += heads[head, unit] * top[row, unit]
                for column in range(width):
                    fit += direct[head, 1 + column] * inputs[row, column]
                if logistic:
                    fit = np.float32(1) / (np.float32(1) + np.exp(min(-fit, np.float32(30))))
                error = (fit - y[target, start + row]) * weight[start + row]
                direct_slopes[head, 0] += error
                for column in range(width):
                    direct_slopes[head, 1 + column] += error * inputs[row, column]
                for unit in range(_SECOND):
                    head_slopes[head, unit] += error * top[row, unit]
                for unit in range(_SECOND):
                    top_error[row, unit] += error * heads[head, unit]
        _dense_gradient(hidden.T, top, top_error, slopes[1])
        for unit in range(_SECOND):
            for source in range(_FIRST):
                backwards[unit, source] = second[_WEIGHTS, 1 + source, unit]
        _multiply(hidden_error, top_error, backwards)
        _dense_gradient(x.T, hidden, hidden_error, slopes[0])
        rate, decay, fading, averaging, power, r1, r2, r3, r4 = schedule[batch]
        _attend(first[_WEIGHTS], slopes[0], fading, power, pace)
        _adam(first, slopes[0], rate * r1, pace, decay, averaging)
        _adam(second, slopes[1], rate * r2, even, decay, averaging)
        _adam(last, slopes[2], rate * r3, even, decay, averaging)
        _adam(skip, slopes[3], rate * r4, even, 0.0, averaging)


TUNE = dict(
    att=1,
    r1=1,
    r2=1,
    r3=1,
    r4=1,
    init=1,
    rate=6e-3,
    decay=0.0,
    slow=1000,
    power=0.4,
    horizon=0.15,
    patience=3,
    dpow=0.5,
    fade=0.3,
    fpow=0.3,
    dull=0.2,
)


@stored
@dataclass
class Network:
    """Two hidden layers on the features, and a linear skip on a design: some terms, then those features.

    A sample's `x` is that design here.
    """

    layers: list[Array]  # each holds its weights, Adam's two moments and the weights' running average
    spread: Array  # per target, the size of what was left to learn at the start
    steps: int = 0

    @classmethod
    def start(cls, sample: Sample, linear: Array, salience: Array, rng: np.random.Generator) -> "Network":
        """Equal to the `linear` fit. The hidden layer sees each feature in proportion to its `salience`."""
        heads = sample.groups * len(sample.y)
        shapes = (
            (1 + len(salience), _FIRST),
            (1 + _FIRST, _SECOND),
            (heads, _SECOND),
            (heads, 1 + len(sample.x)),
        )
        first, second, last, skip = (np.zeros((4, *shape), np.float32) for shape in shapes)
        sizes = np.r_[0.5, salience / np.linalg.norm(salience)][:, None]
        first[[_WEIGHTS, _AVERAGE]] = rng.normal(0, sizes * TUNE["init"], shapes[0])
        second[[_WEIGHTS, _AVERAGE]] = rng.normal(0, _FIRST**-0.5, shapes[1])
        spread = np.ones(len(sample.y))
        if not sample.logistic:
            spread = np.sqrt(2 * sample.loss(sample.offset + sample.own(affine(linear, sample.x))))
        spread = np.maximum(spread, 1e-3).astype(np.float32)[:, None]
        skip[[_WEIGHTS, _AVERAGE]] = (linear / spread).reshape(heads, -1)
        return cls([first, second, last, skip], spread)

    @property
    def linear(self) -> Array:
        """The skip's coefficients, as groups × targets × (intercept and design)."""
        skip = self.layers[3][_AVERAGE]
        return skip.reshape(-1, len(self.spread), skip.shape[1]) * self.spread

    def nonlinear(self, x: Array) -> Array:
        first, second, last = (layer[_AVERAGE] for layer in self.layers[:3])
        heads = forward([first.T, second.T, np.pad(last, [(0, 0), (1, 0)])], x)
        return heads.reshape(-1, len(self.spread), x.shape[1]) * self.spread

    def fit_of(self, sample: Sample) -> Array:
        features = sample.x[1 - self.layers[0].shape[1] :]
        return sample.offset + sample.own(affine(self.linear, sample.x) + self.nonlinear(features))

    def trained(self, training: Sample, held_out: Sample) -> "Network":
        """The best that this network becomes before held-out rows stop improving."""
        network, best = deepcopy(self), self
        passes = -(-32 * _BATCH // len(training))
        lowest, stalled = np.inf, 0
        for _ in range(30):
            loss = float(np.log(held_out.loss(network.fit_of(held_out)) + 1e-12).sum())
            stalled = 0 if loss < lowest - 1e-3 else stalled + 1
            if loss < lowest:
                lowest, best = loss, deepcopy(network)
            if stalled == TUNE["patience"]:
                break
            network.train(training, passes)
        return best

    def grown(self, features: int, at: int, terms: int) -> "Network":
        """A copy with room for `features` features, and for `terms` more terms after the first `at`."""
        first, second, last, skip = self.layers
        skip = widened(skip, skip.shape[2] + 1 + features - first.shape[1])
        skip = np.insert(skip, [1 + at] * terms, 0, axis=2)
        return Network(
            [widened(first, 1 + features, axis=1), second.copy(), last.copy(), skip], self.spread, self.steps
        )

    def train(self, sample: Sample, passes: int) -> None:
        rows = sample.x, sample.y / self.spread, sample.offset / self.spread, sample.weight, sample.group
        first, second, last, skip = self.layers
        for _ in range(passes if len(sample) >= _BATCH else 0):
            steps = self.steps + 1 + np.arange(-(-len(sample) // _BATCH))
            self.steps = int(steps[-1])
            age = 1 + steps / TUNE["slow"]
            rate = TUNE["rate"] * age ** -TUNE["power"] * np.minimum(steps / 10, 1)
            decay, fading = (
                rate * TUNE["decay"] * age ** -TUNE["dpow"],
                rate * TUNE["fade"] * age ** -TUNE["fpow"],
            )
            schedule = np.stack(
                [
                    rate,
                    decay,
                    fading,
                    1 / (1 + TUNE["horizon"] * steps),
                    *(0 * rate + TUNE[k] for k in ("att", "r1", "r2", "r3", "r4")),
                ],
                axis=1,
            )
            _train((first, second, last, skip), rows, sample.logistic, schedule)


def affine(coefficients: Array, design: Array) -> Array:
    """Groups × targets × rows, from groups × targets × (intercept and design)."""
    groups, targets, width = coefficients.shape
    return forward([coefficients.reshape(-1, width)], design).reshape(groups, targets, -1)
