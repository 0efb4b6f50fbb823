"""One step per event, for every model and optimizer.

θ is a set of blocks (say, an outcome and an arm), each of a few equations with a few coefficients. An event
brings each equation's gradient at a fixed anchor and its Jacobian there, so its gradient at θ is
`gradient + jacobian · (θ − anchor)`: exactly for a linear score, and to second order in a distance of
order 1/√n otherwise. The loop keeps θ as its `shift` from the anchor.
"""

from typing import Any

import numpy as np
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from orthostream.numerics.arrays import Array, kernel

SGD, AVERAGED, MOMENTUM, ADAM = range(4)
ITERATE, AVERAGE, _VELOCITY, _ENERGY, GAIN, UNIT = range(6)
_LARGEST = 1e140  # a gradient whose square could overflow is left out, and reported
_DIVERGED = 1e8  # standard deviations of one event's pull
_MOST_UNROLLED = 4  # coefficients to a block
Newton = tuple[Array, Array, Array, Array, Array, Array, Array]  # a tally's arrays, which `_run` names


@kernel()
def invert(matrix: Array, inverse: Array) -> int:
    """Gauss–Jordan elimination. Returns the rank; a column that earlier ones explain is left at zero."""
    size = len(matrix)
    work = np.zeros((size, 2 * size))
    scale = np.ones(size)
    for row in range(size):
        if matrix[row, row] != 0:
            scale[row] = abs(matrix[row, row]) ** -0.5
    for row in range(size):
        work[row, size + row] = 1
        for column in range(size):
            work[row, column] = matrix[row, column] * scale[row] * scale[column]
    rank = 0
    for pivot in range(size):
        height = work[pivot, pivot]
        usable = abs(height) > 1e-9
        rank += usable
        for column in range(2 * size):
            work[pivot, column] = work[pivot, column] / height if usable else 0.0
        for row in range(size):
            factor = work[row, pivot] if row != pivot else 0.0
            for column in range(2 * size):
                work[row, column] -= factor * work[pivot, column]
    for row in range(size):
        for column in range(size):
            inverse[row, column] = work[row, size + column] * scale[row] * scale[column]
    return rank


@kernel()
def invert_each(matrices: Array) -> tuple[Array, Array]:
    inverses, ranks = np.empty_like(matrices), np.empty(len(matrices), np.int64)
    for index in range(len(matrices)):
        ranks[index] = invert(matrices[index], inverses[index])
    return inverses, ranks


@kernel(forceinline=True, _nrt=False)
def _run(
    r: int | np.int64,
    q: int | np.int64,
    score: tuple[Array, Array],
    rows: Array,
    newton: Newton,
    clusters: tuple[Array, Array],
    walker: tuple[Array, Array, Array],
    at_anchor: bool,
    scratch: Array,
) -> int:
    """Step one block of `r` equations in `q` coefficients. Returns how many events it had to leave out."""
    gradient, jacobian = score
    shift, leftover, total, inverse, staleness, moments, heft = newton
    cluster_of, cluster_sums = clusters
    walk, clock, settings = walker
    before, after, move = scratch[0], scratch[1], scratch[2]
    left_out = 0
    for position in range(len(rows)):
        row = np.uint64(rows[position])
        size = 0.0
        for e in range(r):
            for k in range(q):
                value = gradient[e, k, row]
                for m in range(q):
                    value += jacobian[e, k, m, row] * shift[e, m]
                before[e * q + k] = value
                size += abs(value)
        if not size < _LARGEST:
            left_out += 1
            continue
        for e in range(r):
            # Newton's step size is the inverse of the sum of Jacobians. It is recomputed once that sum has
            # moved by a few percent; what a stale inverse misses stays in `leftover` for the next step.
            leverage = 0.0
            for k in range(q):
                leftover[e, k] += before[e * q + k]
                for m in range(q):
                    total[e, k, m] += jacobian[e, k, m, row]
                    leverage += inverse[e, m, k] * jacobian[e, k, m, row]
            if q == 1:
                inverse[e, 0, 0] = 1 / total[e, 0, 0] if total[e, 0, 0] != 0 else 0.0
            else:
                staleness[e] += abs(leverage)
                if staleness[e] > 0.05:
                    staleness[e] = 0.0 if invert(total[e], inverse[e]) == q else 0.05 - 1e-9
            for k in range(q):
                value = 0.0
                for m in range(q):
                    value += inverse[e, k, m] * leftover[e, m]
                move[k] = value
                shift[e, k] -= value
            for k in range(q):
                done = own = 0.0
                for m in range(q):
                    done += total[e, k, m] * move[m]
                    own += jacobian[e, k, m, row] * move[m]
                leftover[e, k] -= done
                after[e * q + k] = before[e * q + k] - own
                if at_anchor:
                    before[e * q + k] = after[e * q + k] = gradient[e, k, row]
        # The scores before and after the step multiply as in Welford's variance, so a poor start leaves no trace.
        if len(cluster_of):
            sums = cluster_sums[cluster_of[position]]
            for k in range(r * q):
                for m in range(r * q):
                    moments[k, m] += after[k] * (2 * sums[0, m] + after[m])
            for k in range(r * q):
                curvature = jacobian[k // q, k % q, k % q, row]
                heft[k // q, k % q] += curvature * (2 * sums[1, k] + curvature)
                sums[0, k] += after[k]
                sums[1, k] += curvature
        else:
            for k in range(r * q):
                heft[k // q, k % q] += min(jacobian[k // q, k % q, k % q, row] ** 2, _LARGEST**2)
                for m in range(r * q):
                    moments[k, m] += before[k] * after[m]
        if len(walk) and clock[0] >= 0:
            clock[0] += 1
            name, rate, decay, beta1, beta2 = settings[0], settings[1], settings[2], settings[3], settings[4]
            settled = clock[0] - 5 / rate  # averaging starts once the first iterate is forgotten
            if decay:
                rate *= (1 + rate * clock[0]) ** -decay
            if name == ADAM:
                clock[1] *= beta1
                clock[2] *= beta2
            for e in range(r):
                for k in range(q):
                    value = gradient[e, k, row]
                    for m in range(q):
                        value += jacobian[e, k, m, row] * walk[ITERATE, e, m]
                    move[k] = value * walk[GAIN, e, k]
                for k in range(q):
                    value = move[k]
                    if name == MOMENTUM:
                        value = walk[_VELOCITY, e, k] = beta1 * walk[_VELOCITY, e, k] + value
                    elif name == ADAM:
                        walk[_VELOCITY, e, k] += (1 - beta1) * (value - walk[_VELOCITY, e, k])
                        walk[_ENERGY, e, k] += (1 - beta2) * (value * value - walk[_ENERGY, e, k])
                        spread = np.sqrt(walk[_ENERGY, e, k] / (1 - clock[2])) + 1e-8
                        value = walk[_VELOCITY, e, k] / (1 - clock[1]) / spread
                    value = walk[ITERATE, e, k] - rate * value * walk[UNIT, e, k]
                    if abs(value - shift[e, k]) <= _DIVERGED * walk[UNIT, e, k]:
                        walk[ITERATE, e, k] = value
                        walk[AVERAGE, e, k] += (value - walk[AVERAGE, e, k]) / max(settled, 1.0)
                    else:
                        clock[0] = -1
    return left_out


@intrinsic  # type: ignore[untyped-decorator]
def _stack_room(_: Any) -> Any:
    def emit(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(types.float64), _MOST_UNROLLED**2)

    return types.CPointer(types.float64)(), emit


@kernel(forceinline=True, _nrt=False)
def _copy(source: Newton, target: Newton, r: int | np.int64, q: int | np.int64) -> None:
    shift, leftover, total, inverse, staleness, moments, heft = target
    for e in range(r):
        staleness[e] = source[4][e]
        for k in range(q):
            shift[e, k], leftover[e, k], heft[e, k] = source[0][e, k], source[1][e, k], source[6][e, k]
            for m in range(q):
                total[e, k, m], inverse[e, k, m] = source[2][e, k, m], source[3][e, k, m]
            for m in range(r * q):
                moments[e * q + k, m] = source[5][e * q + k, m]


@kernel(forceinline=True)
def _run_unrolled(
    r: int | np.int64,
    q: int | np.int64,
    score: tuple[Array, Array],
    rows: Array,
    newton: Newton,
    clusters: tuple[Array, Array],
    walker: tuple[Array, Array, Array],
    at_anchor: bool,
) -> int:
    """`_run` for constant sizes, on a copy of the state that nothing else can reach, and so stays in registers."""
    shift, leftover = carray(_stack_room(), (r, q)), carray(_stack_room(), (r, q))
    total, moments = carray(_stack_room(), (r, q, q)), carray(_stack_room(), (r * q, r * q))
    inverse, heft = carray(_stack_room(), (r, q, q)), carray(_stack_room(), (r, q))
    own = shift, leftover, total, inverse, carray(_stack_room(), (r,)), moments, heft
    _copy(newton, own, r, q)
    left_out = _run(r, q, score, rows, own, clusters, walker, at_anchor, carray(_stack_room(), (3, r * q)))
    _copy(own, newton, r, q)
    return left_out


@kernel()
def step(
    gradient: Array,
    jacobian: Array,
    rows: Array,
    newton: Newton,
    clusters: tuple[Array, Array],
    walker: tuple[Array, Array, Array],
    at_anchor: bool,
) -> int:
    """Step every block through `rows`. Blocks take their Jacobians in rotation, so they can share them."""
    blocks, r, q, _ = gradient.shape
    scratch = np.zeros((3, r * q))
    left_out = 0
    for b in range(blocks):
        score = gradient[b], jacobian[b % len(jacobian)]
        state = (
            newton[0][b],
            newton[1][b],
            newton[2][b],
            newton[3][b],
            newton[4][b],
            newton[5][b],
            newton[6][b],
        )
        sums = clusters[0], clusters[1][:, b]
        walk = walker[0][b], walker[1][b], walker[2]
        rest = score, rows, state, sums, walk, at_anchor
        # Constant sizes let the compiler unroll the commonest shapes.
        if r == 2 and q == 1:
            left_out += _run_unrolled(np.int64(2), np.int64(1), *rest)
        elif r == 1 and q == 1:
            left_out += _run_unrolled(np.int64(1), np.int64(1), *rest)
        elif r == 1 and q == 4:
            left_out += _run_unrolled(np.int64(1), np.int64(4), *rest)
        else:
            left_out += _run(r, q, *rest, scratch)
    return left_out
