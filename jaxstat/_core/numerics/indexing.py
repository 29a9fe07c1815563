"""Fast gathers, for indices that are known to be in bounds."""

import jax
from jax import Array, lax


def take_unchecked(values: Array, indices: Array) -> Array:
    """Return `values[indices]` without bounds checks or negative indices."""
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.custom_batching.custom_vmap
def take_flat(values: Array, indices: Array) -> Array:
    """`take_unchecked` from a 1-D array, with no derivative.

    Under `vmap` the gather stays one-dimensional. JAX would pair every index with a batch index,
    which on a CPU costs more than the gather itself.
    """
    return take_unchecked(values, indices)


@take_flat.def_vmap
def _take_flat_rule(
    axis_size: int, in_batched: list, values: Array, indices: Array
) -> tuple[Array, bool]:
    if in_batched[0]:
        indices = indices if in_batched[1] else lax.broadcast(indices, (axis_size,))
        indices += values.shape[1] * lax.broadcasted_iota(indices.dtype, indices.shape, 0)
    return take_flat(values.ravel(), indices), True
