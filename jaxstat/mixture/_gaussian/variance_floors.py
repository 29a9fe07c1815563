"""Lower bounds on a component's covariance.

A pivot is a diagonal entry of a Cholesky factor: a column's standard deviation given the earlier
columns.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.pytree import replace
from jaxstat.mixture._data.column_statistics import ROUNDING_ERROR_FACTOR
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian.covariance_structures import CovarianceStructure
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.statistics import Statistics
from jaxstat.mixture._gaussian.submodels import find_redundant_columns, query_structure
from jaxstat.mixture._model.constraints import ModelConstraints

# The ridge of a rank-deficient covariance, as a fraction of each column's standard deviation.
RANK_RIDGE = 1e-2
# In one step, a standard deviation grows toward its floor by at most this factor.
MAX_GROWTH = 1e6


def compute_numerical_floors(
    model: GaussianMixture, dataset: Dataset, constraints: ModelConstraints
) -> Array:
    """Return the pivots below which rounding error dominates."""
    input_errors = dataset.input_epsilon * jnp.abs(model.locations.high)
    floors = jnp.maximum(dataset.min_std[None], input_errors)
    marginal_std = linalg.compute_marginal_std(model.cholesky_factors)
    floors = jnp.maximum(floors, ROUNDING_ERROR_FACTOR * jnp.finfo(model.dtype).eps * marginal_std)

    def pool_floors(structure: CovarianceStructure) -> Array:
        # A redundant column has one floor for all components, so that it favors none.
        is_redundant = structure.find_redundant_columns(dataset)
        column_floors = jnp.where(is_redundant[None], dataset.ridge_std[None], floors)
        return column_floors.min(structure.pooled_axes, keepdims=True)

    return lax.stop_gradient(query_structure(model, constraints, pool_floors))


def compute_floors(
    model: GaussianMixture, dataset: Dataset, constraints: ModelConstraints
) -> Array:
    """Return the minimum pivots: the numerical floors, and `grid_step / √12` if that is larger."""
    floors = compute_numerical_floors(model, dataset, constraints)
    if (grid_step := dataset.grid_step) is None:
        return floors

    def pool_floors(structure: CovarianceStructure) -> Array:
        is_redundant = structure.find_redundant_columns(dataset)
        column_floors = jnp.where(is_redundant, 0, grid_step)[None] / math.sqrt(12)
        return column_floors.max(1, keepdims=True) if structure.is_isotropic else column_floors

    return jnp.maximum(floors, query_structure(model, constraints, pool_floors))


def is_rank_deficient(
    model: GaussianMixture, weights: Array, dataset: Dataset, constraints: ModelConstraints
) -> Array:
    """Return for each factor whether components with these `weights` have too few rows for it."""
    num_rows, num_active = dataset.effective_num_rows, constraints.count_active(model)
    row_counts = query_structure(
        model,
        constraints,
        lambda structure: structure.count_factor_rows(weights, num_rows, num_active),
    )
    return (row_counts < (~dataset.is_dependent).sum() + 0.5) & (constraints.prior is None)


def regularize_statistics(
    statistics: Statistics, model: GaussianMixture, dataset: Dataset, constraints: ModelConstraints
) -> Statistics:
    """Raise the diagonal of dense scatters that are rank-deficient or below a grid's variance.

    Floors on the pivots would not suffice. They leave the coefficients of a floored column
    undetermined, which inflates the other variances and makes the factor ill-conditioned.
    """
    structure, transform, counts = model.structure, statistics.transform, statistics.counts
    if dataset.grid_step is None or not structure.is_dense:
        return statistics
    is_redundant = find_redundant_columns(model, dataset, constraints)
    grid_steps = jnp.where(is_redundant, 0, dataset.grid_step)
    is_deficient = is_rank_deficient(model, counts / dataset.total_weight, dataset, constraints)

    def compute_second_moment() -> Array:
        # Squares in the columns' own units could overflow.
        scales = linalg.compute_marginal_std(transform.cholesky_factors)
        factors = transform.cholesky_factors / scales[..., None]
        scatter = structure.pool(statistics.compute_mean_and_scatter()[1])
        pooled_counts = jnp.maximum(structure.pool_counts(counts, model.dim), 1e-15)
        variances = (linalg.dot(factors, scatter) * factors).sum(2) / pooled_counts[:, None]
        deficits = jnp.minimum(grid_steps[None] / scales, MAX_GROWTH) ** 2 / 12 - variances
        ridge = jnp.where(is_deficient[:, None], RANK_RIDGE**2 * variances, 0)
        # Unlike `maximum`, this has no gradient at the tie of an empty component.
        added_variances = jnp.where(deficits > ridge, deficits, ridge)
        # A dependent column gets no independent variance, so it follows the earlier columns.
        is_free = is_deficient[:, None] | ~is_redundant[None]
        whitening = jnp.clip(transform.whitening * scales[:, None], -MAX_GROWTH, MAX_GROWTH)
        whitening = jnp.where(is_free[..., None], whitening, 0)
        increments = linalg.dot(whitening * added_variances[:, None], whitening.mT)
        return statistics.second_moment + counts[:, None, None] * increments

    if dataset.platform != "cpu":
        return replace(statistics, second_moment=compute_second_moment())
    is_needed = (grid_steps > 0).any() | (is_deficient & constraints.get_active_mask(model)).any()
    second_moment = lax.cond(
        reduce_all_over_vmap(~is_needed), lambda: statistics.second_moment, compute_second_moment
    )
    return replace(statistics, second_moment=second_moment)
