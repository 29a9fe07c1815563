"""Estimation of τ and the noise variance by marginal likelihood: a grid, then Newton's method.

Newton's method uses derivatives only, since float32 cannot resolve the last changes in the evidence
of many rows. Its parameter vector holds each term's smoothing, then the log noise variance.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics import lapack
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.pytree import tree_where
from jaxstat.conjugate._least_squares import get_gram_tolerance, keep_tangent_only
from jaxstat.spline._penalized_least_squares import (
    PenalizedSolution,
    attach_derivatives,
    compute_log_evidence,
    compute_penalty_spectrum,
    compute_residual_dof,
    solve_penalized,
)
from jaxstat.spline._reduction import ReducedLeastSquares

# Both are relative to `compute_balanced_smoothing`.
SMOOTHING_GRID = np.arange(-16, 24.1, 0.25)
MAX_SMOOTHING_OFFSET = 45.0
MAX_ROUNDS = 4
MAX_NEWTON_STEPS = 80
MAX_STEP_LENGTH = 3.0


class SmoothingEstimate(NamedTuple):
    """The hyperparameters and the posterior at them, all differentiable."""

    smoothing: Array
    log_noise: Array
    solution: PenalizedSolution
    converged: Array


class _LocalMaximum(NamedTuple):
    parameters: Array
    log_evidence: Array
    converged: Array


class _SearchState(NamedTuple):
    num_rounds: Array
    best: _LocalMaximum
    has_improved: Array


class _NewtonState(NamedTuple):
    parameters: Array
    step_limits: Array
    previous_step: Array
    num_steps: Array | int
    converged: Array


def optimize_smoothing(reduced: ReducedLeastSquares) -> SmoothingEstimate:
    """Maximize the evidence over the free hyperparameters, and return the posterior there."""
    is_fixed = reduced.log_noise is not None and reduced.log_taus is not None
    parameters, converged = jnp.zeros(len(reduced.penalty.ranks) + 1), jnp.array(True)
    if not is_fixed:
        parameters, _, converged = _find_global_maximum(lax.stop_gradient(reduced))
    smoothing, log_noise = _unpack_parameters(parameters, reduced)
    solution = solve_penalized(reduced, smoothing)
    if not is_fixed:
        # By the implicit function theorem, the optimum's tangent is the Newton step's tangent.
        differentiable = attach_derivatives(solution, reduced, smoothing)
        gradient, hessian = _compute_derivatives(differentiable, reduced, log_noise)
        hessian = lax.stop_gradient(hessian)
        is_curved = jnp.diagonal(hessian) > 10 * _get_tolerance(parameters)
        step = _compute_newton_step(keep_tangent_only(gradient), hessian, is_curved)
        smoothing, log_noise = _unpack_parameters(parameters + keep_tangent_only(step), reduced)
    solution = attach_derivatives(solution, reduced, smoothing)
    return SmoothingEstimate(smoothing, log_noise, solution, converged)


def compute_balanced_smoothing(reduced: ReducedLeastSquares) -> Array:
    """Return the smoothing at which each term's penalty and Gram matrices have equal traces."""
    penalty = lax.stop_gradient(reduced.penalty)
    gram_traces = penalty.sum_by_term((reduced.design[:, penalty.num_flat :] ** 2).sum(0))
    gram_traces = jnp.maximum(gram_traces, jnp.finfo(gram_traces.dtype).tiny ** 0.5)
    return jnp.log(gram_traces / penalty.sum_by_term((penalty.factor**2).sum(1)))


def _get_tolerance(parameters: Array) -> float:
    return jnp.finfo(parameters.dtype).eps ** 0.55


def _compute_exact_fit_threshold(reduced: ReducedLeastSquares) -> Array:
    """Return the sum of squares below which the residuals are rounding error."""
    return reduced.statistics.count * (2 * get_gram_tolerance()) ** 2


def _unpack_parameters(parameters: Array, reduced: ReducedLeastSquares) -> tuple[Array, Array]:
    """Return the smoothing and the log noise variance, with the fixed values substituted."""
    log_noise = parameters[-1] if reduced.log_noise is None else reduced.log_noise
    if reduced.log_taus is None:
        return parameters[:-1], log_noise
    max_smoothing = compute_balanced_smoothing(reduced) + MAX_SMOOTHING_OFFSET
    return jnp.minimum(log_noise - reduced.log_taus, max_smoothing), log_noise


def _compute_derivatives(
    solution: PenalizedSolution, reduced: ReducedLeastSquares, log_noise: Array
) -> tuple[Array, Array]:
    """Return the gradient and Hessian of the negative log evidence in the free parameters."""
    penalty, precision = reduced.penalty, jnp.exp(-log_noise)
    membership, whitened = penalty.membership, solution.whitened_penalty
    ranks = jnp.array(penalty.ranks, membership.dtype)
    if reduced.log_taus is not None:
        ranks = jnp.where(jnp.isinf(reduced.log_taus), 0, ranks)
    penalties = precision * penalty.sum_by_term(solution.penalty_residuals**2)
    squares, traces = precision * solution.sum_of_squares, penalty.sum_by_term((whitened**2).sum(1))
    gradient = jnp.append(penalties + traces - ranks, compute_residual_dof(reduced) - squares) / 2

    scores = (membership * solution.penalty_residuals[None]) @ whitened
    cross_traces = membership @ (whitened @ whitened.T) ** 2 @ membership.T
    curvature = jnp.diag(penalties + traces) - 2 * precision * scores @ scores.T - cross_traces
    blocks = [[curvature, -penalties[:, None]], [-penalties[None], squares[None, None]]]
    hessian = jnp.block(blocks) / 2

    # With τ fixed, every term's smoothing changes with the log noise variance.
    jacobian = np.eye(len(penalty.ranks) + 1, dtype=membership.dtype)
    if reduced.log_taus is not None:
        jacobian[:], jacobian[-1] = 0, 1
    if reduced.log_noise is not None:
        jacobian[-1] = 0
    return jacobian @ gradient, jacobian @ hessian @ jacobian.T


def _compute_newton_step(gradient: Array, hessian: Array, is_free: Array) -> Array:
    """Return Newton's step in the free parameters, with negative eigenvalues made positive."""
    hessian = jnp.where(is_free[:, None] & is_free[None], hessian, jnp.eye(len(is_free)))
    scale = lax.rsqrt(jnp.maximum(jnp.abs(jnp.diagonal(hessian)), 1e-12))
    eigenvalues, rotation = lapack.eigh(lax.stop_gradient(scale[:, None] * hessian * scale[None]))
    rotated = (scale * jnp.where(is_free, gradient, 0)) @ rotation
    return -scale * (rotation @ (rotated / jnp.maximum(jnp.abs(eigenvalues), 1e-5)))


def _search_grid(reduced: ReducedLeastSquares, parameters: Array, term: int) -> Array:
    """Return `parameters` with one term's smoothing at its best value on `SMOOTHING_GRID`.

    The evidence at every grid point has a closed form in the penalty spectrum of one solution.
    """
    balanced_smoothing, rows = (
        compute_balanced_smoothing(reduced)[term],
        reduced.penalty.get_term_rows(term),
    )
    solution = solve_penalized(reduced, parameters[:-1].at[term].set(balanced_smoothing))
    spectrum = compute_penalty_spectrum(
        solution.whitened_penalty[rows], solution.penalty_residuals[rows]
    )
    fractions, residuals = spectrum.prior_fractions[None], spectrum.penalty_residuals[None]
    offsets = jnp.asarray(SMOOTHING_GRID, balanced_smoothing.dtype)
    multipliers = jnp.exp(offsets)[:, None]
    precision_ratios = (1 - fractions) + multipliers * fractions
    squares = solution.sum_of_squares + ((multipliers - 1) * residuals**2 / precision_ratios).sum(1)
    rounding_error = get_gram_tolerance() * solution.sum_of_squares
    squares = jnp.maximum(squares, _compute_exact_fit_threshold(reduced) + rounding_error)
    squares = jnp.maximum(squares, reduced.min_sum_of_squares)
    if reduced.log_noise is None:
        deviances = compute_residual_dof(reduced) * jnp.log(squares / squares.min())
    else:
        deviances = (squares - squares.min()) * jnp.exp(-reduced.log_noise)
    # The last term breaks ties in favor of the largest smoothing.
    deviances += jnp.log(precision_ratios / multipliers).sum(1) - 1e-4 * offsets
    return parameters.at[term].set(balanced_smoothing + offsets[deviances.argmin()])


def _propose_start(reduced: ReducedLeastSquares, state: _SearchState) -> Array:
    parameters = state.best.parameters
    if reduced.log_taus is None:
        for term in range(len(reduced.penalty.ranks)):
            parameters = _search_grid(reduced, parameters, term)
        return parameters
    # With τ fixed, the noise explains either the least-squares residuals or all of y.
    uncentered = reduced.target + reduced.design @ reduced.origin_coordinates
    squares = reduced.min_sum_of_squares + jnp.where(
        state.num_rounds == 0, 1e-6 * reduced.target @ reduced.target, uncentered @ uncentered
    )
    return parameters.at[-1].set(jnp.log(squares / reduced.total_weight))


def _find_global_maximum(reduced: ReducedLeastSquares) -> _LocalMaximum:
    """Return the best of a few local maxima, since the evidence can be multimodal."""
    balanced_smoothing, is_tau_fixed = (
        compute_balanced_smoothing(reduced),
        reduced.log_taus is not None,
    )
    max_rounds = 2 if is_tau_fixed else 1 if len(balanced_smoothing) == 1 else MAX_ROUNDS

    def compute_offsets(parameters: Array) -> Array:
        # Beyond the grid a term is linear, so all larger values are equivalent.
        return jnp.minimum(parameters[:-1] - balanced_smoothing, SMOOTHING_GRID[-1].item())

    def run_round(state: _SearchState) -> _SearchState:
        best, is_first, start = state.best, state.num_rounds == 0, _propose_start(reduced, state)
        distance = jnp.abs(compute_offsets(start) - compute_offsets(best.parameters)).max()
        is_new = is_first | (distance > 0.5) | is_tau_fixed
        candidate = lax.cond(
            reduce_all_over_vmap(~is_new), lambda: best, lambda: _find_local_maximum(reduced, start)
        )
        is_better = is_first | is_new & (candidate.log_evidence > best.log_evidence)
        return _SearchState(state.num_rounds + 1, tree_where(is_better, candidate, best), is_better)

    initial = _LocalMaximum(
        jnp.append(balanced_smoothing, 0), jnp.zeros_like(balanced_smoothing[0]), jnp.array(False)
    )
    return lax.while_loop(
        lambda state: state.has_improved & (state.num_rounds < max_rounds),
        run_round,
        _SearchState(jnp.array(0), initial, jnp.array(True)),
    ).best


def _find_local_maximum(reduced: ReducedLeastSquares, start: Array) -> _LocalMaximum:
    """Run Newton's method from `start`, with a trust region for each parameter."""
    balanced_smoothing, tolerance = compute_balanced_smoothing(reduced), _get_tolerance(start)
    lower = jnp.append(balanced_smoothing - MAX_SMOOTHING_OFFSET, -jnp.inf)
    upper = jnp.append(balanced_smoothing + MAX_SMOOTHING_OFFSET, jnp.inf)

    def take_step(state: _NewtonState) -> _NewtonState:
        parameters = state.parameters
        smoothing, log_noise = _unpack_parameters(parameters, reduced)
        solution = solve_penalized(reduced, smoothing)
        if reduced.log_noise is None and reduced.log_taus is None:
            log_noise = jnp.log(solution.sum_of_squares / compute_residual_dof(reduced))
            parameters = parameters.at[-1].set(log_noise)
        gradient, hessian = _compute_derivatives(solution, reduced, log_noise)
        # The evidence is constant where a term is linear or unpenalized.
        is_constant = (jnp.abs(gradient) < tolerance) & (jnp.diagonal(hessian) < 10 * tolerance)
        is_at_bound = (parameters >= upper) & (gradient < 0) | (parameters <= lower) & (
            gradient > 0
        )
        step = _compute_newton_step(gradient, hessian, ~(is_constant | is_at_bound))
        # A step that changes sign follows an overshoot, or is rounding error.
        step_limits = jnp.where(
            step * state.previous_step < 0,
            jnp.minimum(state.step_limits, jnp.abs(state.previous_step)) / 2,
            jnp.minimum(1.3 * state.step_limits, MAX_STEP_LENGTH),
        )
        step = jnp.clip(step, -step_limits, step_limits)
        converged = ~(jnp.abs(step).max() > tolerance)  # A NaN ends the loop too.
        parameters = jnp.clip(parameters + step, lower, upper)
        return _NewtonState(parameters, step_limits, step, state.num_steps + 1, converged)

    step_limits = jnp.full_like(start, MAX_STEP_LENGTH)
    state = lax.while_loop(
        lambda state: ~state.converged & (state.num_steps < MAX_NEWTON_STEPS),
        take_step,
        _NewtonState(start, step_limits, jnp.zeros_like(start), 0, jnp.array(False)),
    )
    smoothing, log_noise = _unpack_parameters(state.parameters, reduced)
    solution = solve_penalized(reduced, smoothing)
    # At an exact fit the steps follow rounding error, and need not converge.
    is_exact = solution.sum_of_squares < _compute_exact_fit_threshold(reduced)
    log_evidence = compute_log_evidence(solution, reduced, smoothing, log_noise)
    return _LocalMaximum(state.parameters, log_evidence, state.converged | is_exact)
