"""Uniform and quantile knot vectors."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import HostOrDeviceArray


def compute_range(values: Array, is_used: Array | None) -> tuple[Array, Array]:
    """Return the minimum and maximum of the values where `is_used`, or of all if it is None."""
    return values.min(where=is_used, initial=jnp.inf), values.max(where=is_used, initial=-jnp.inf)


def make_uniform_knots(
    lower: Array | float, upper: Array | float, num_basis: int, degree: int
) -> HostOrDeviceArray:
    """Return the knot vector of `num_basis` functions on equal intervals between two bounds."""
    fractions = (np.arange(-degree, num_basis + 1) / (num_basis - degree)).astype(get_float_dtype())
    return lower * (1 - fractions) + upper * fractions


def make_quantile_knots(
    values: Float[Array, " rows"], weights: Float[Array, " rows"], num_basis: int, degree: int
) -> Float[Array, " knots"]:
    """Return a clamped knot vector at quantiles of `values`, or of the distinct ones given ties."""
    lower, upper = compute_range(values, weights > 0)
    num_intervals = num_basis - degree
    values, weights = lax.sort((jnp.where(weights > 0, values, upper), weights), num_keys=2)
    frequencies = weights * jnp.maximum((weights > 0).sum() / weights.sum(), 1)
    quantiles = _compute_interior_quantiles(values, frequencies, num_intervals)
    is_distinct = (jnp.diff(values, prepend=-jnp.inf) > 0).astype(values.dtype)
    distinct_quantiles = _compute_interior_quantiles(values, is_distinct, num_intervals)
    is_increasing = (jnp.diff(quantiles, prepend=lower, append=upper) > 0).all()
    interior = jnp.where(is_increasing, quantiles, distinct_quantiles)
    return jnp.concatenate([jnp.full(degree + 1, lower), interior, jnp.full(degree + 1, upper)])


def _compute_interior_quantiles(
    sorted_values: Array, frequencies: Array, num_intervals: int
) -> Array:
    """Return the linearly interpolated quantiles that cut the values into `num_intervals`."""
    cumulative = jnp.cumsum(frequencies)
    # The mean over a window of frequency 1 is linear interpolation for integer frequencies, and is
    # continuous in fractional ones.
    window = jnp.maximum(1, 4 * jnp.finfo(cumulative.dtype).eps * cumulative[-1])
    starts = (cumulative[-1] - window) * jnp.arange(1, num_intervals) / num_intervals
    overlaps = jnp.diff(jnp.clip(jnp.pad(cumulative, (1, 0))[None] - starts[:, None], 0, window))
    return (overlaps * sorted_values[None]).sum(1) / overlaps.sum(1)
