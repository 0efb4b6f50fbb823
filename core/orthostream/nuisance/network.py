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
def _adam(state: Array, gradient: Array, rate: float, decay: float, averaging: float) -> None:
    one = np.float32
    weights, momentum = state[_WEIGHTS].ravel(), state[_MOMENTUM].ravel()
    variance, average = state[_VARIANCE].ravel(), state[_AVERAGE].ravel()
    slopes = gradient.ravel()
    for index in range(len(slopes)):
        slope = slopes[index] + one(1e-12)  # keeps idle units' moments out of the slow denormal range
        momentum[index] += one(0.1) * (slope - momentum[index])
        variance[index] += one(0.01) * (slope * slope - variance[index])
    for index in range(len(slopes)):
        step = momentum[index] / (np.sqrt(variance[index]) + one(1e-4))
        weights[index] -= one(rate) * step + one(decay) * weights[index]
        average[index] += one(averaging) * (weights[index] - average[index])


@kernel(fastmath=True)
def _train(
    layers: tuple[Array, Array, Array],
    rows: tuple[Array, Array, Array, Array, Array],
    logistic: bool,
    schedule: Array,
) -> None:
    """One pass. `schedule` has a row per batch: the rate, the weight decay and the averaging weight."""
    first, second, last = layers
    x, y, offset, weight, group = rows
    inputs = np.empty((_BATCH, len(x)), np.float32)
    hidden, hidden_error = np.empty((2, _BATCH, _FIRST), np.float32)
    top, top_error = np.empty((2, _BATCH, _SECOND), np.float32)
    backwards = np.empty((_SECOND, _FIRST), np.float32)
    slopes = np.empty_like(first[0]), np.empty_like(second[0]), np.empty_like(last[0])
    heads, head_slopes = last[_WEIGHTS], slopes[2]
    for batch in range(len(schedule)):
        start = min(batch * _BATCH, len(weight) - _BATCH)
        for feature in range(len(x)):
            for row in range(_BATCH):
                inputs[row, feature] = x[feature, start + row]
        _dense(inputs, first[_WEIGHTS], hidden)
        _dense(hidden, second[_WEIGHTS], top)
        top_error[:] = 0
        head_slopes[:] = 0
        for row in range(_BATCH):
            for target in range(len(y)):
                head = np.uint64(group[start + row] * len(y) + target)
                fit = offset[target, start + row] + heads[head, 0]
                for unit in range(_SECOND):
                    fit += heads[head, 1 + unit] * top[row, unit]
                if logistic:
                    fit = np.float32(1) / (np.float32(1) + np.exp(min(-fit, np.float32(30))))
                error = (fit - y[target, start + row]) * weight[start + row]
                head_slopes[head, 0] += error
                for unit in range(_SECOND):
                    head_slopes[head, 1 + unit] += error * top[row, unit]
                for unit in range(_SECOND):
                    top_error[row, unit] += error * heads[head, 1 + unit]
        _dense_gradient(hidden.T, top, top_error, slopes[1])
        for unit in range(_SECOND):
            for source in range(_FIRST):
                backwards[unit, source] = second[_WEIGHTS, 1 + source, unit]
        _multiply(hidden_error, top_error, backwards)
        _dense_gradient(inputs.T, hidden, hidden_error, slopes[0])
        for depth in range(3):
            _adam(layers[depth], slopes[depth], schedule[batch, 0], schedule[batch, 1], schedule[batch, 2])


TUNE = dict(rate=4e-3, decay=0.1, slow=1000, power=0.4, horizon=0.15, patience=3, dpow=0.5)


@stored
@dataclass
class Network:
    """It starts at zero, so it only ever adds to the sample's offset."""

    layers: list[Array]  # each holds its weights, Adam's two moments and the weights' running average
    spread: Array  # per target, the size of what was left to learn at the start
    steps: int = 0

    @classmethod
    def fit(cls, sample: Sample, rng: np.random.Generator) -> "Network":
        """Train until held-out rows stop improving."""
        training, held_out = sample.split()
        network = best = cls._start(sample, rng)
        epochs = -(-32 * _BATCH // len(training))
        lowest, stalled = np.inf, 0
        for _ in range(30):
            fit = held_out.offset + held_out.own(network.predict(held_out.x))
            loss = float(np.log(held_out.loss(fit) + 1e-12).sum())
            stalled = 0 if loss < lowest - 1e-3 else stalled + 1
            if loss < lowest:
                lowest, best = loss, deepcopy(network)
            if stalled == TUNE["patience"]:
                break
            for _ in range(epochs):
                network._pass(training)
        return best

    @classmethod
    def _start(cls, sample: Sample, rng: np.random.Generator) -> "Network":
        shapes = (
            (1 + len(sample.x), _FIRST),
            (1 + _FIRST, _SECOND),
            (sample.groups * len(sample.y), 1 + _SECOND),
        )
        layers = [np.zeros((4, *shape), np.float32) for shape in shapes]
        for layer in layers[:2]:
            layer[[_WEIGHTS, _AVERAGE]] = rng.normal(0, layer.shape[1] ** -0.5, layer.shape[1:])
        spread = np.ones(len(sample.y)) if sample.logistic else np.sqrt(2 * sample.loss(sample.offset))
        return cls(layers, np.maximum(spread, 1e-3).astype(np.float32)[:, None])

    def predict(self, x: Array) -> Array:
        first, second, last = (layer[_AVERAGE] for layer in self.layers)
        heads = forward([first.T, second.T, last], x)
        return heads.reshape(-1, len(self.spread), x.shape[1]) * self.spread

    def continued(self, sample: Sample, passes: int) -> "Network":
        first, *others = self.layers
        layers = [widened(first, 1 + len(sample.x), axis=1), *(layer.copy() for layer in others)]
        network = Network(layers, self.spread, self.steps)
        for _ in range(passes if len(sample) >= _BATCH else 0):
            network._pass(sample)
        return network

    def _pass(self, sample: Sample) -> None:
        steps = self.steps + 1 + np.arange(-(-len(sample) // _BATCH))
        self.steps = int(steps[-1])
        age = 1 + steps / TUNE["slow"]
        rate = TUNE["rate"] * age ** -TUNE["power"] * np.minimum(steps / 10, 1)
        schedule = np.stack(
            [rate, rate * TUNE["decay"] * age ** -TUNE["dpow"], 1 / (1 + TUNE["horizon"] * steps)], axis=1
        )
        rows = sample.x, sample.y / self.spread, sample.offset / self.spread, sample.weight, sample.group
        first, second, last = self.layers
        _train((first, second, last), rows, sample.logistic, schedule)
