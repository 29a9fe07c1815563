"""Float64 values and arithmetic inside programs whose working precision is float32.

Without `jax_enable_x64`, JAX narrows 64-bit arrays at every `jit`, and its transformation rules
narrow 64-bit operations. So values are passed as pairs of 32-bit words, and the arithmetic runs
inside a primitive that those rules do not enter.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jaxstat._core.numerics.double_word import (
    DoubleWord,
    allocate_aligned,
    get_tiles,
    should_transfer_first,
    split_float64,
    transfer_raw,
)
from jaxstat._core.pytree import pytree
from jaxstat._core.tracing import get_float_dtype

_WORD_PAIR = np.dtype([("lower", "<u4"), ("upper", "<u4")])


def _evaluate(*arrays: Array, jaxpr: ClosedJaxpr) -> list[Array]:
    with jax.enable_x64():
        return jaxpr_as_fun(jaxpr)(*arrays)


def _lower(context: mlir.LoweringRuleContext, *values: object, jaxpr: ClosedJaxpr) -> Sequence:
    with jax.enable_x64():
        return mlir.lower_fun(jaxpr_as_fun(jaxpr), multiple_results=True)(context, *values)


_primitive = Primitive("call_with_x64")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_primitive, _lower)


def call_with_x64[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` as under `jax_enable_x64`, inside any transformation. It has no derivative.

    Its arguments and results must have the caller's dtypes, and it must not close over tracers.
    """

    @jax.custom_batching.custom_vmap
    def call(*arguments: object) -> Result:
        with jax.enable_x64():
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _primitive.bind(*jax.tree.leaves(arguments), jaxpr=jaxpr)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    @call.def_vmap
    def call_batched(size: int, is_batched: list, *arguments: object) -> tuple[Result, object]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        results = call_with_x64(jax.vmap(function, axes), *arguments)
        return results, jax.tree.map(lambda _: True, results)

    return call(*lax.stop_gradient(arguments))


@pytree
class Float64Bits:
    """Float64 values as the two halves of their bit patterns."""

    upper: Array
    lower: Array
    remainder: Array | None
    """What float64 rounds away from integers above 2⁵³, or None if there are none."""

    @classmethod
    def encode(cls, values: Array, remainder: Array | None = None) -> "Float64Bits":
        """Split float64 values. It must run under `jax.enable_x64`."""
        bits = lax.bitcast_convert_type(values, np.uint64)
        return cls((bits >> 32).astype(np.uint32), bits.astype(np.uint32), remainder)

    def decode(self) -> Array:
        """Return the values without `remainder`. It must run under `jax.enable_x64`."""
        bits = self.upper.astype(np.uint64) << 32 | self.lower.astype(np.uint64)
        return lax.bitcast_convert_type(bits, np.float64)

    def get_remainder(self) -> Array:
        """Return `remainder`, or zeros."""
        return jnp.zeros(self.upper.shape, np.float32) if self.remainder is None else self.remainder


@pytree
class ExactDoubleWord(DoubleWord):
    """A `DoubleWord` that also stores the float64 or int64 values that it was rounded from."""

    bits: Float64Bits

    @classmethod
    def from_host(
        cls, values: np.ndarray, remainder: np.ndarray | None, has_low: bool
    ) -> "ExactDoubleWord":
        """Transfer float64 `values`. Without `has_low`, `low` is None, which saves a pass."""
        dtype = get_float_dtype()
        if should_transfer_first(values):
            with jax.enable_x64():
                return _split_on_device(transfer_raw(values), remainder, dtype, has_low)
        high = allocate_aligned(values.shape, dtype)
        low = allocate_aligned(values.shape, dtype) if has_low else None
        upper, lower = (allocate_aligned(values.shape, np.dtype(np.uint32)) for _ in range(2))
        pairs = values.view(_WORD_PAIR)
        with np.errstate(over="ignore", invalid="ignore"):  # Values may exceed float32's range.
            for tile in get_tiles(values):
                high[tile] = values[tile]
                upper[tile], lower[tile] = pairs["upper"][tile], pairs["lower"][tile]
                if low is not None:
                    low[tile] = values[tile] - high[tile]
        high, low, *words = jax.device_put((high, low, upper, lower, remainder))
        return cls(high, low, Float64Bits(*words))


@functools.partial(jax.jit, static_argnames=("dtype", "has_low"))
def _split_on_device(
    values: Array, remainder: Array | None, dtype: np.dtype, has_low: bool
) -> ExactDoubleWord:
    number = narrow_float64(values, dtype)
    return ExactDoubleWord(
        number.high, number.low if has_low else None, Float64Bits.encode(values, remainder)
    )


def narrow_float64(values: Array, dtype: np.dtype) -> DoubleWord:
    """Split float64 values into parts of `dtype`. It must run under `jax.enable_x64`."""
    return split_float64(values) if dtype == np.float32 else DoubleWord(values, None)


def to_float64(number: DoubleWord) -> Array:
    """Return the most precise value that `number` stores. It must run under `jax.enable_x64`."""
    if isinstance(number, ExactDoubleWord):
        return number.bits.decode()
    return jax.tree.map(lambda part: part.astype(np.float64), number).rounded()


def project_rows(matrix: Array | DoubleWord, rows: DoubleWord, center: DoubleWord) -> Array:
    """Return `matrix @ (rows - center)` for `(D, N)` rows; in float64 for a `DoubleWord` matrix."""
    centered = rows - center[:, None]
    if not isinstance(matrix, DoubleWord):
        return jnp.matmul(matrix, centered, precision="highest")

    def multiply(matrix: DoubleWord, rows: DoubleWord, center: DoubleWord) -> Array:
        product = to_float64(matrix) @ (to_float64(rows) - to_float64(center)[:, None])
        return product.astype(matrix.high.dtype)

    value = call_with_x64(multiply, matrix, rows, center)
    return attach_derivative(value, jnp.matmul(matrix.high, centered, precision="highest"))


def multiply_double_word(left: Array, right: DoubleWord) -> DoubleWord:
    """Return `left @ right`, computed in float64."""

    def multiply(left: Array, right: DoubleWord) -> DoubleWord:
        return narrow_float64(left.astype(np.float64) @ to_float64(right), left.dtype)

    product = call_with_x64(multiply, left, right)
    return DoubleWord(attach_derivative(product.high, left @ right.high), product.low)


@jax.custom_jvp
def attach_derivative(value: Array, approximation: Array) -> Array:
    """Return `value`, with the derivatives of `approximation`."""
    # Unlike `value` alone this is batched wherever the tangent is. XLA drops `approximation`.
    return jnp.where(False, approximation, value)


attach_derivative.defjvps(None, lambda tangent, *_: tangent)
