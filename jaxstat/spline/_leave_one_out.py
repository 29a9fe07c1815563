"""Leave-one-out predictions from a single fit to all the rows.

At fixed smoothing, a row's leave-one-out residual is its residual over 1 - h, for its leverage h.
The row also influenced the smoothing. Along one τ, the evidence of the other rows has a closed form
too, so that τ is reselected for each row. Several τ are reselected separately and their effects
added, which is correct to first order.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.execution import make_executor, map_rows
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import tree_index
from jaxstat.conjugate._least_squares import get_gram_tolerance
from jaxstat.spline._basis import compute_design_matrix
from jaxstat.spline._fit_result import Fit
from jaxstat.spline._penalized_least_squares import (
    PenalizedSolution,
    PenaltySpectrum,
    compute_penalty_spectrum,
    compute_residual_dof,
    solve_penalized,
)
from jaxstat.spline._problem import SplineProblem
from jaxstat.spline._reduction import ReducedLeastSquares, map_responses
from jaxstat.spline._smoothing_selection import (
    SMOOTHING_GRID,
    SmoothingEstimate,
    compute_balanced_smoothing,
    optimize_smoothing,
)
from jaxstat.spline._solver import ResponseFit, build_fit, reduce_data, summarize_estimate

BLOCK_ROWS = 1024
# The best grid point is refined by parabolas through points at these spacings.
REFINEMENT_SPACINGS = 0.5, 0.15, 0.05


class LeaveOneOutFit(NamedTuple):
    """A fit to all the rows, and `(Y, N)` effects of leaving out each row."""

    fit: Fit
    prediction_shifts: Array
    """The change in the curve at the omitted row."""
    leverages: Array
    reselection_shifts: Array
    """The size of the change that is due to reselecting τ, in noise standard deviations."""


class SmoothingPath(NamedTuple):
    """The solutions obtained by multiplying some rows of the penalty by exp(t)."""

    solution: PenalizedSolution
    """At t = 0."""
    spectrum: PenaltySpectrum
    rank: Array
    selected_offset: Array
    """The t of the fit to all the rows."""


class _RowBlock(NamedTuple):
    design: Array
    y: Array
    weights: Array


class _RowInfluence(NamedTuple):
    residuals: Array
    leverages: Array
    whitened_design: Array


@jax.default_matmul_precision("highest")
def leave_one_out(problem: SplineProblem) -> LeaveOneOutFit:
    """Fit `problem` and compute the effect of omitting each row, with the knots fixed.

    The prior must be flat on constants, and the noise variance the same in all rows.
    """
    data = reduce_data(problem)
    weights = jnp.ones_like(problem.rows.high[0]) if problem.weights is None else problem.weights
    rows = compute_origin_and_range(problem.rows, weights)[0]

    def fit_response(
        reduced: ReducedLeastSquares, y: DoubleWord
    ) -> tuple[ResponseFit, tuple[Array, Array, Array]]:
        estimate = optimize_smoothing(reduced)
        paths = _make_paths(*lax.stop_gradient((reduced, estimate)))

        def evaluate_block(arrays: tuple[DoubleWord, Array, Array]) -> tuple[Array, Array, Array]:
            block_rows, block_y, block_weights = arrays
            design = compute_design_matrix(problem.bases, block_rows)
            return _compute_shifts(
                reduced, estimate, paths, _RowBlock(design, block_y, block_weights)
            )

        standardized = jnp.where(weights > 0, (y - reduced.origin) / reduced.scale, 0)
        effects = map_rows(
            evaluate_block, (rows, standardized, weights), make_executor(), block_size=BLOCK_ROWS
        )
        log_jacobian, first_basis_size = data.flat_prior.log_jacobian, problem.bases[0].num_basis
        return summarize_estimate(estimate, reduced, log_jacobian, first_basis_size), effects

    responses, effects = map_responses(fit_response, data.least_squares, problem.responses)
    return LeaveOneOutFit(build_fit(problem, data, responses), *effects)


def _compute_shifts(
    reduced: ReducedLeastSquares,
    estimate: SmoothingEstimate,
    paths: SmoothingPath | None,
    block: _RowBlock,
) -> tuple[Array, Array, Array]:
    """Return the three arrays of `LeaveOneOutFit` for one response and one block of rows."""
    residuals, leverages, _ = _compute_influence(reduced, estimate.solution, block)
    shifts = -residuals * leverages / jnp.maximum(1 - leverages, get_gram_tolerance())
    changes = jnp.zeros_like(shifts)[None]
    if paths is not None:
        constants = lax.stop_gradient((reduced, estimate.log_noise, block))
        changes = lax.map(functools.partial(_reselect_smoothing, *constants), paths)
    reselection_shifts = jnp.abs(changes).sum(0) * jnp.exp(-estimate.log_noise / 2)
    return reduced.scale * (shifts - changes.sum(0)), leverages, reselection_shifts


def _compute_influence(
    reduced: ReducedLeastSquares, solution: PenalizedSolution, block: _RowBlock
) -> _RowInfluence:
    transform = reduced.penalty.transform
    whitened = (transform @ solution.factor).T @ block.design
    residuals = block.y - transform @ solution.mean @ block.design
    return _RowInfluence(residuals, block.weights * (whitened**2).sum(0), whitened)


def _make_paths(reduced: ReducedLeastSquares, estimate: SmoothingEstimate) -> SmoothingPath | None:
    """Return one path for each estimated τ; or one for the noise, if only that is estimated."""
    ranks = reduced.penalty.ranks
    if reduced.log_taus is not None:
        if reduced.log_noise is not None:
            return None
        solution, rank = (
            estimate.solution,
            (jnp.isfinite(estimate.smoothing) * np.array(ranks)).sum(),
        )
        spectrum = compute_penalty_spectrum(solution.whitened_penalty, solution.penalty_residuals)
        path = SmoothingPath(solution, spectrum, rank, jnp.zeros_like(estimate.log_noise))
        return tree_index(path, None)

    padded_rows = np.cumsum([0, *ranks[:-1]])[:, None] + np.arange(max(ranks))
    # At larger smoothing a term is linear, and its spectrum is lost to rounding.
    max_offsets = np.array([4 * math.log(max(rank / 8, 1)) for rank in ranks])
    max_smoothing = compute_balanced_smoothing(reduced) + max_offsets

    def make_path(term: Array) -> SmoothingPath:
        rows, rank = jnp.asarray(padded_rows)[term], jnp.array(ranks)[term]
        offset = jnp.maximum(estimate.smoothing - max_smoothing, 0)[term]
        solution = solve_penalized(reduced, estimate.smoothing.at[term].add(-offset))
        is_in_term = jnp.arange(max(ranks)) < rank
        spectrum = compute_penalty_spectrum(
            is_in_term[:, None] * solution.whitened_penalty[rows],
            is_in_term * solution.penalty_residuals[rows],
        )
        return SmoothingPath(solution, spectrum, rank, offset)

    return lax.map(make_path, jnp.arange(len(ranks)))


def _reselect_smoothing(
    reduced: ReducedLeastSquares, log_noise: Array, block: _RowBlock, path: SmoothingPath
) -> Array:
    """Return the change in each leave-one-out residual when the other rows select t."""
    influence, weights = _compute_influence(reduced, path.solution, block), block.weights
    fractions = path.spectrum.prior_fractions[None, :, None]
    penalty_residuals = path.spectrum.penalty_residuals[None, :, None]
    projections = path.spectrum.whitened_penalty @ influence.whitened_design
    dof, base_squares = (
        (compute_residual_dof(reduced) - weights)[None],
        path.solution.sum_of_squares,
    )

    def evaluate_path(t: Array) -> tuple[Array, Array]:
        """Return each row's leave-one-out deviance and residual, at t of `(points, 1 or rows)`."""
        precision_ratios = (1 - fractions) + jnp.exp(t)[:, None] * fractions
        gains = jnp.expm1(t)[:, None] / precision_ratios

        def sum_directions(values: Array) -> Array:
            return gains[..., 0] @ values if t.shape[1] == 1 else (gains * values[None]).sum(1)

        complements = 1 - influence.leverages[None] + weights[None] * sum_directions(projections**2)
        residuals = influence.residuals[None] + sum_directions(projections * penalty_residuals[0])
        residuals /= complements
        change = (gains * penalty_residuals**2).sum(1) - weights[None] * complements * residuals**2
        if reduced.log_taus is not None:
            squares = change * jnp.exp(-t) + base_squares * jnp.expm1(-t)
            deviances = squares * jnp.exp(-log_noise) + dof * t
        elif reduced.log_noise is not None:
            deviances = change * jnp.exp(-log_noise)
        else:
            deviances = dof * jnp.log1p(
                jnp.maximum(change / base_squares, get_gram_tolerance() - 1)
            )
        log_determinants = jnp.log(precision_ratios).sum(1) - path.rank * t
        deviances = deviances + jnp.log(complements) + log_determinants
        return jnp.where(complements > 0.01, deviances, jnp.inf), residuals

    def refine_minimum(t: Array, spacing: Array) -> tuple[Array, None]:
        (left, center, right), _ = evaluate_path(t[None] + spacing * jnp.arange(-1, 2)[:, None])
        step = jnp.nan_to_num((left - right) / jnp.abs(left + right - 2 * center) / 2)
        return t + spacing * jnp.clip(step, -1, 1), None

    dtype = block.y.dtype
    grid = jnp.arange(SMOOTHING_GRID[0], SMOOTHING_GRID[-1], REFINEMENT_SPACINGS[0], dtype)
    grid_deviances, _ = evaluate_path(grid[:, None])
    t = grid[grid_deviances.argmin(0)]
    t, _ = lax.scan(refine_minimum, t, jnp.array(REFINEMENT_SPACINGS, dtype))
    _, (reselected, original) = evaluate_path(
        jnp.stack([t, jnp.full_like(t, path.selected_offset)])
    )
    changes = reselected - original
    return jnp.where((weights > 0) & jnp.isfinite(changes), changes, 0)
