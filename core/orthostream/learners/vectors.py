"""Emitting LLVM vector instructions for matrix products.

numba's cache does not notice an edit here: touch passes.py after one.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

# The floats in a vector register of the processor that numba compiles for, which its cache is keyed by.
LANES = 16 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 8


class Product:
    """Emits vector instructions on an intrinsic's first three arguments, which are matrices."""

    OUT, LEFT, RIGHT = range(3)

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any, lanes: int) -> None:
        self._context, self._builder, self._kinds = context, builder, signature.args[:3]
        pairs = zip(self._kinds, arguments, strict=False)
        self._arrays = [context.make_array(kind)(context, builder, array) for kind, array in pairs]
        self.vector = ir.VectorType(ir.FloatType(), lanes)

    def shape(self, matrix: int) -> Any:
        return cgutils.unpack_tuple(self._builder, self._arrays[matrix].shape)

    def rows(self, matrix: int, first: Any, count: int) -> list[Any]:
        """Rows past the end repeat the last one, so that a matrix may have any height."""
        builder = self._builder
        last = builder.sub(self.shape(matrix)[0], first.type(1))
        rows = [builder.add(first, first.type(step)) for step in range(count)]
        return [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]

    def cell(self, matrix: int, *index: Any) -> Any:
        kind, array = self._kinds[matrix], self._arrays[matrix]
        return cgutils.get_item_pointer(self._context, self._builder, kind, array, index)

    def strip(self, matrix: int, *index: Any) -> Any:
        return self._builder.bitcast(self.cell(matrix, *index), self.vector.as_pointer())

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self._builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))

    def spread(self, number: Any) -> Any:
        first = self._builder.insert_element(self.vector(None), number, ir.IntType(32)(0))
        return self.shuffle(first, first, [0] * self.vector.count)

    def new_sum(self) -> Any:
        return cgutils.alloca_once_value(self._builder, self.vector(None))

    def add_product(self, total: Any, first: Any, second: Any) -> None:
        builder = self._builder
        term = builder.fmul(first, second, flags=["contract"])
        builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
