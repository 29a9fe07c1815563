"""Multinomial logistic regression."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.data.origin import compute_origin_and_range, estimate_median_and_iqr
from jaxstat._core.numerics.compiler_workarounds import attach_jvp
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.learners._learner import Learner, fill_weights
from jaxstat.learners._linear import LinearModel, validate_ridge
from jaxstat.learners._logistic_solver import LogisticProblem, expand_contrasts, solve_newton_cg
from jaxstat.learners._model import is_all_finite
from jaxstat.learners._precision import Precision, get_linear_precision
from jaxstat.learners._whitening import Whitening, compute_column_moments, compute_whitening

# The default prior standard deviation of a standardized coefficient.
PRIOR_STD = 2.5
# Keeps the intercept of an empty class finite.
INTERCEPT_RIDGE = 1e-5
# A row is downweighted in the whitening beyond this many interquartile ranges from the median.
OUTLIER_DISTANCE = 30


@pytree
class LogisticModel(LinearModel):
    """The softmax of a linear model."""

    converged: Array

    def __call__(self, rows: DoubleWord) -> Array:
        return jax.nn.softmax(super().__call__(rows), axis=0)

    def has_converged(self) -> Array:
        return self.converged & is_all_finite(self)


@pytree
class LogisticFeatures:
    rows: DoubleWord
    whitening: Whitening
    design: Array
    sqrt_penalty: Array
    """`(D,)`: the square root of each column's penalty under the prepared weights."""


@pytree
class Logistic(Learner[LogisticFeatures, tuple[LogisticFeatures, Array]]):
    """Logistic regression for any number of classes.

    Args:
        ridge: half this times the squared coefficients is added to the negative log-likelihood;
            it is 1 / C in scikit-learn. By default, a weak penalty on the standardized coefficients
            keeps them finite for separable classes, in any units.

    Raises:
        ValueError: if `ridge` is neither None nor a finite, non-negative scalar.
    """

    ridge: HostOrDeviceArray | None
    classifies = True
    _convergence_hint = (
        "Logistic regression did not converge. If the classes are linearly separable, the "
        "coefficients are unbounded: increase ridge, or use its default."
    )

    def __init__(self, ridge: float | Array | None = None) -> None:
        vars(self).update(ridge=None if ridge is None else validate_ridge(ridge))

    def __repr__(self) -> str:
        return f"Logistic(ridge={self.ridge})"

    def _measure_precision(
        self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None
    ) -> Precision:
        return get_linear_precision(rows, weights)

    def _prepare(self, rows: DoubleWord, weights: Array | None) -> LogisticFeatures:
        weights = fill_weights(weights, rows.high)
        rows = compute_origin_and_range(rows, weights)[0]
        # Outlying rows contribute little curvature, so they must not dominate the whitening.
        median, iqr = estimate_median_and_iqr(rows, weights)
        max_distance = jnp.where(iqr > 0, OUTLIER_DISTANCE * iqr, jnp.inf)[:, None]
        distances = (jnp.abs(lax.stop_gradient(rows) - median[:, None]) / max_distance).max(0)
        robust_weights = weights / jnp.clip(distances, 1, 1e12) ** 2
        sqrt_penalty = self._compute_sqrt_penalty(rows, robust_weights)
        whitening = compute_whitening(rows, robust_weights, sqrt_penalty, self.ridge is None)
        return LogisticFeatures(rows, whitening, whitening(rows), sqrt_penalty)

    def _fit(
        self, key: Array, features: LogisticFeatures, y: Array, weights: Array | None
    ) -> LogisticModel:
        weights, whitening = fill_weights(weights, y), features.whitening
        sqrt_penalty = self._compute_sqrt_penalty(features.rows, weights)
        total_weight = weights.sum()
        # A column that is constant in this resample stays penalized, so its coefficient is zero.
        sqrt_penalty = jnp.where(sqrt_penalty > 0, sqrt_penalty, features.sqrt_penalty)
        factor = whitening.penalty_transform * sqrt_penalty[None]
        # Two classes have one coefficient vector, which their contrast divides between them.
        factor = jnp.pad(factor * jnp.sqrt((2 if len(y) == 2 else 1) / total_weight), (1, 0))
        intercept_penalty = INTERCEPT_RIDGE / jnp.maximum(total_weight, (weights > 0).sum())
        factor = factor.at[0, 0].set(jnp.sqrt(intercept_penalty))
        problem = LogisticProblem(features.design, y, weights / total_weight, factor)
        contrasts, converged = solve_newton_cg(problem)
        coefficients = expand_contrasts(contrasts)
        slopes = whitening.compute_slopes(coefficients[:, 1:])
        return LogisticModel(whitening.center, coefficients[:, 0], slopes, converged)

    def _compute_sqrt_penalty(self, rows: DoubleWord, weights: Array) -> Array:
        if self.ridge is not None:
            return jnp.full_like(rows.high[:, 0], self.ridge**0.5)
        # Weights with a mean below 1 are relative, and do not reduce the sample size.
        mean_weight = jnp.minimum(weights.sum() / (weights > 0).sum(), 1)

        def compute_std(rows: DoubleWord, weights: Array) -> Array:
            return compute_column_moments(rows, weights).std

        # Run sequentially, a batch of fits stores one copy of the rows instead of one per fit.
        sequential = attach_jvp(compute_std, jax.custom_batching.sequential_vmap(compute_std))
        return sequential(rows, weights) * jnp.sqrt(mean_weight) / PRIOR_STD
