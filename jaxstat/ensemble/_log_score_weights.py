"""Weights for predictive densities, from their held-out log scores (Yao et al., 2018)."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.execution import Executor, make_executor, map_items
from jaxstat._core.numerics.double_word import call_in_float64
from jaxstat._core.tracing import is_concrete, to_device
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import (
    check_key,
    check_option,
    validate_integer,
    warn_convergence,
)
from jaxstat._core.validation.arrays import (
    check_values,
    fill_unused_rows,
    validate_float_array,
    validate_sample_weight,
)
from jaxstat.ensemble._active_set import (
    find_duplicate_columns,
    solve_active_set,
    solve_simplex_least_squares,
)
from jaxstat.resample import Bayesian

WeightingMethod = Literal["stacking", "pseudo_bma", "pseudo_bma_plus"]
MAX_NEWTON_STEPS = 100
NUM_BISECTION_STEPS = 20
# What each of ArviZ's scales multiplies a log density by.
ARVIZ_SCALES = {"log": 1, "negative_log": -1, "deviance": -2}


def log_score_weights(
    log_densities: DataLike | Sequence[object] | Mapping[str, object],
    *,
    method: WeightingMethod = "stacking",
    key: Array | None = None,
    num_resamples: int = 4000,
    sample_weight: ArrayLike | None = None,
) -> Array:
    """Weight models by their held-out predictive densities (Yao et al., 2018).

    Args:
        log_densities: `(N, M)`, each from a fit that did not use the row; or a list or dict of the
            models' results from `az.loo(..., pointwise=True)`.
        method: "stacking" maximizes the log score of the mixture. "pseudo_bma" weights each model
            by its own score, and "pseudo_bma_plus" averages that over Bayesian bootstrap resamples.
        key, num_resamples: for "pseudo_bma_plus".
        sample_weight: the weight of each row.

    Returns:
        The weight of each model, `(M,)`.

    Raises:
        ValueError: if a log density is NaN, or a row has zero density under every model.
    """
    check_option("method", method, get_args(WeightingMethod))
    values = validate_float_array("log_densities", _stack_pointwise_results(log_densities))
    if values.ndim != 2 or not values.size:
        raise ValueError(f"log_densities must have shape (rows, models); got {values.shape}.")
    weights = validate_sample_weight(sample_weight, len(values))
    _check_log_densities(fill_unused_rows(values, weights, 0), method)
    row_weights = np.ones(len(values)) if weights is None else weights
    if method == "stacking":
        result, converged = call_in_float64(_maximize_log_score, values, row_weights)
        if is_concrete(converged) and not converged:
            warn_convergence(f"The weights did not converge in {MAX_NEWTON_STEPS} Newton steps.")
    elif method == "pseudo_bma":
        result = call_in_float64(_compute_pseudo_bma, values, row_weights)
    elif key is None:
        raise ValueError('"pseudo_bma_plus" resamples rows, so it requires key=jax.random.key(0).')
    else:
        check_key(key)
        Bayesian()._check_total_copies(weights)
        num_resamples, executor = (
            validate_integer("num_resamples", num_resamples),
            make_executor(values),
        )
        shifted_values = call_in_float64(_subtract_row_maxima, values, row_weights)
        result = _compute_pseudo_bma_plus(key, shifted_values, weights, num_resamples, executor)
    return to_device(result)


def _check_log_densities(values: HostOrDeviceArray, method: WeightingMethod) -> None:
    check_values("log_densities", values, lambda v: v < np.inf, "finite or minus infinity")
    requirement = "finite: every model gives that row zero density"
    check_values("The maximum of log_densities", values.max(1), np.isfinite, requirement)
    if method != "stacking" and is_concrete(values) and np.isinf(np.asarray(values)).any(0).all():
        raise ValueError('Every model gives some row zero density, which only "stacking" allows.')


def _stack_pointwise_results(results: object) -> object:
    """Convert a dict, or a list of ArviZ results or `DataArray`s, to one column per model."""
    if isinstance(results, Mapping):
        results = list(results.values())
    elif not isinstance(results, list | tuple):
        return results
    elif not any(hasattr(result, "dims") or _is_loo_result(result) for result in results):
        if results and getattr(results[0], "size", 0) > len(results):
            raise ValueError(
                f"log_densities is a list of {len(results)} arrays of {results[0].size} values. "
                "Pass one array per model as a dict, or as columns with np.stack(..., 1)."
            )
        return results
    columns = [validate_float_array("log_densities", _get_pointwise(r)).ravel() for r in results]
    if len(lengths := {len(column) for column in columns}) != 1:
        raise ValueError(f"The models must score the same rows; got {sorted(lengths)} rows.")
    return (np if is_concrete(columns) else jnp).stack(columns, 1)


def _is_loo_result(result: object) -> bool:
    return isinstance(getattr(result, "scale", None), str)


def _get_pointwise(result: object) -> object:
    if not _is_loo_result(result):
        return result
    values = getattr(result, "elpd_i", getattr(result, "loo_i", None))
    if values is None:
        raise ValueError("A result lacks its per-row values: call az.loo with pointwise=True.")
    return np.asarray(values) / ARVIZ_SCALES[result.scale]  # type: ignore[attr-defined]


@jax.jit
def _subtract_row_maxima(log_densities: Array, row_weights: Array) -> Array:
    """Rows of weight zero that are not finite become zero."""
    is_retained = (row_weights > 0) | jnp.isfinite(log_densities).all(1)
    log_densities = jnp.where(is_retained[:, None], log_densities, 0)
    return log_densities - lax.stop_gradient(log_densities.max(1, keepdims=True))


@jax.default_matmul_precision("highest")
def _normalize_scores(log_densities: Array, row_weights: Array) -> Array:
    is_finite = log_densities != -jnp.inf
    scores = row_weights @ jnp.where(is_finite, log_densities, 0)
    return jax.nn.softmax(jnp.where(is_finite.all(0), scores, -jnp.inf))


@jax.jit
def _compute_pseudo_bma(log_densities: Array, row_weights: Array) -> Array:
    return _normalize_scores(_subtract_row_maxima(log_densities, row_weights), row_weights)


@jax.jit(static_argnames=("num_resamples", "executor"))
def _compute_pseudo_bma_plus(
    key: Array,
    log_densities: Array,
    row_weights: Array | None,
    num_resamples: int,
    executor: Executor,
) -> Array:
    def weight_models(index: Array) -> Array:
        resample_key = jax.random.fold_in(key, index)
        resample = Bayesian()._sample_weights(resample_key, len(log_densities), row_weights)
        return _normalize_scores(log_densities, resample)

    return map_items(weight_models, num_resamples, executor, sum_results=True) / num_resamples


class _NewtonState(NamedTuple):
    weights: Array
    converged: Array
    decrement: Array
    iteration: Array | int


@jax.jit
@jax.default_matmul_precision("highest")
def _maximize_log_score(log_densities: Array, row_weights: Array) -> tuple[Array, Array]:
    """Return the weights, and whether Newton's method converged.

    To second order about u = 1, -log u is (u - 2)² / 2 plus a constant, so each step is a
    least-squares problem on the simplex.
    """
    densities = jnp.exp(_subtract_row_maxima(log_densities, row_weights))
    fractions = row_weights / row_weights.sum()
    eps = jnp.finfo(fractions.dtype).eps
    max_decrement = 64 * eps  # Below this, the gain in log score is rounding error.
    design = lax.stop_gradient(jnp.where((row_weights > 0)[:, None], densities, 1))
    sqrt_fractions = lax.stop_gradient(jnp.sqrt(fractions))
    is_first, averaging_matrix = find_duplicate_columns(design)

    def compute_columns(weights: Array) -> Array:
        return sqrt_fractions[:, None] * (design / (design @ weights)[:, None] - 2)

    def run_step(state: _NewtonState) -> _NewtonState:
        weights, columns = state.weights, compute_columns(state.weights)
        target = solve_simplex_least_squares(columns, jnp.ones_like(is_first), is_first).weights
        relative_changes = design @ (target - weights) / (design @ weights)
        step_size = _search_step_size(relative_changes, sqrt_fractions**2)
        decrement = sqrt_fractions**2 @ relative_changes**2
        is_flat = (decrement < max_decrement) | jnp.isnan(decrement)
        step_size = jnp.where(is_flat & (relative_changes.min() > -0.5), 1, step_size)
        # The decrement is a mean over rows, so a few densities may still need one more step.
        has_large_change = jnp.abs(relative_changes).max() > eps ** (1 / 3)
        converged = is_flat & (~has_large_change | (state.decrement < max_decrement))
        weights = (1 - step_size) * weights + step_size * target
        return _NewtonState(weights, converged, decrement, state.iteration + 1)

    def compute_gradient(weights: Array, directions: Array) -> Array:
        return -(fractions / (densities @ weights)) @ (densities @ directions)

    uniform_weights = is_first / is_first.sum(dtype=fractions.dtype)
    final = lax.while_loop(
        lambda state: ~state.converged & (state.iteration < MAX_NEWTON_STEPS),
        run_step,
        _NewtonState(uniform_weights, jnp.array(False), jnp.full_like(eps, jnp.inf), 0),
    )
    active_set = solve_active_set(compute_columns(final.weights), final.weights > 0)
    weights = averaging_matrix @ active_set.attach_implicit_gradient(
        final.weights, compute_gradient
    )
    return jnp.where(jnp.isnan(final.decrement), jnp.nan, weights), final.converged


def _search_step_size(changes: Array, fractions: Array) -> Array:
    """Return the t in [0, 1] that maximizes the weighted mean of log(1 + t * changes)."""

    def is_increasing(step_size: Array) -> Array:
        return fractions @ (changes / jnp.maximum(1 + step_size * changes, 1e-30)) >= 0

    def bisect(index: Array, step_size: Array) -> Array:
        midpoint = step_size + 0.5 ** (index + 1).astype(step_size.dtype)
        return jnp.where(is_increasing(midpoint), midpoint, step_size)

    zero = jnp.zeros((), changes.dtype)
    return jnp.where(
        is_increasing(zero + 1), 1, lax.fori_loop(0, NUM_BISECTION_STEPS, bisect, zero)
    )
