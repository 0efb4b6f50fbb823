"""The network's compiled passes, forward and training, and the matrix product that they run on.

The product is compiled here rather than left to BLAS: at these sizes it is faster, and a row's result is
the same to the last bit in a batch of any size, which keeps estimates independent of packaging.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from orthostream.arrays import Array, kernel
from orthostream.nuisance.sample import Sample

_TILE_ROWS, TILE_COLUMNS = 4, 32
FIRST, SECOND = 64, 32  # the hidden layers' widths
BATCH = 128
WEIGHTS, _MOMENTUM, _VARIANCE, AVERAGE = range(4)
_RATE = 6e-3
_LAYER_RATES = (
    1.0,
    2.0,
    1.0,
    0.5,
)  # a slow skip leaves slopes to the hidden layers, and still takes up steps
_STEADY_STEPS = 1000  # the rate and the fading decay as powers of steps over this
_FADING = 5.0
_AVERAGED_SHARE = 0.15  # of all steps so far


@intrinsic  # type: ignore[untyped-decorator]
def _tile(_: Any, out: Any, left: Any, right: Any, row: Any, column: Any) -> Any:
    """out = left @ right for one tile, held in vector registers. Rows past the end repeat the last one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kinds = signature.args[:3]
        arrays = [context.make_array(k)(context, builder, a) for k, a in zip(kinds, arguments, strict=False)]
        first_row, first_column = arguments[3:]
        vector = ir.VectorType(ir.FloatType(), TILE_COLUMNS)
        lanes = ir.Constant(ir.VectorType(ir.IntType(32), TILE_COLUMNS), None)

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
    for column in range(0, out.shape[1], TILE_COLUMNS):
        for row in range(0, out.shape[0], _TILE_ROWS):
            _tile(out, left, right, row, column)


@kernel()
def _forward(layers: tuple[Array, ...], x: Array, used: Array, out: Array) -> None:
    """Each layer is outputs × (bias and inputs). All but the last are rectified."""
    width = max([max(layer.shape) for layer in layers]) + 1
    inputs, outputs = np.zeros((width, BATCH), np.float32), np.zeros((width, BATCH), np.float32)
    inputs[0] = outputs[0] = 1
    for start in range(0, x.shape[1], BATCH):
        size = min(BATCH, x.shape[1] - start)
        for place, feature in enumerate(used):
            source, target = x[feature, start : start + size], inputs[1 + place]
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


def forward(layers: list[Array], x: Array, used: Array | None = None) -> Array:
    """Heads × rows, from the `used` rows of `x`, or all. One layer is a plain affine map."""
    out = np.empty((len(layers[-1]), x.shape[1]), np.float32)
    used = np.arange(len(x)) if used is None else used
    _forward(tuple(np.ascontiguousarray(layer, np.float32) for layer in layers), x, used, out)
    return out


@kernel()
def _dense(inputs: Array, layer: Array, out: Array, floor: float) -> None:
    """A layer is (bias and inputs) × outputs here. A `floor` of 0 rectifies."""
    _multiply(out, inputs, layer[1:])
    for row in range(len(out)):
        for unit in range(out.shape[1]):
            out[row, unit] = max(out[row, unit] + layer[0, unit], np.float32(floor))


@kernel()
def _gradient(inputs: Array, error: Array, gradient: Array) -> None:
    gradient[0] = 0
    for row in range(len(error)):
        for unit in range(error.shape[1]):
            gradient[0, unit] += error[row, unit]
    _multiply(gradient[1:], inputs.T, error)


@kernel()
def _pass_back(error: Array, layer: Array, inputs: Array, input_error: Array) -> None:
    """The error at a layer's rectified inputs."""
    _multiply(input_error, error, np.ascontiguousarray(layer[1:, : error.shape[1]].T))
    active, errors = inputs.ravel(), input_error.ravel()
    for index in range(len(errors)):
        errors[index] = errors[index] if active[index] > 0 else np.float32(0)


@kernel()
def _adam(state: Array, gradient: Array, rate: float, pace: Array, averaging: float) -> None:
    """`pace` scales the rate, weight by weight."""
    single = np.float32
    weights, average, slopes = state[WEIGHTS].ravel(), state[AVERAGE].ravel(), gradient.ravel()
    momentum, variance = state[_MOMENTUM].ravel(), state[_VARIANCE].ravel()
    for index in range(len(slopes)):
        slope = slopes[index] + single(1e-12)  # keeps idle units' moments out of the slow denormal range
        momentum[index] += single(0.1) * (slope - momentum[index])
        variance[index] += single(0.01) * (slope * slope - variance[index])
    for index in range(len(slopes)):
        weights[index] -= (
            single(rate) * pace[index] * momentum[index] / (np.sqrt(variance[index]) + single(1e-4))
        )
    for index in range(len(slopes)):
        average[index] += single(averaging) * (weights[index] - average[index])


@kernel()
def _attend(weights: Array, fading: float, pace: Array) -> None:
    """Inputs that have earned little weight fade and learn slowly, rather than feed noise to every unit."""
    sizes = np.zeros(len(weights))
    for source in range(1, len(weights)):
        first = second = third = fourth = np.float32(1e-12)  # independent sums run side by side
        for unit in range(0, FIRST, 4):
            first += weights[source, unit] ** 2
            second += weights[source, unit + 1] ** 2
            third += weights[source, unit + 2] ** 2
            fourth += weights[source, unit + 3] ** 2
        sizes[source] = np.sqrt(first + second + third + fourth)
    largest = min(sizes.max(), 1.0)  # an input that sharpens a step grows huge, and must not starve the rest
    for source in range(1, len(weights)):
        share = min(2 * sizes[source] / largest, 1.0)
        own_pace = np.float32(max(share, 0.05))
        kept = np.float32(max(1 - fading * (1 - share) * own_pace / sizes[source], 0.5))
        for unit in range(FIRST):
            weights[source, unit] *= kept
        for unit in range(FIRST):
            pace[source * FIRST + unit] = own_pace


@kernel()
def _train(
    layers: tuple[Array, Array, Array, Array],
    rows: tuple[Array, Array, Array, Array, Array],
    heads: int,
    logistic: bool,
    schedule: Array,
) -> None:
    """One pass. `schedule` has a row per batch: the rate, the fading and the averaging weight."""
    first, second, last, skip = layers
    x, y, offset, weight, group = rows
    # Made one by one: numba forgets that the rows of an unpacked array are contiguous.
    hidden, top = np.empty((BATCH, FIRST), np.float32), np.empty((BATCH, SECOND), np.float32)
    hidden_error, top_error = np.empty_like(hidden), np.empty_like(top)
    error = np.empty((BATCH, last.shape[2]), np.float32)
    bent, straight = np.empty_like(error), np.empty_like(error)
    slopes = np.empty_like(first[0]), np.empty_like(second[0]), np.empty_like(last[0]), np.empty_like(skip[0])
    even = np.ones(max(first[0].size, second[0].size, last[0].size, skip[0].size), np.float32)
    pace = even.copy()
    for batch in range(len(schedule)):
        start = min(batch * BATCH, len(weight) - BATCH)
        inputs = x[:, start : start + BATCH].T
        _dense(inputs, first[WEIGHTS], hidden, 0.0)
        _dense(hidden, second[WEIGHTS], top, 0.0)
        _dense(top, last[WEIGHTS], bent, -1e30)
        _dense(inputs, skip[WEIGHTS], straight, -1e30)
        error.ravel()[:] = 0
        for target in range(len(y)):
            for row in range(BATCH):
                head = group[start + row] * len(y) + target
                fit = offset[target, start + row] + bent[row, head] + straight[row, head]
                if logistic:
                    fit = np.float32(1) / (np.float32(1) + np.exp(min(-fit, np.float32(30))))
                error[row, head] = (fit - y[target, start + row]) * weight[start + row]
        _pass_back(error[:, :heads], last[WEIGHTS], top, top_error)
        _pass_back(top_error[:, :SECOND], second[WEIGHTS], hidden, hidden_error)
        _gradient(inputs, hidden_error, slopes[0])
        _gradient(hidden, top_error, slopes[1])
        _gradient(top, error, slopes[2])
        _gradient(inputs, error, slopes[3])
        rate, fading, averaging = schedule[batch]
        _attend(first[WEIGHTS], fading, pace)
        for depth in range(4):
            _adam(
                layers[depth], slopes[depth], rate * _LAYER_RATES[depth], even if depth else pace, averaging
            )


def train_pass(layers: list[Array], sample: Sample, steps: int) -> int:
    """Go once through a sample of at least a batch, after `steps` earlier batches. Returns the new count."""
    counts = steps + 1 + np.arange(-(-len(sample) // BATCH))
    age = 1 + counts / _STEADY_STEPS
    rate = _RATE * age**-0.4 * np.minimum(counts / 10, 1)
    schedule = np.stack([rate, rate * _FADING * age**-0.3, 1 / (1 + _AVERAGED_SHARE * counts)], axis=1)
    first, second, last, skip = layers
    rows = sample.x, sample.y, sample.offset, sample.weight, sample.group
    _train((first, second, last, skip), rows, sample.groups * len(sample.y), sample.logistic, schedule)
    return int(counts[-1])


def affine(coefficients: Array, design: Array) -> Array:
    """Groups × targets × rows, from groups × targets × (intercept and design)."""
    groups, targets, width = coefficients.shape
    return forward([coefficients.reshape(-1, width)], design).reshape(groups, targets, -1)
