"""Deterministic, stratified subsamples of rows."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jaxstat._core.tracing import get_device, get_float_dtype


def sample_systematic_indices(
    masses: Array | None, num_rows: int, num_samples: int
) -> Int[Array, " num_samples"]:
    """Return one row from each of `num_samples` strata of equal mass.

    The position within each stratum is jittered, so periodic data is not aliased.
    """
    if masses is None:
        return compute_systematic_positions(num_rows, num_samples)
    cumulative = jnp.cumsum(masses)
    # A GPU launches several kernels for each iteration of a search that is not unrolled.
    method = "scan" if get_device().platform == "cpu" else "scan_unrolled"
    indices = jnp.searchsorted(
        cumulative,
        compute_systematic_positions(cumulative[-1], num_samples),
        "right",
        method=method,
    )
    return jnp.minimum(indices, find_last_positive_index(masses))


def compute_systematic_positions(total: Array | int, num_samples: int) -> Array:
    """Return one position in each of `num_samples` equal subintervals of `[0, total)`."""
    jitter = np.random.default_rng(0).uniform(0.01, 0.99, num_samples)
    positions = (np.arange(num_samples) + jitter) / num_samples
    if isinstance(total, int):
        return jnp.asarray((positions * total).astype(int))
    return (positions.astype(get_float_dtype()) * total).astype(total.dtype)


def find_last_positive_index(masses: Array) -> Array:
    """Return the last index with positive mass, which bounds a search against rounding error."""
    return len(masses) - 1 - jnp.argmax(masses[::-1] > 0)
