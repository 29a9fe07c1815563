"""The sufficient statistics of a Gaussian mixture."""

from collections.abc import Hashable

import jax
from jax import Array

from jaxstat._core.numerics import linalg
from jaxstat._core.pytree import AdditiveStatistics, InputSchemaMixin, pytree, replace, static
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.input_schema import copy_schema, remove_schema
from jaxstat.conjugate._normal_inverse_wishart_update import Moments
from jaxstat.mixture._protocol import SufficientStatistics


@pytree
class Statistics(Moments, SufficientStatistics, AdditiveStatistics, InputSchemaMixin):
    """Each component's count, sum and scatter. They support `+` and a scalar `*`."""

    covariance: str = static()

    _additive_fields = ("counts", "first_moment", "second_moment")

    @property
    def means(self) -> HostOrDeviceArray:
        """Each component's mean row, of shape `(K, D)`."""
        means = self.transform.unwhiten_points(self.compute_mean_and_scatter()[0])
        return means.export(linalg.diagonal(self.transform.cholesky_factors))

    @property
    def sums(self) -> HostOrDeviceArray:
        """Each component's sum of rows, of shape `(K, D)`."""
        return self.counts[:, None] * self.means

    @property
    def scatter(self) -> Array:
        """Each component's sum of squares about its mean, of shape `(K, D, D)`.

        Only the diagonal is computed for diagonal and spherical covariances.
        """
        _, whitened = self.compute_mean_and_scatter()
        scatter = _transform_scatter(self.transform.cholesky_factors, whitened)
        return linalg.to_dense(scatter, self.first_moment.shape[-1])

    def _get_signature(self) -> Hashable:
        return self.covariance, self.first_moment.shape

    def _add(self, other: "Statistics") -> "Statistics":
        if self.names and other.names and self.names != other.names:
            raise ValueError(f"Statistics of {self.names} and {other.names} cannot be added.")
        total = _add_statistics(remove_schema(self), remove_schema(other))
        return copy_schema(total, self if self.names else other)

    def __repr__(self) -> str:
        return f"Statistics(counts={self.counts}, covariance={self.covariance!r})"


def _transform_scatter(matrix: Array, scatter: Array) -> Array:
    """Return `matrix @ scatter @ matrix.T`."""
    product = linalg.multiply(matrix, scatter)
    return linalg.multiply(matrix, product if linalg.is_diagonal(product) else product.mT)


@jax.jit
def _add_statistics(source: Statistics, target: Statistics) -> Statistics:
    """Return the sum, in the coordinates of `target`."""
    mean, scatter = source.compute_mean_and_scatter()
    mean = target.transform.whiten_points(source.transform.unwhiten_points(mean))
    basis_change = linalg.multiply(target.transform.whitening, source.transform.cholesky_factors)
    scatter = _transform_scatter(basis_change, scatter)
    first_moment = source.counts[:, None] * mean
    second_moment = scatter + linalg.outer(first_moment, mean, scatter)
    return replace(
        target,
        counts=source.counts + target.counts,
        first_moment=first_moment + target.first_moment,
        second_moment=second_moment + target.second_moment,
    )
