"""Sort a column's values and compute thresholds between them, in the precision of the input."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics.float64 import Float64Bits, call_with_x64
from jaxstat._core.numerics.sorting import compute_sort_keys

# A threshold is this fraction of the spacing above the midpoint, so that a value within rounding
# error of the midpoint goes left in any units.
THRESHOLD_MARGIN = 2.0**-16


def sort_exact_values(bits: Float64Bits) -> tuple[Array, Array]:
    """Return the dense ranks of `(D, N)` values, and the indices that sort them with NaN last."""

    def compute(bits: Float64Bits) -> tuple[Array, Array]:
        values = bits.decode()
        keys = [jnp.where(jnp.isnan(values), np.iinfo(np.int64).max, compute_sort_keys(values))]
        keys += [] if bits.remainder is None else [bits.remainder.astype(np.int32)]
        indices = lax.broadcasted_iota(np.int32, values.shape, 1)
        *keys, order = lax.sort((*keys, indices), num_keys=len(keys))
        is_new = jnp.stack([key != jnp.roll(key, 1, 1) for key in keys]).any(0)
        ranks = jnp.cumsum(is_new, 1, np.int32)
        return jnp.put_along_axis(indices, order, ranks, 1, inplace=False), order

    return call_with_x64(compute, bits)


def compute_thresholds(
    below: Array | Float64Bits, above: Array | Float64Bits
) -> Array | Float64Bits:
    """Return thresholds with `below <= threshold < above`, at midpoints where possible."""
    if isinstance(below, Float64Bits):
        return call_with_x64(_compute_exact_midpoints, below, above)
    return _compute_midpoints(below, jnp.asarray(above))


def _compute_midpoints(below: Array, above: Array) -> Array:
    half_spacing = above / 2 - below / 2
    rounding_error = 2 * jnp.finfo(below.dtype).eps * jnp.maximum(jnp.abs(below), jnp.abs(above))
    midpoint = (
        below / 2
        + above / 2
        + jnp.clip(rounding_error, 2 * THRESHOLD_MARGIN * half_spacing, half_spacing / 2)
    )
    midpoint = jnp.where((below <= midpoint) & (midpoint < above), midpoint, below)
    return jnp.where(jnp.isnan(below), -jnp.inf, jnp.where(jnp.isnan(above), jnp.inf, midpoint))


def _compute_exact_midpoints(below: Float64Bits, above: Float64Bits) -> Float64Bits:
    low, high = below.decode(), above.decode()
    thresholds = _compute_midpoints(low, high)
    if below.remainder is None or above.remainder is None:
        return Float64Bits.encode(thresholds)
    midpoint = low / 2 + high / 2
    midpoint_error = (low / 2 - midpoint + high / 2) + (below.remainder + above.remainder) / 2
    is_large_integer = (jnp.abs(midpoint) >= 2.0**52) & (jnp.abs(midpoint) <= 2.0**64)
    remainder = jnp.where(is_large_integer, midpoint_error, 0).astype(below.remainder.dtype)
    return Float64Bits.encode(jnp.where(is_large_integer, midpoint, thresholds), remainder)


def round_thresholds(thresholds: Float64Bits, dtype: np.dtype) -> Array:
    """Round as JAX has rounded the rows, so that a value on a threshold still goes left."""
    return call_with_x64(lambda bits: bits.decode().astype(dtype), thresholds)
