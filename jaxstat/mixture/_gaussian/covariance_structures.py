"""The covariance structures, each of which stores its Cholesky factors in its own shape.

Full is `(K, D, D)`, tied `(1, D, D)`, diagonal `(K, D, 1)` and spherical `(K, 1, 1)`, so one
formula serves them all by broadcasting.
"""

import math
from collections.abc import Callable
from typing import ClassVar, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstat._core.numerics import linalg
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.validation.arguments import check_option
from jaxstat.mixture._data.dataset import Dataset

type CovarianceType = Literal["full", "tied", "diag", "spherical"]

PARAMETER_NAMES = ("weights", "means", "covariances")
# A component with fewer rows may be a random alignment.
MIN_COMPONENT_ROWS = 5


class CovarianceStructure:
    """A constraint on the components' covariance matrices."""

    name: ClassVar[CovarianceType]
    is_dense: ClassVar[bool] = False
    """Whether columns may be correlated within a component."""
    is_shared: ClassVar[bool] = False
    """Whether all components have the same covariance."""
    is_isotropic: ClassVar[bool] = False
    """Whether all columns have the same variance."""
    pooled_axes: ClassVar[tuple[int, ...]] = ()
    """The axes of a `(K, D, ...)` array along which one variance applies."""

    def get_factor_shape(self, num_components: int, dim: int) -> tuple[int, int, int]:
        """Return the shape of the stored Cholesky factors."""
        return (
            1 if self.is_shared else num_components,
            1 if self.is_isotropic else dim,
            dim if self.is_dense else 1,
        )

    def count_parameters(
        self, num_components: int | Array, dim: int, fixed_names: tuple[str, ...] = ()
    ) -> int | Array:
        """Return the number of free parameters of a mixture with this structure."""
        _, num_rows, num_columns = self.get_factor_shape(1, dim)
        num_factors = 1 if self.is_shared else num_components
        counts: dict[str, int | Array] = {
            "weights": num_components - 1,
            "means": num_components * dim,
            "covariances": num_factors * num_rows * (num_columns + 1) // 2,
        }
        return sum((counts[name] for name in counts if name not in fixed_names), start=0)

    def count_stored_values(self, num_components: int, dim: int) -> int:
        """Return the number of scalars in one mixture; each mean has two words."""
        factor_shape = self.get_factor_shape(num_components, dim)
        return num_components * (2 * dim + 1) + math.prod(factor_shape)

    def project_factors(self, factors: Array, num_components: int, dim: int) -> Array:
        """Return `factors` in this structure's shape, with the same total variance."""
        if self.is_dense:
            factors = linalg.to_dense(factors, dim)
        else:
            factors = linalg.compute_marginal_std(factors)[..., None]
        if self.is_isotropic:
            scale = factors.max(-2, keepdims=True)
            factors = scale * jnp.sqrt(((factors / scale) ** 2).mean(-2, keepdims=True))
        return jnp.broadcast_to(factors, self.get_factor_shape(num_components, dim))

    def pool(self, values: Array) -> Array:
        """Sum `(K, D, ...)` terms over the entries that share a variance."""
        return values.sum(self.pooled_axes, keepdims=True) if self.pooled_axes else values

    def pool_counts(self, counts: Array, dim: int) -> Array:
        """Return the number of observations of each variance."""
        return counts

    def get_prior_exponent(self, num_components: int, dim: int) -> int:
        """Return what the mode adds to `dof`: the prior's own power, and 1 per dependent mean."""
        raise NotImplementedError

    def find_redundant_columns(self, dataset: Dataset) -> Array:
        """Return which columns leave this structure no variance to estimate."""
        return dataset.is_dependent if self.is_dense else dataset.is_constant

    def count_factor_rows(self, weights: Array, num_rows: Array, num_active: int | Array) -> Array:
        """Return for each factor a number of rows that must exceed its rank."""
        return jnp.full(1, jnp.inf)

    def get_min_component_rows(self, rank: Array) -> ArrayLike:
        """Return the number of rows below which a component may be spurious."""
        return MIN_COMPONENT_ROWS


class FullCovariance(CovarianceStructure):
    name, is_dense = "full", True

    def get_prior_exponent(self, num_components: int, dim: int) -> int:
        return dim + 2

    def count_factor_rows(self, weights: Array, num_rows: Array, num_active: int | Array) -> Array:
        return weights * num_rows

    def get_min_component_rows(self, rank: Array) -> ArrayLike:
        return jnp.maximum(MIN_COMPONENT_ROWS, 2 * rank + 2)


class TiedCovariance(CovarianceStructure):
    name, is_dense, is_shared, pooled_axes = "tied", True, True, (0,)

    def pool_counts(self, counts: Array, dim: int) -> Array:
        return counts.sum(keepdims=True)

    def get_prior_exponent(self, num_components: int, dim: int) -> int:
        return dim + 1 + num_components

    def count_factor_rows(self, weights: Array, num_rows: Array, num_active: int | Array) -> Array:
        return jnp.full(1, num_rows - num_active + 1)

    def get_min_component_rows(self, rank: Array) -> ArrayLike:
        return 0.5


class DiagonalCovariance(CovarianceStructure):
    name = "diag"

    def get_prior_exponent(self, num_components: int, dim: int) -> int:
        return 3


class SphericalCovariance(CovarianceStructure):
    name, is_isotropic, pooled_axes = "spherical", True, (1,)

    def pool_counts(self, counts: Array, dim: int) -> Array:
        return counts * dim

    def get_prior_exponent(self, num_components: int, dim: int) -> int:
        return dim + 2

    def find_redundant_columns(self, dataset: Dataset) -> Array:
        return jnp.broadcast_to(dataset.is_constant.all(), dataset.is_constant.shape)


STRUCTURES = FullCovariance(), TiedCovariance(), DiagonalCovariance(), SphericalCovariance()
COVARIANCE_TYPES = tuple(structure.name for structure in STRUCTURES)


def get_structure(covariance: str) -> CovarianceStructure:
    """Return the structure with the name `covariance`."""
    return STRUCTURES[COVARIANCE_TYPES.index(covariance)]


def check_covariance(covariance: object) -> None:
    """Raise `ValueError` unless `covariance` is one of `COVARIANCE_TYPES`."""
    check_option("covariance", covariance, COVARIANCE_TYPES)


def is_dense(covariance: str) -> bool:
    """Return whether the structure named `covariance` has correlations."""
    return get_structure(covariance).is_dense


def estimate_model_bytes(covariance: str, num_components: int, dim: int) -> int:
    """Return the memory of one mixture."""
    num_values = get_structure(covariance).count_stored_values(num_components, dim)
    return num_values * get_float_dtype().itemsize


def evaluate_for_structure(
    function: Callable[[CovarianceStructure], ArrayLike],
    stored: CovarianceStructure,
    structure_index: int | Array | None,
) -> Array:
    """Return `function` of the structure at the traced index, or of `stored` if that is None."""
    if structure_index is None:
        return function(stored)  # type: ignore[return-value]
    return jnp.stack(jnp.broadcast_arrays(*map(function, STRUCTURES)))[structure_index]
