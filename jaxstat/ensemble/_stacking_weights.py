"""The weights that minimize the squared error of a combination of held-out predictions."""

import functools
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics.double_word import DoubleWord, call_in_float64
from jaxstat._core.tracing import is_concrete, to_device
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_option
from jaxstat._core.validation.arrays import (
    check_values,
    fill_unused_rows,
    validate_data,
    validate_float_array,
)
from jaxstat.ensemble._active_set import find_duplicate_columns, solve_simplex_least_squares

Constraint = Literal["simplex", "nonnegative", "none"]


def stacking_weights(
    predictions: DataLike,
    y: DataLike,
    *,
    constraint: Constraint = "simplex",
    sample_weight: ArrayLike | None = None,
) -> HostOrDeviceArray:
    """Find the combination of held-out predictions with the least squared error.

    Args:
        predictions: `(N, M)`, or `(N, M, K)` for several responses or classes. A row that is NaN
            for every model is ignored.
        y: `(N,)` or `(N, K)`, with labels one-hot.
        constraint: "simplex" (nonnegative weights that sum to 1), "nonnegative" or "none".
        sample_weight: the weight of each row.

    Returns:
        The weight of each model, `(M,)`.

    Raises:
        ValueError: if the shapes do not match, or a prediction of a used row is not finite.
    """
    check_option("constraint", constraint, get_args(Constraint))
    values = validate_float_array("predictions", predictions)
    targets, weights = validate_data(y, sample_weight, "y")
    if (
        values.ndim < 2
        or not values.size
        or targets.shape != (len(values), *values.shape[2:], 1)[:2]
    ):
        raise ValueError(
            "predictions and y must have shapes (N, M) and (N,), or (N, M, K) and (N, K) with "
            f"labels one-hot; got {values.shape} and {np.shape(y)}."
        )
    xp = np if is_concrete(values, weights) else jnp
    is_predicted = ~xp.isnan(values).reshape(len(values), -1).all(1)
    row_weights = xp.where(is_predicted, 1.0 if weights is None else weights, 0)
    if is_concrete(row_weights) and not row_weights.any():
        raise ValueError("predictions is NaN on every row of positive weight.")
    if is_concrete(values) and not np.isfinite(np.asarray(values)).all():
        used_values = fill_unused_rows(values, row_weights, 0)
        check_values("predictions", used_values, np.isfinite, "finite, or have sample_weight 0")
    values = values.reshape(*values.shape[:2], -1)
    solution = fit_stacking_weights(values, targets, row_weights, constraint)
    return solution.weights.export(solution.weight_scale)


class StackingSolution(NamedTuple):
    weights: DoubleWord
    slack: Array
    """1 minus the sum of the weights."""
    weight_scale: Array
    """The norm of the residuals divided by that of y, which sets the precision of the weights."""


def fit_stacking_weights(
    predictions: HostOrDeviceArray | DoubleWord,
    y: HostOrDeviceArray | DoubleWord,
    row_weights: HostOrDeviceArray,
    constraint: Constraint,
) -> StackingSolution:
    """Solve for `(N, M, K)` predictions and `(N, K)` y, in float64 if they are concrete."""
    solve = functools.partial(_solve_least_squares, constraint=constraint)
    weights, slack, weight_scale = call_in_float64(solve, predictions, y, row_weights)
    return StackingSolution(DoubleWord.split(weights), to_device(slack), to_device(weight_scale))


@jax.jit(static_argnames="constraint")
@jax.default_matmul_precision("highest")
def _solve_least_squares(
    predictions: Array, y: Array, row_weights: Array, constraint: Constraint
) -> tuple[Array, Array, Array]:
    # Combining errors instead of predictions avoids cancellation when y is far from zero. A last
    # model that predicts zero gets the slack, so one problem covers all three constraints.
    num_models = predictions.shape[1]
    errors = jnp.concatenate([y[:, None] - predictions, y[:, None]], 1)
    is_retained = (row_weights > 0) | jnp.isfinite(errors).all((1, 2))
    errors = jnp.where(is_retained[:, None, None], errors, 0).mT.reshape(-1, num_models + 1)
    fractions = jnp.repeat(row_weights / row_weights.sum(), y.shape[1])
    sqrt_fractions = lax.stop_gradient(jnp.sqrt(fractions))[:, None]
    scale = lax.stop_gradient(jnp.abs(sqrt_fractions * errors).max())
    errors /= jnp.where(scale > 0, scale, 1)

    def compute_gradient(weights: Array, directions: Array) -> Array:
        return fractions * (errors @ weights) @ (errors @ directions)

    duplicates = find_duplicate_columns(sqrt_fractions * errors[:, :num_models])
    active_set = solve_simplex_least_squares(
        sqrt_fractions * errors,
        is_nonnegative=jnp.asarray(np.r_[np.full(num_models, constraint != "none"), False]),
        is_allowed=jnp.append(duplicates.is_first, constraint != "simplex"),
    )
    weights = active_set.attach_implicit_gradient(active_set.weights, compute_gradient)
    weights = jnp.where(jnp.isfinite(scale), weights, jnp.nan)
    residuals_and_y = sqrt_fractions * jnp.stack([errors @ weights, errors[:, -1]], 1)
    residual_norm, y_norm = jnp.linalg.norm(residuals_and_y, axis=0)
    model_weights = duplicates.averaging_matrix @ weights[:num_models]
    return model_weights, weights[num_models], lax.stop_gradient(residual_norm / y_norm)
