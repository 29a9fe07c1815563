"""Least squares and ridge regression."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.data.origin import compute_origin_and_range, estimate_median_and_iqr
from jaxstat._core.execution import RowPartition, reduce_rows
from jaxstat._core.numerics import lapack
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes, round_up_to_simd_width
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.float64 import ExactDoubleWord, project_rows
from jaxstat._core.pytree import pytree, replace, tree_where
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arrays import validate_scalar
from jaxstat.learners._learner import Learner, LeaveOneOutResult, fill_weights
from jaxstat.learners._model import Model, is_all_finite
from jaxstat.learners._precision import Precision, get_linear_precision
from jaxstat.learners._whitening import Whitening, compute_whitening

MAX_BLOCK_ROWS = 2048
# Up to this many columns, all resamples share the rows' outer products in one matrix product.
MAX_OUTER_PRODUCT_COLUMNS = 32
# A resample is whitened again if its Gram matrix has a smaller relative Cholesky pivot.
MIN_PIVOT = 0.01


@pytree
class LinearModel(Model):
    """`offsets + slopes @ (row - center)`."""

    center: DoubleWord
    offsets: Array
    slopes: Array | DoubleWord
    """`DoubleWord` if the columns are so collinear that the product needs float64."""
    _shared_fields = ("center",)

    def __call__(self, rows: DoubleWord) -> Array:
        return self.offsets[:, None] + project_rows(self.slopes, rows, self.center)

    @property
    def intercepts(self) -> Array:
        """`(K,)`. Read it under `call_in_float64`, which converts `DoubleWord` fields to arrays."""
        slopes, center = cast(tuple[Array, Array], (self.slopes, self.center))
        return self.offsets - (slopes * center[..., None, :]).sum(-1)

    @property
    def requires_exact_rows(self) -> bool:
        return isinstance(self.slopes, DoubleWord)

    def has_converged(self) -> Array:
        return is_all_finite(self)


@pytree
class LinearFeatures:
    rows: DoubleWord
    whitening: Whitening
    center: DoubleWord
    """A typical row, at which the model's offsets are evaluated."""


class LinearSolution(NamedTuple):
    offsets: Array
    slopes: Array | DoubleWord
    is_well_conditioned: Array
    gram_cholesky: Array

    def mask_slopes(self) -> Array | DoubleWord:
        """Return `slopes`, or NaN if the normal equations were ill-conditioned."""
        return jax.tree.map(lambda a: jnp.where(self.is_well_conditioned, a, jnp.nan), self.slopes)


def validate_ridge(ridge: float | Array) -> HostOrDeviceArray:
    """Return `ridge` as a finite, non-negative scalar."""
    return validate_scalar(
        "ridge", ridge, lambda r: (r >= 0) & (r < np.inf), "finite and at least 0"
    )[()]


@pytree
class Linear(Learner[LinearFeatures, tuple[LinearFeatures, Array]]):
    """Least squares with an intercept.

    If the design is rank deficient, the standardized coefficients have minimum norm.

    Args:
        ridge: this times the sum of the squared coefficients is added to the squared error.

    Raises:
        ValueError: if `ridge` is not a finite, non-negative scalar.
    """

    ridge: HostOrDeviceArray
    _convergence_hint = (
        "The linear fit is not finite: x or y contains NaN, or values near the largest float."
    )

    def __init__(self, ridge: float | Array = 0) -> None:
        vars(self).update(ridge=validate_ridge(ridge))

    def __repr__(self) -> str:
        return f"Linear(ridge={self.ridge})"

    def _measure_precision(
        self, rows: HostOrDeviceArray, weights: HostOrDeviceArray | None
    ) -> Precision:
        return get_linear_precision(rows, weights)

    def _supports_closed_form_loo(self, num_rows: int, num_columns: int) -> bool:
        return True

    def _prepare(self, rows: DoubleWord, weights: Array | None) -> LinearFeatures:
        masked_rows, whitening = (
            compute_origin_and_range(rows, weights)[0],
            self._compute_whitening(rows, weights),
        )
        if not isinstance(rows, ExactDoubleWord):
            return LinearFeatures(masked_rows, whitening, estimate_median_and_iqr(rows, weights)[0])
        # The medians of collinear columns are far from all rows, so use the most central row.
        distances = (whitening(masked_rows) ** 2).sum(0)
        index = jnp.where(True if weights is None else weights > 0, distances, jnp.inf).argmin()
        return LinearFeatures(masked_rows, whitening, DoubleWord(rows.high, rows.low)[:, index])

    def _fit(
        self, key: Array, features: LinearFeatures, y: Array, weights: Array | None
    ) -> LinearModel:
        return self._fit_with_fallback(features, y, weights, use_outer_products=False)

    def _fit_resample(
        self, key: Array, shared: tuple[LinearFeatures, Array], weights: Array
    ) -> LinearModel:
        features, y = shared
        use_outer_products = len(features.rows.high) <= MAX_OUTER_PRODUCT_COLUMNS
        return self._fit_with_fallback(features, y, weights, use_outer_products)

    def _leave_one_out(
        self, features: LinearFeatures, y: Array, weights: Array
    ) -> LeaveOneOutResult:
        rows, whitening = features.rows, features.whitening
        solution = self._solve(features, y, weights, use_outer_products=False)
        model = LinearModel(features.center, solution.offsets, solution.mask_slopes())
        identity = jnp.eye(len(solution.gram_cholesky))
        inverse_factor = lapack.solve_triangular(solution.gram_cholesky, identity, lower=True)
        orthonormal_design = inverse_factor @ whitening(rows)
        leverages = weights / whitening.total_weight * (orthonormal_design**2).sum(0)
        factors = leverages / jnp.maximum(1 - leverages, MIN_PIVOT)
        return LeaveOneOutResult(model, (model(rows) - y) * factors[None], leverages, len(identity))

    def _compute_whitening(self, rows: DoubleWord, weights: Array | None) -> Whitening:
        sqrt_penalty = jnp.full(len(rows.high), self.ridge**0.5, get_float_dtype())
        return compute_whitening(rows, fill_weights(weights, rows.high), sqrt_penalty)

    def _fit_with_fallback(
        self, features: LinearFeatures, y: Array, weights: Array | None, use_outer_products: bool
    ) -> LinearModel:
        """Solve in the prepared coordinates, or whiten again if they are ill-conditioned."""
        solution = self._solve(features, y, weights, use_outer_products)
        parameters, is_valid = (solution.offsets, solution.slopes), solution.is_well_conditioned

        def solve_with_new_whitening() -> tuple[Array, Array | DoubleWord]:
            whitening = self._compute_whitening(features.rows, weights)
            retry = self._solve(replace(features, whitening=whitening), y, weights, False)
            return tree_where(is_valid, parameters, (retry.offsets, retry.mask_slopes()))

        offsets, slopes = lax.cond(
            reduce_all_over_vmap(is_valid), lambda: parameters, solve_with_new_whitening
        )
        return LinearModel(features.center, offsets, slopes)

    def _solve(
        self, features: LinearFeatures, y: Array, weights: Array | None, use_outer_products: bool
    ) -> LinearSolution:
        """Solve the normal equations in whitened coordinates."""
        whitening, num_coefficients = features.whitening, len(features.rows.high) + 1
        products = _sum_cross_products(features, y, weights, use_outer_products)
        # With no ridge penalty, columns of tiny scale would overflow this product.
        sqrt_penalty = jnp.where(self.ridge > 0, whitening.penalty_transform, 0)
        penalty = (self.ridge / whitening.total_weight * sqrt_penalty) @ sqrt_penalty.T
        penalty += jnp.diag(~whitening.is_retained * products[0, 0])
        gram = products[:, :num_coefficients].at[1:, 1:].add(penalty)
        pivots = jnp.diagonal(lapack.cholesky(lax.stop_gradient(gram))) ** 2
        is_valid = (pivots > MIN_PIVOT * jnp.maximum(jnp.diagonal(gram), gram[0, 0])).all()
        factor = lapack.cholesky(jnp.where(is_valid, gram, jnp.eye(num_coefficients)))
        forward = lapack.solve_triangular(factor, products[:, num_coefficients:], lower=True)
        coefficients = lapack.solve_triangular(factor, forward, lower=True, trans="T")
        slopes = whitening.compute_slopes(coefficients[1:].T)
        # An outlier moves the mean far from the other rows, where an offset would lose precision.
        shifts = project_rows(slopes, features.center[:, None], whitening.center)[:, 0]
        return LinearSolution(coefficients[0] + shifts, slopes, is_valid, factor)


def _sum_cross_products(
    features: LinearFeatures, y: Array, weights: Array | None, use_outer_products: bool
) -> Array:
    """Return `XᵀW [X, y] / total_weight`, for the whitened design matrix X."""

    def sum_block(index: Array, block: tuple[DoubleWord, Array], weights: Array) -> Array:
        rows, y = block
        design, fractions = features.whitening(rows), weights / features.whitening.total_weight
        augmented = jnp.concatenate([design, y])
        if not use_outer_products:
            return (design * fractions[None]) @ augmented.T
        i, j = np.triu_indices(len(design), m=len(augmented))
        sums = (design[i] * augmented[j]) @ fractions
        upper = jnp.zeros((len(design), len(augmented))).at[i, j].set(sums)
        return upper.at[:, : len(design)].add(jnp.triu(upper[:, : len(design)], 1).T)

    block_size = round_up_to_simd_width(compute_batch_sizes(y.shape[1], MAX_BLOCK_ROWS)[1])
    return reduce_rows(
        sum_block, RowPartition((features.rows, y), weights=weights), block_size
    ).rounded()
