"""Double-word arithmetic: numbers as a high and a low part, which gives float32 about 14 digits.

Locations are stored this way. Only their differences enter other arithmetic, so a narrow cluster
far from zero, or far from the other clusters, loses no precision.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxstat._core.pytree import construct_unchecked, pytree
from jaxstat._core.tracing import get_device, get_float_dtype, is_concrete, is_eager
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arrays import make_row_slices

# A float32 field is read as float64 once rounding moves it by this fraction of its scale.
RESOLUTION = 1e-4
# Of XLA's buffers on a CPU, in bytes.
ALIGNMENT = 64
TILE_VALUES = 2**15
# NumPy checks and splits this many values in less time than one call to a GPU takes.
MAX_HOST_VALUES = 2**15


@pytree
class DoubleWord:
    """The sum `high + low`. A `low` of None is zero."""

    high: Array
    low: Array | None

    @classmethod
    def split(cls, values: HostOrDeviceArray) -> "DoubleWord":
        """Convert `values` to the working precision, with the rounding error as the low part."""
        dtype = get_float_dtype()
        if values.dtype == np.float64 != dtype and should_transfer_first(values):
            with jax.enable_x64():
                return split_float64(transfer_raw(values))
        number = cls.split_on_host(values, dtype)
        if isinstance(values, jax.Array):
            return number
        if np.may_share_memory(number.high, values) and get_device().platform == "cpu":
            # JAX would share the caller's buffer, or read it after this call returns.
            number = construct_unchecked(cls, high=allocate_aligned(values.shape, dtype), low=None)
            for tile in get_tiles(values):
                number.high[tile] = values[tile]
        return jax.device_put(number)

    @classmethod
    def split_on_host(cls, values: HostOrDeviceArray, dtype: np.dtype) -> "DoubleWord":
        """`split`, which leaves host values on the host."""
        if isinstance(values, jax.Array):
            return construct_unchecked(cls, high=values.astype(dtype), low=None)
        if values.itemsize <= dtype.itemsize:
            return construct_unchecked(cls, high=values.astype(dtype, copy=False), low=None)
        high, low = allocate_aligned(values.shape, dtype), allocate_aligned(values.shape, dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # Unused rows are arbitrary.
            for tile in get_tiles(values):
                high[tile] = rounded = values[tile].astype(dtype)
                low[tile] = values[tile] - rounded
        return construct_unchecked(cls, high=high, low=low)

    def with_low_part(self) -> "DoubleWord":
        """Return the same number with an explicit low part, which fixes its pytree structure."""
        if self.low is not None:
            return self
        return DoubleWord(self.high, jax.device_put(np.zeros(self.high.shape, self.high.dtype)))

    def __getitem__(self, index: object) -> "DoubleWord":
        return jax.tree.map(lambda part: part[index], self)

    def __sub__(self, other: "DoubleWord") -> Array:
        # The barriers here and below stop XLA from regrouping sums that contain constants.
        high, other_high = lax.optimization_barrier((self.high, other.high))
        low, other_low = (0 if part.low is None else part.low for part in (self, other))
        return (high - other_high) + (low - other_low)

    def __add__(self, increment: Array) -> "DoubleWord":
        """Knuth's two-sum: the low part takes the rounding error of the high one."""
        high, increment = lax.optimization_barrier(
            (self.high, increment if self.low is None else increment + self.low)
        )
        total = high + increment
        added = total - high
        return DoubleWord(total, (high - (total - added)) + (increment - added))

    def rounded(self) -> Array:
        """The value in the working precision."""
        return self.high if self.low is None else self.high + self.low

    def to_numpy(self) -> np.ndarray:
        """The value in float64, on the host."""
        return np.asarray(np.asarray(self.high, np.float64) + np.asarray(self.with_low_part().low))

    def export(self, scale: HostOrDeviceArray) -> HostOrDeviceArray:
        """Return the value for users: in float64 if float32 is too coarse for `scale`."""
        value, is_resolved = _round(self, scale)
        return self.to_numpy() if is_concrete(is_resolved) and not is_resolved else value


def should_transfer_first(values: HostOrDeviceArray) -> bool:
    """Whether `values` are a host array that is faster to check and split on the default GPU."""
    is_large = isinstance(values, np.ndarray) and values.size > MAX_HOST_VALUES
    return is_large and get_device().platform == "gpu" and is_eager()


def transfer_raw(values: HostOrDeviceArray) -> Array:
    """Put `values` on the device with no pass on the host. 64-bit types need `jax.enable_x64`."""
    if isinstance(values, jax.Array):
        return values
    if values.flags.f_contiguous and not values.flags.c_contiguous:
        return jax.device_put(values.T).T
    return jax.device_put(values)


@jax.jit
def split_float64(values: Array) -> DoubleWord:
    """Split float64 values into two float32 parts. It must run under `jax.enable_x64`."""
    # Without the barrier XLA may remove the round trip through float32, which makes `low` zero.
    high = lax.optimization_barrier(values.astype(np.float32))
    return DoubleWord(high, (values - high).astype(np.float32))


def get_tiles(values: np.ndarray) -> list[tuple]:
    """Return slices of the longest axis, small enough that transposing one stays in the cache."""
    if values.size <= TILE_VALUES:
        return [(...,)]
    axis = int(np.argmax(values.shape))
    return [
        (slice(None),) * axis + (row_slice,)
        for row_slice in make_row_slices(values.swapaxes(0, axis), TILE_VALUES)
    ]


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialized array that XLA uses on a CPU without copying it."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % ALIGNMENT)


@jax.jit
def _round(number: DoubleWord, scale: Array) -> tuple[Array, Array]:
    value = number.rounded()
    is_unresolved = jnp.finfo(value.dtype).eps * jnp.abs(value) > RESOLUTION * scale
    return value, ~is_unresolved.any() | (value.dtype == jnp.float64)


def call_in_float64(function: Callable, *arguments: PyTree) -> PyTree:
    """Call `function` with each `DoubleWord` summed, in float64 if the arguments are concrete."""
    has_concrete_arguments = is_concrete(arguments)

    def convert(leaf: PyTree) -> PyTree:
        if isinstance(leaf, DoubleWord):
            return leaf.to_numpy() if has_concrete_arguments else leaf.rounded()
        if not jnp.issubdtype(getattr(leaf, "dtype", float), np.floating):
            return leaf
        return (
            np.asarray(leaf, np.float64)
            if has_concrete_arguments
            else jnp.asarray(leaf, get_float_dtype())
        )

    converted = jax.tree.map(convert, arguments, is_leaf=is_double_word)
    if not has_concrete_arguments:
        return function(*converted)
    with jax.enable_x64(), jax.core.eval_context():
        return jax.device_get(function(*converted))


def is_double_word(node: object) -> bool:
    return isinstance(node, DoubleWord)


def add_double_words(total: DoubleWord, *terms: DoubleWord) -> DoubleWord:
    """Return the sum, without rounding it to the working precision."""
    for term in terms:
        total = total + term.high if term.low is None else total + term.high + term.low
    return total
