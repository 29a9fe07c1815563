"""Detect rounded columns, whose values lie on a grid."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxstat._core.execution import RowPartition, RowSource
from jaxstat._core.numerics.double_word import DoubleWord

# A grid's step is at least this fraction of the smallest gap observed between values.
MIN_GAP_FRACTION = 1 / 16
# Bounds on the relative error of a step that is measured from two rounded values.
MIN_STEP_ERROR, MAX_STEP_ERROR = 1e-5, 1e-3
# A heap is a value in at least this many rows, and as many of `NUM_QUANTILES` quantiles.
MIN_HEAP_SIZE, NUM_QUANTILES = 3, 64
# Heaps set the step if they contain this fraction of a column, and are this many exact steps apart.
MIN_HEAPED_FRACTION, MIN_HEAP_STEPS = 0.75, 20


def find_grid_steps(
    source: RowSource,
    get_distances: Callable[[RowPartition], Array],
    gaps: Float[Array, "dim gaps"],
    value_error: Float[Array, " dim"],
) -> Float[Array, " dim"]:
    """Return each column's greatest common divisor of differences, or 0 if it is continuous.

    Euclid's algorithm runs on `gaps` first, so continuous data needs no pass over `source`.

    Args:
        get_distances: the `(D, N)` distances of a partition's values from one value of each column.
        gaps: the smallest differences between values that are known.
        value_error: the rounding error of a difference.
    """

    def get_min_remainder(distances: Array, steps: Array) -> Array:
        """Return the smallest remainder that rounding does not explain, or infinity."""
        multiples = distances / steps[:, None]
        error = jnp.clip(value_error / steps, MIN_STEP_ERROR, MAX_STEP_ERROR)[:, None]
        remainders = jnp.abs(multiples - jnp.round(multiples))
        return steps * jnp.where(remainders > error * (1 + multiples), remainders, jnp.inf).min(1)

    def reduce_steps(steps: Array, remainders: Array) -> Array:
        steps = jnp.fmin(steps, remainders)
        return jnp.where(steps >= MIN_GAP_FRACTION * min_gap, steps, jnp.inf)

    def scan_rows(state: tuple[Array, Array]) -> tuple[Array, Array]:
        steps, _ = state
        # `source` has a maximum of non-negative values, but no minimum.
        inverses = source.max(
            lambda partition: 1 / get_min_remainder(get_distances(partition), steps)
        )
        reduced = reduce_steps(steps, jnp.fmin(1 / inverses, get_min_remainder(gaps, steps)))
        return reduced, (reduced < steps).any()

    min_gap = jnp.where(gaps > value_error[:, None], gaps, jnp.inf).min(1)
    steps = reduce_steps(min_gap, get_min_remainder(gaps, min_gap))
    steps, _ = lax.while_loop(lambda state: state[1], scan_rows, (steps, (steps < jnp.inf).any()))
    return jnp.where(steps < jnp.inf, steps, 0)


def coarsen_to_heaps(
    steps: Float[Array, " dim"], ordered: DoubleWord, num_rows: Array
) -> Float[Array, " dim"]:
    """Return `steps`, or the spacing of the heaps in a column that is rounded in most rows only.

    Args:
        ordered: a `(D, N)` sample of each column, sorted.
    """
    levels = (np.arange(NUM_QUANTILES) + 0.5) / NUM_QUANTILES
    quantiles = ordered[:, (levels * ordered.high.shape[1]).astype(int)]
    distances = jnp.abs(quantiles[:, :, None] - quantiles[:, None])
    is_heap = (distances == 0).sum(2) >= MIN_HEAP_SIZE * jnp.maximum(NUM_QUANTILES / num_rows, 1)
    is_pair = is_heap[:, :, None] & is_heap[:, None] & (distances > 0)
    spacing = jnp.where(is_pair, distances, jnp.inf).min((1, 2))
    is_heaped = (is_heap.sum(1) >= MIN_HEAPED_FRACTION * NUM_QUANTILES) & (spacing < jnp.inf)
    return jnp.where(is_heaped & (spacing > MIN_HEAP_STEPS * steps), spacing, steps)
