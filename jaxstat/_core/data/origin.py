"""Origins and ranges of columns, from which offsets can be taken without cancellation."""

import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.systematic_sampling import sample_systematic_indices
from jaxstat._core.pytree import tree_where

MAX_UNUSED_DISTANCE = 1e3


def compute_origin_and_range(
    rows: DoubleWord, weights: Array | None
) -> tuple[DoubleWord, DoubleWord, Array]:
    """Return `(D, N)` rows, a row with weight as their origin, and the maximum distance from it.

    A row of weight zero keeps its value, which the gradient by its weight needs, unless it is
    beyond `MAX_UNUSED_DISTANCE` ranges. It is then replaced by the origin.
    """
    values = lax.stop_gradient(rows)
    origin = values[:, 0 if weights is None else weights.argmax()]
    distances = jnp.abs(values - origin[:, None])
    if weights is None:
        return rows, origin.with_low_part(), distances.max(1)
    is_used = (weights > 0)[None]
    max_distance = jnp.where(is_used, distances, 0).max(1)
    is_retained = (is_used | (distances <= MAX_UNUSED_DISTANCE * max_distance[:, None])).all(
        0, keepdims=True
    )
    return tree_where(is_retained, rows, origin[:, None]), origin.with_low_part(), max_distance


def estimate_median_and_iqr(rows: DoubleWord, weights: Array | None) -> tuple[DoubleWord, Array]:
    """Estimate each column's median and interquartile range from nine rows with weight."""
    is_used = None if weights is None else (weights > 0).astype(int)
    sample = lax.stop_gradient(rows)[:, sample_systematic_indices(is_used, rows.high.shape[1], 9)]
    ordered = sample[jnp.arange(len(sample.high))[:, None], jnp.argsort(sample.high)]
    return ordered[:, 4].with_low_part(), jnp.abs(ordered[:, 6] - ordered[:, 2])
