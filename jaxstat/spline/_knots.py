"""The default knots: uniform, unless that leaves most of the data in a few knot intervals."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxstat._core.data.origin import compute_origin_and_range, estimate_median_and_iqr
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.sorting import compute_sort_keys, sort
from jaxstat._core.numerics.systematic_sampling import sample_systematic_indices
from jaxstat._core.pytree import construct_unchecked, tree_where
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.spline._basis import BSpline
from jaxstat.spline._knot_vectors import compute_range, make_uniform_knots
from jaxstat.spline._statistics import PILOT_ROWS

DEFAULT_DEGREE = 3
DEFAULT_NUM_BASIS = 20
# A column is concentrated if its effective number of occupied intervals is this many times too low.
MAX_CONCENTRATION = 3
# A knot interval is shrunk to a gap in the data that takes up more than this fraction of its width.
GAP_FRACTION = 0.8
# The range given to a constant column, which is wide enough that no prediction extrapolates.
CONSTANT_RANGE = 1e15


class _DistinctValues(NamedTuple):
    """Sorted distinct values, padded with the largest one and a mass of zero."""

    values: Array
    masses: Array
    num_values: Array


@functools.partial(jax.jit, static_argnames="sizes")
def make_default_bases(
    rows: DoubleWord, weights: Array | None, sample: DoubleWord | None, sizes: tuple[int, ...]
) -> tuple[tuple[BSpline, ...], Bool[Array, " columns"]]:
    """Return a cubic basis for each column of `(J, N)` rows, and whether each column varies.

    `rows` set the ranges. The distribution is that of `sample`, or if it is None, of `rows`.
    """
    rows, origins, max_distances = compute_origin_and_range(rows, weights)
    is_used = None if weights is None else weights > 0
    if sample is None and rows.high.shape[1] > PILOT_ROWS:
        sample = rows[:, sample_systematic_indices(weights, rows.high.shape[1], PILOT_ROWS)]
    sample, sample_weights = (rows, weights) if sample is None else (sample, None)
    bases = []
    for index, num_basis in enumerate(sizes):
        origin = origins[index]
        basis = _make_basis(rows[index], is_used, origin, sample[index], sample_weights, num_basis)
        knots = make_uniform_knots(0.0, CONSTANT_RANGE, num_basis, DEFAULT_DEGREE)
        constant_basis = _construct_basis(origin, knots - CONSTANT_RANGE / 3)
        bases.append(tree_where(max_distances[index] == 0, constant_basis, basis))
    return tuple(bases), max_distances != 0


def _construct_basis(origin: DoubleWord, offsets: HostOrDeviceArray) -> BSpline:
    return construct_unchecked(
        BSpline, origin=origin, offsets=jnp.asarray(offsets), degree=DEFAULT_DEGREE
    )


def _make_basis(
    column: DoubleWord,
    is_used: Array | None,
    origin: DoubleWord,
    sample: DoubleWord,
    weights: Array | None,
    num_basis: int,
) -> BSpline:
    lower, upper = compute_range(column - origin, is_used)
    uniform = _construct_basis(origin, make_uniform_knots(lower, upper, num_basis, DEFAULT_DEGREE))
    counts = jnp.ones_like(sample.high) if weights is None else weights.astype(lower.dtype)
    num_bins = max(num_basis, DEFAULT_NUM_BASIS) - DEFAULT_DEGREE
    concentration = _measure_concentration(sample - origin, counts, lower, upper, num_bins)
    is_concentrated = (concentration > MAX_CONCENTRATION / num_bins) & (lower < upper)

    def adapt_basis() -> BSpline:
        # Offsets from an outlier would round the other values to equal numbers.
        median = estimate_median_and_iqr(sample[None], weights)[0][0]
        lower, upper = compute_range(column - median, is_used)
        distinct = _find_distinct_values(sample - median, counts, lower, upper)
        # Ties alone do not justify moving knots, and few values are concentrated at random.
        limit = MAX_CONCENTRATION / num_bins + 1 / distinct.num_values
        is_uneven = (
            _measure_concentration(distinct.values, distinct.masses, lower, upper, num_bins) > limit
        )
        knots = _compute_adaptive_knots(distinct, num_basis - DEFAULT_DEGREE)
        adaptive = _construct_basis(median, jnp.pad(knots, DEFAULT_DEGREE, "edge"))
        return tree_where(is_concentrated & is_uneven, adaptive, uniform)

    return lax.cond(reduce_all_over_vmap(~is_concentrated), lambda: uniform, adapt_basis)


def _measure_concentration(
    values: Array, masses: Array, lower: Array, upper: Array, num_bins: int
) -> Array:
    """Return the probability that two random values are in the same one of equal-width bins."""
    indices = ((values - lower) / (upper - lower) * num_bins).astype(int)
    bin_masses = jax.ops.segment_sum(masses, indices.clip(0, num_bins - 1), num_bins)
    return ((bin_masses / bin_masses.sum()) ** 2).sum()


def _find_distinct_values(
    values: Array, counts: Array, lower: Array, upper: Array
) -> _DistinctValues:
    """Return the distinct values, with both bounds among them.

    A mass is the square root of a count, so that a frequent value cannot attract all the knots.
    """
    values = jnp.concatenate([jnp.stack([lower, upper]), jnp.where(counts > 0, values, upper)])
    # On a CPU, a sort of the keys alone and a search are faster than a sort of pairs.
    ordered = sort(lax.stop_gradient(values))
    ranks = jnp.pad(jnp.cumsum(ordered[1:] > ordered[:-1]), (1, 0))
    indices = ranks[
        jnp.searchsorted(compute_sort_keys(ordered), compute_sort_keys(lax.stop_gradient(values)))
    ]
    distinct = jnp.full_like(values, upper).at[indices].set(values)
    counts = jax.ops.segment_sum(jnp.pad(counts, (2, 0)), indices, len(values))
    masses = jnp.where(counts > 0, jnp.sqrt(jnp.where(counts > 0, counts, 1)), 0)
    return _DistinctValues(distinct, masses / masses.sum(), ranks[-1] + 1)


def _compute_adaptive_knots(
    distinct: _DistinctValues, num_intervals: int
) -> Float[Array, " knots"]:
    """Return strictly increasing knots at quantiles of the distinct values, bounds included."""
    values, masses, num_values = distinct
    steps = jnp.where(jnp.arange(1, len(values)) < num_values, masses[1:] + masses[:-1], 0)
    ranks = jnp.pad(jnp.cumsum(steps), (1, 0))
    # Chebyshev levels are denser in the tails, where a skewed column's scale changes fastest.
    fractions = np.sin(np.linspace(0, np.pi / 2, num_intervals + 1)) ** 2
    levels = _align_with_gaps(fractions.astype(ranks.dtype) * ranks[-1], ranks, values)
    knots = jnp.interp(levels, ranks, values).at[-1].set(values[-1])

    def separate_knot(previous: Array, knot: Array) -> tuple[Array, Array]:
        knot = jnp.maximum(knot, previous + 2 * jnp.finfo(knot.dtype).eps * jnp.abs(previous))
        return knot, knot

    # Knots between values that are adjacent floats would coincide.
    return jnp.concatenate([knots[:1], lax.scan(separate_knot, knots[0], knots[1:])[1]])


def _align_with_gaps(levels: Array, ranks: Array, values: Array) -> Array:
    """Move the `levels` around each wide gap in `values` to its edges, and respace the others."""
    steps = jnp.diff(ranks)
    slopes = jnp.diff(values) / jnp.where(steps > 0, steps, 1)
    clipped = jnp.clip(ranks[None], levels[:-1, None], levels[1:, None])
    widths = lax.stop_gradient(jnp.diff(clipped) * slopes[None])
    has_gap, gap_indices = widths.max(1) > GAP_FRACTION * widths.sum(1), widths.argmax(1)
    starts = jnp.where(has_gap, jnp.maximum(ranks[gap_indices], levels[:-1]), levels[:-1])
    stops = jnp.where(has_gap, jnp.minimum(ranks[gap_indices + 1], levels[1:]), levels[1:])
    interior, above, below = levels[1:-1], starts[1:], stops[:-1]
    interior = jnp.where(below == interior, above, jnp.where(above == interior, below, interior))
    aligned = jnp.concatenate([levels[:1], interior, levels[-1:]])

    is_fixed = jnp.pad(has_gap[1:] | has_gap[:-1], 1, constant_values=True)
    indices = jnp.arange(len(levels))
    left = lax.cummax(jnp.where(is_fixed, indices, 0))
    right = lax.cummin(jnp.where(is_fixed, indices, len(levels)), reverse=True)
    fractions = (levels - levels[left]) / jnp.where(is_fixed, 1, levels[right] - levels[left])
    return aligned[left] + fractions * (aligned[right] - aligned[left])
