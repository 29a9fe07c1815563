"""The Gaussian linear regression update, as least squares with pseudo-observations for the prior.

It uses a QR factorization: the normal equations would square the condition number, which loses too
much precision in float32. `LinearRegression` and the spline are both built on it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxstat._core.numerics import lapack, linalg
from jaxstat._core.pytree import AdditiveStatistics, pytree, replace
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import HostOrDeviceArray


@pytree
class QRSolution:
    """The factorization `orthonormal @ upper` of a design matrix, and the target's projection."""

    orthonormal: Array
    upper: Array
    """The posterior precision is `upperᵀ @ upper` divided by the noise variance."""
    projected_target: Array
    """The posterior mean is `upper⁻¹ @ projected_target`."""
    residuals: Array

    def compute_log_determinant(self) -> Array:
        """Return the log of the absolute determinant of `upper`."""
        return jnp.log(jnp.abs(jnp.diagonal(self.upper))).sum()


class CompressedRows(NamedTuple):
    """A square least-squares problem that is equivalent to a taller one."""

    design: Array
    target: Array
    min_sum_of_squares: Array
    """The residual sum of squares of the taller problem at its solution."""


def solve_stacked_least_squares(
    prior_design: Float[Array, "prior columns"],
    prior_target: Float[Array, " prior"],
    design: Float[Array, "rows columns"],
    target: Float[Array, " rows"],
) -> QRSolution:
    """Solve least squares on the prior's pseudo-observations stacked above the data."""
    orthonormal, upper = lapack.qr(jnp.concatenate([prior_design, design]))
    stacked_target = jnp.concatenate([prior_target, target])
    projected_target = jnp.matmul(stacked_target, orthonormal, precision="highest")
    residuals = stacked_target - jnp.matmul(orthonormal, projected_target, precision="highest")
    return QRSolution(orthonormal, upper, projected_target, residuals)


@jax.custom_jvp
def keep_tangent_only(value: Array) -> Array:
    """Return zeros that have the derivatives of `value`."""
    # Unlike plain zeros this is batched under vmap, as its tangent is; XLA still removes `value`.
    return jnp.where(False, value, 0)


keep_tangent_only.defjvps(lambda tangent, result, value: tangent)


def get_gram_tolerance() -> float:
    """Return the relative rounding error of a Gram matrix accumulated in the working precision."""
    return 16 * float(jnp.finfo(get_float_dtype()).eps)


@pytree
class RegressionStatistics(AdditiveStatistics):
    """The sufficient statistics of linear regression, for a design H, responses y and weights W.

    They support `+` and a scalar `*`, and `LinearRegression.update` accepts them as data. They are
    stored for the residuals r = y - H `reference_coefficients`, which avoids cancellation.
    """

    count: Array
    """The total weight."""
    gram: Array
    """HᵀWH."""
    residual_cross_product: Array
    """HᵀWr."""
    residual_sum_of_squares: Array
    """rᵀWr."""
    reference_coefficients: Array
    _additive_fields = "count", "gram", "residual_cross_product", "residual_sum_of_squares"

    @property
    def cross(self) -> Array:
        """HᵀWy."""
        return self.recenter(jnp.zeros_like(self.reference_coefficients)).residual_cross_product

    @property
    def squares(self) -> Array:
        """yᵀWy."""
        return self.recenter(jnp.zeros_like(self.reference_coefficients)).residual_sum_of_squares

    def recenter(self, coefficients: HostOrDeviceArray) -> "RegressionStatistics":
        """Return the statistics of the same data with `coefficients` as the reference."""
        shift = jnp.asarray(coefficients) - self.reference_coefficients
        cross_product = self.residual_cross_product - linalg.dot(self.gram, shift[:, None])[:, 0]
        decrease = (shift * (self.residual_cross_product + cross_product)).sum()
        return replace(
            self,
            residual_cross_product=cross_product,
            residual_sum_of_squares=self.residual_sum_of_squares - decrease,
            reference_coefficients=coefficients,
        )

    def __repr__(self) -> str:
        return f"RegressionStatistics(count={self.count}, num_columns={self.gram.shape[-1]})"

    def _get_signature(self) -> tuple[int, ...]:
        return self.gram.shape

    def _add(self, other: "RegressionStatistics") -> "RegressionStatistics":
        aligned = self.recenter(other.reference_coefficients)
        sums = {
            name: getattr(aligned, name) + getattr(other, name) for name in self._additive_fields
        }
        return replace(other, **sums)


def compress_statistics(
    statistics: RegressionStatistics, tolerance: Array | float
) -> CompressedRows:
    """Return a square least-squares problem that has these statistics.

    Eigenvectors of the Gram matrix whose eigenvalues are below its rounding error become zero rows.
    That relative error is at least `tolerance`; a negative eigenvalue shows that it is larger.
    """
    diagonal = jnp.diagonal(statistics.gram)
    scale = jnp.sqrt(jnp.where(diagonal > jnp.finfo(diagonal.dtype).tiny ** 0.8, diagonal, 1))
    eigenvalues, eigenvectors = lapack.eigh(statistics.gram / scale[:, None] / scale[None])
    is_resolved = eigenvalues > jnp.maximum(tolerance * eigenvalues[-1], -4 * eigenvalues[0])
    singular_values = jnp.sqrt(jnp.where(is_resolved, eigenvalues, 1))
    design = jnp.where(is_resolved, singular_values, 0)[:, None] * eigenvectors.T * scale[None]
    rotated = linalg.dot((statistics.residual_cross_product / scale)[None], eigenvectors)[0]
    residuals = jnp.where(is_resolved, rotated / singular_values, 0)
    min_sum_of_squares = jnp.maximum(statistics.residual_sum_of_squares - (residuals**2).sum(), 0)
    target = residuals + linalg.dot(design, statistics.reference_coefficients[:, None])[:, 0]
    return CompressedRows(design, target, min_sum_of_squares)
