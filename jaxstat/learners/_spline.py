"""The additive spline as a learner."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxstat._core.data.origin import compute_origin_and_range, estimate_median_and_iqr
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.arrays import check_values, validate_float_array, validate_positive
from jaxstat.learners._learner import Learner, LeaveOneOutResult, fill_weights
from jaxstat.learners._model import Model, is_all_finite
from jaxstat.spline._basis import BSpline, compute_design_matrix
from jaxstat.spline._fit_result import Fit
from jaxstat.spline._growth import flag_underfit_terms, grow_fit, mark_underfit
from jaxstat.spline._knots import DEFAULT_NUM_BASIS
from jaxstat.spline._leave_one_out import leave_one_out
from jaxstat.spline._problem import SplineOptions, SplineProblem
from jaxstat.spline._solver import fit_problem
from jaxstat.spline._validation import build_problem

# A resample is solved to this fraction of its sampling error.
RESAMPLE_TOLERANCE = 1e-3
# With several terms, leave-one-out reselects each τ to first order. That is accepted for the rows
# that it shifts by less than this many noise standard deviations,
MAX_FIRST_ORDER_SHIFT = 0.005
# and at most this many of the other rows are refitted.
MAX_RESELECTION_REFITS = 64


@pytree
class SplineModel(Model):
    """`offsets + coefficients @ basis_functions(row - origin)`."""

    origin: DoubleWord
    bases: tuple[BSpline, ...]
    offsets: Array
    coefficients: Array
    converged: Array
    _shared_fields = "origin", "bases"

    def __call__(self, rows: DoubleWord) -> Array:
        design_matrix = compute_design_matrix(
            self.bases, DoubleWord(rows - self.origin[:, None], None)
        )
        values = jnp.matmul(self.coefficients, design_matrix, precision="highest")
        return self.offsets[:, None] + values

    def has_converged(self) -> Array:
        return self.converged & is_all_finite(self.coefficients)


@pytree
class SplineFeatures:
    x: Array
    """`(D, N)`: the rows minus `origin`."""
    origin: DoubleWord


class WhitenedSplineProblem(NamedTuple):
    """Coordinates in which the full fit's precision is the identity, and a resample's nearly so."""

    full_model: SplineModel
    factors: Array
    """`(K, C, W)`: maps whitened coordinates to coefficients."""
    design_matrix: Array
    """`(K, W, N)`."""
    y: Array
    weights: Array
    y_range: Array
    tolerance: Array


@pytree
class Spline(Learner[SplineFeatures, WhitenedSplineProblem]):
    """`spline.fit` under the roughness prior: a sum of smooth curves, one per column.

    A bag selects its knots, τ and noise variance once, from all the data, because the repeated rows
    of a resample would cause undersmoothing. A column that is constant in a fold has no term there.

    Args:
        num_basis: the basis size, for all columns or for each. By default it is increased as in
            `spline.fit`, to one size for all folds.
        tau: the prior scale of the roughness; by default it is estimated.
        noise_variance: by default it is estimated.

    Raises:
        ValueError: if `tau` is negative, or `noise_variance` is not positive.
    """

    num_basis: int | tuple[int, ...] | None = static()
    tau: HostOrDeviceArray | None
    noise_variance: HostOrDeviceArray | None
    _convergence_hint = (
        "The spline fit is not identified, its search for tau did not converge, or its basis is "
        "too small and could not grow. Drop collinear columns, or pass more rows, a larger "
        "num_basis or a finite tau."
    )

    def __init__(
        self,
        num_basis: int | Sequence[int] | None = None,
        *,
        tau: ArrayLike | None = None,
        noise_variance: ArrayLike | None = None,
    ) -> None:
        if tau is not None:
            check_values(
                "tau", tau := validate_float_array("tau", tau), lambda t: t >= 0, "at least 0"
            )
        if noise_variance is not None:
            noise_variance = validate_positive("noise_variance", noise_variance)
        sizes = np.asarray(num_basis)
        num_basis = tuple(sizes.ravel().tolist()) if sizes.ndim else num_basis
        vars(self).update(num_basis=num_basis, tau=tau, noise_variance=noise_variance)

    def __repr__(self) -> str:
        return f"Spline({self.num_basis}, tau={self.tau}, noise_variance={self.noise_variance})"

    def _adapt_to_data(self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None) -> Self:
        if is_concrete(rows, weights):
            used = np.asarray(rows)[slice(None) if weights is None else np.asarray(weights) > 0]
            if (is_constant := (used == used[0]).all(0)).any():
                raise ValueError(f"Column {is_constant.argmax()} of x is constant: drop it.")
        return self

    def _supports_closed_form_loo(self, num_rows: int, num_columns: int) -> bool:
        # With few rows the fit nearly interpolates, and the closed form loses its precision.
        sizes = np.ravel(self.num_basis or DEFAULT_NUM_BASIS)
        num_coefficients = sizes.sum() * (num_columns if len(sizes) == 1 else 1)
        has_scalar_noise = self.noise_variance is None or self.noise_variance.ndim == 0
        return has_scalar_noise and bool(num_rows > 2 * num_coefficients)

    def _increase_capacity(
        self, features: SplineFeatures, y: Array, weights: Array | None
    ) -> Self | None:
        if not self._options.is_growable:
            return None
        fit = grow_fit(self._build_problem(features, y, weights), "roughness").fit
        num_basis = tuple(basis.num_basis for basis in fit.bases)
        return replace(self, num_basis=num_basis) if fit.converged.all() else None

    def _prepare(self, rows: DoubleWord, weights: Array | None) -> SplineFeatures:
        origin = estimate_median_and_iqr(rows, weights)[0]
        return SplineFeatures(compute_origin_and_range(rows, weights)[0] - origin[:, None], origin)

    def _fit(
        self, key: Array, features: SplineFeatures, y: Array, weights: Array | None
    ) -> SplineModel:
        problem = self._build_problem(features, y, weights)
        return self._build_model(problem, fit_problem(problem), features.origin)

    def _leave_one_out(
        self, features: SplineFeatures, y: Array, weights: Array
    ) -> LeaveOneOutResult:
        problem, x = self._build_problem(features, y, weights), features.x
        fit, prediction_shifts, leverages, reselection_shifts = leave_one_out(problem)
        # Omitting the unique minimum or maximum of a column moves the knots.
        signed_x = jnp.where((weights > 0)[None], jnp.concatenate([x, -x]), -jnp.inf)
        is_extreme = signed_x == signed_x.max(1, keepdims=True)
        is_unique_extreme = (is_extreme & (is_extreme.sum(1, keepdims=True) == 1)).any(0)
        result = LeaveOneOutResult(
            self._build_model(problem, fit, features.origin),
            prediction_shifts,
            leverages=jnp.where(is_unique_extreme, 1, leverages.max(0)),
            max_refits=fit.distribution.mean.size + len(is_extreme),
        )
        if len(x) == 1 or self.tau is not None:
            return result
        return replace(
            result,
            approximation_errors=reselection_shifts.max(0) / MAX_FIRST_ORDER_SHIFT,
            max_refits=result.max_refits + MAX_RESELECTION_REFITS,
        )

    def _prepare_resampling(
        self, features: SplineFeatures, y: Array, weights: Array | None
    ) -> WhitenedSplineProblem:
        problem = self._build_problem(features, y, weights)
        fit = fit_problem(problem)
        model = self._build_model(problem, fit, features.origin)
        factors = fit.distribution.factor / fit.distribution.noise_std[..., None]
        design_matrix = compute_design_matrix(model.bases, DoubleWord(features.x, None))
        weights, whitened = fill_weights(weights, y), factors.mT @ design_matrix[None]
        y_range = jnp.maximum(jnp.ptp(y, 1, keepdims=True), jnp.finfo(y.dtype).tiny)
        residuals = (y - model.offsets[:, None] - model.coefficients @ design_matrix) / y_range
        variance = jnp.average(residuals**2, 1, weights).min()
        tolerance = lax.stop_gradient(RESAMPLE_TOLERANCE * jnp.sqrt(len(design_matrix) * variance))
        return WhitenedSplineProblem(model, factors, whitened, y, weights, y_range, tolerance)

    def _fit_resample(
        self, key: Array, shared: WhitenedSplineProblem, weights: Array
    ) -> SplineModel:
        design_matrix, eps = shared.design_matrix, float(jnp.finfo(shared.y.dtype).eps)

        def multiply_by_precision(vector: Array) -> Array:
            values = (weights - shared.weights)[None] * jnp.einsum(
                "kwn,kw->kn", design_matrix, vector
            )
            return (1 + 100 * eps) * vector + jnp.einsum("kwn,kn->kw", design_matrix, values)

        offsets = jnp.average(shared.y, 1, weights)
        weighted_y = weights[None] * (shared.y - offsets[:, None]) / shared.y_range
        right_side = jnp.einsum("kwn,kn->kw", design_matrix, weighted_y)
        # Starting from the full fit would be faster, but a direction that the resample does not
        # determine would then depend on the out-of-bag rows.
        solution, _ = cg(multiply_by_precision, right_side, tol=10 * eps, atol=shared.tolerance)
        coefficients = shared.y_range * jnp.einsum("kcw,kw->kc", shared.factors, solution)
        return replace(shared.full_model, offsets=offsets, coefficients=coefficients)

    @property
    def _options(self) -> SplineOptions:
        return SplineOptions(self.num_basis, tau=self.tau, noise_variance=self.noise_variance)

    def _build_problem(
        self, features: SplineFeatures, y: Array, weights: Array | None
    ) -> SplineProblem:
        return build_problem(features.x.T, y.T, self._options, weights, drop_constant=True)

    def _build_model(self, problem: SplineProblem, fit: Fit, origin: DoubleWord) -> SplineModel:
        if self._options.is_growable:
            fit = mark_underfit(fit, flag_underfit_terms(problem, fit))
        coefficients = fit.distribution.scale[:, None] * fit.distribution.mean
        offsets = fit.distribution.origin.rounded()
        return SplineModel(origin, fit.bases, offsets, coefficients, fit.converged.all())
