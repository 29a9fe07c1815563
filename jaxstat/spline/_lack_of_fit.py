"""A test for signal that remains in the residuals along each column.

It is the kernel lack-of-fit test of Zheng (1996): a standardized sum of the products of nearby
residuals. Residuals are first summed in narrow bins, and only products of different bins count, so
repeated rows are not mistaken for signal.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.systematic_sampling import sample_systematic_indices
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.spline._basis import BSpline, evaluate_local_bases, get_basis_sizes
from jaxstat.spline._de_boor import multiply_design
from jaxstat.spline._problem import SplineProblem
from jaxstat.spline._statistics import PILOT_ROWS

BINS_PER_INTERVAL = 64
# The kernel's bandwidths, in bins.
BANDWIDTHS = 1, 2, 4, 8, 16, 32
# In standard deviations of the statistic under pure noise.
CRITICAL_SCORE = 4.5
# Residuals below this fraction of the standard deviation of y are negligible.
RELATIVE_TOLERANCE = 1e-3
# Above `PILOT_ROWS`, the test reads one row in this many, up to a maximum.
SAMPLING_STRIDE = 32
MAX_SAMPLE_ROWS = 2**17


class _Observations(NamedTuple):
    rows: DoubleWord
    responses: DoubleWord
    weights: Array | None
    noise_stds: HostOrDeviceArray | None


def find_underfit_terms(
    problem: SplineProblem, origin: DoubleWord, scale: Array, coefficients: Array
) -> Bool[Array, "responses terms"]:
    """Return whether each response fails the lack-of-fit test on each column.

    The curves are `origin + scale * coefficients @ design`, with a first axis for the responses.
    """
    rows, responses, noise_stds = problem.rows, problem.responses, problem.noise_stds
    if problem.summary is not None:
        rows, responses = problem.summary.x_sample, problem.summary.y_sample
        noise_stds = None if noise_stds is None else noise_stds[:, :1]
    observations = _Observations(rows, responses, problem.weights, noise_stds)
    return _test_residuals(problem.bases, observations, origin, scale, coefficients)


def _subsample_observations(observations: _Observations) -> _Observations:
    rows, responses, weights, noise_stds = observations
    num_rows = rows.high.shape[1]
    if num_rows <= PILOT_ROWS:
        return observations
    sample_size = int(np.clip(num_rows // SAMPLING_STRIDE, PILOT_ROWS, MAX_SAMPLE_ROWS))
    indices = sample_systematic_indices(weights, num_rows, sample_size)
    if noise_stds is not None and noise_stds.shape[1] > 1:
        noise_stds = noise_stds[:, indices]
    return _Observations(rows[:, indices], responses[:, indices], None, noise_stds)


@jax.jit
def _test_residuals(
    bases: tuple[BSpline, ...],
    observations: _Observations,
    origin: DoubleWord,
    scale: Array,
    coefficients: Array,
) -> Array:
    rows, responses, weights, noise_stds = _subsample_observations(observations)
    rows = compute_origin_and_range(rows, weights)[0]
    weights = jnp.ones_like(rows.high[:1]) if weights is None else weights[None].astype(scale.dtype)
    y = jnp.where(weights > 0, (responses - origin[:, None]) / scale[:, None], 0)
    weights /= weights.sum()
    # Rounding errors are correlated along x too.
    tolerance = (100 * jnp.finfo(y.dtype).eps) ** 2
    if noise_stds is not None:
        # Residuals within a fixed noise variance are no evidence against the basis.
        weights *= (scale[:, None] / noise_stds) ** 2
        tolerance += 1 / weights.sum(1)
        weights /= weights.sum(1, keepdims=True)

    local_bases = evaluate_local_bases(bases, rows)
    evaluate = functools.partial(multiply_design, local_bases, get_basis_sizes(bases))
    residuals = y - jax.vmap(evaluate)(coefficients)
    variance = (weights * (y - (weights * y).sum(1, keepdims=True)) ** 2).sum(1)
    mean_squared_error = (weights * residuals**2).sum(1)
    tolerance += RELATIVE_TOLERANCE**2 * variance
    scores = []
    for index, (basis, local_basis) in enumerate(zip(bases, local_bases, strict=True)):
        num_bins = BINS_PER_INTERVAL * (basis.num_basis - basis.degree)
        bins = _assign_bins(basis, rows[index], local_basis.first_index)
        sums = jax.ops.segment_sum((weights * residuals).T, bins, num_bins)
        scores.append(jax.vmap(_compute_max_score, 1)(sums))
    return (jnp.stack(scores, 1) > CRITICAL_SCORE) & (mean_squared_error > tolerance)[:, None]


def _assign_bins(basis: BSpline, column: DoubleWord, intervals: Array) -> Array:
    left, right = (basis.offsets[intervals + basis.degree + side] for side in (0, 1))
    fractions = ((column - basis.origin) - left) / (right - left)
    local_bins = (fractions * BINS_PER_INTERVAL).astype(int).clip(0, BINS_PER_INTERVAL - 1)
    return intervals * BINS_PER_INTERVAL + local_bins


def _compute_max_score(sums: Array) -> Array:
    """Return the largest standard score over `BANDWIDTHS`, from the bins' sums of residuals."""
    is_occupied = (sums != 0).astype(sums.dtype)
    sums /= jnp.abs(sums).max()
    values = jnp.stack([sums, sums**2, (sums**2).sum() / is_occupied.sum() * is_occupied])
    # Each window is the sum of two of half its width. A running sum would cancel after an outlier.
    windows, scores = _shift_left(values, 1), []
    for bandwidth in BANDWIDTHS:
        statistic, local_variance, pooled_variance = (values * windows).sum(1)
        # The local variance allows for heteroscedasticity, and the pooled one for outliers.
        variance = jnp.maximum(local_variance, pooled_variance)
        scores.append(jnp.nan_to_num(statistic / jnp.sqrt(variance)))
        windows += _shift_left(windows, bandwidth)
    return jnp.stack(scores).max()


def _shift_left(values: Array, distance: int) -> Array:
    return jnp.pad(values[:, distance:], ((0, 0), (0, distance)))
