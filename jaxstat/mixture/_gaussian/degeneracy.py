"""Detect the degenerate components that make a Gaussian mixture's likelihood unbounded."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import replace, tree_where
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian.covariance_structures import CovarianceStructure
from jaxstat.mixture._gaussian.density import evaluate_components, whiten_rows
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.submodels import find_redundant_columns, query_structure
from jaxstat.mixture._gaussian.variance_floors import (
    RANK_RIDGE,
    compute_numerical_floors,
    is_rank_deficient,
)
from jaxstat.mixture._model.capabilities import DegeneracyReport
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.expectation import get_kernel_cost
from jaxstat.mixture._model.update import EMPTY_WEIGHT

# A small component is separate from its neighbor if its Mahalanobis distance exceeds that of a
# typical row by this much. A floored one needs the larger distance.
MIN_SEPARATION, MIN_FLOORED_SEPARATION = 3, 8
# Only a component with a pivot this many times below its neighbor's can be a random alignment.
MIN_PIVOT_RATIO = 20


def detect_degeneracy(
    model: GaussianMixture, dataset: Dataset, constraints: ModelConstraints
) -> DegeneracyReport:
    """Diagnose the components of a fit. Under a prior, none is spurious."""
    num_components, num_rows = model.num_components, dataset.effective_num_rows
    is_active = constraints.get_active_mask(model)
    pivots = jnp.broadcast_to(linalg.diagonal(model.cholesky_factors), model.locations.high.shape)
    is_free = ~find_redundant_columns(model, dataset, constraints)[None]
    whitening = linalg.inverse(model.cholesky_factors)
    is_floored = _find_floored(model, whitening, pivots, is_free, dataset, constraints) & is_active

    grid_steps = jnp.zeros_like(pivots)
    if dataset.grid_step is not None:
        grid_steps = jnp.where(is_free, dataset.grid_step[None], 0)
    # By Poisson summation, a normal density sums over a grid to at most this multiple of 1 / step.
    log_grid_sums = jnp.log1p(2 * jnp.exp(-2 * (math.pi * pivots / grid_steps) ** 2)).sum(1)
    grid_gain = (model.weights * log_grid_sums).sum()
    if constraints.prior is not None or num_components == 1:
        return DegeneracyReport(is_floored, jnp.zeros_like(is_floored), grid_gain)

    rank, row_counts = is_free.sum(), model.weights * num_rows
    is_small = row_counts < query_structure(
        model, constraints, lambda structure: structure.get_min_component_rows(rank)
    )
    # A component on a single grid point has one distinct row, which may be an outlier.
    is_point = is_active & (~is_free | (pivots < 1.05 * grid_steps / math.sqrt(12))).all(1)
    is_floored, is_small = is_floored | is_point & is_small, is_small | is_point

    is_regular = ~(is_floored | is_small)
    offsets = whiten_rows(model.locations, whitening, jax.tree.map(jnp.transpose, model.locations))
    distances = jnp.linalg.norm(jnp.where(is_free[..., None], offsets, 0), axis=1) - jnp.sqrt(rank)
    is_candidate = is_regular[:, None] & ~jnp.eye(num_components, dtype=bool)
    distances = jnp.where(is_candidate, distances, jnp.inf)
    neighbors, separations = distances.argmin(0), distances.min(0)
    min_separations = jnp.where(is_floored, MIN_FLOORED_SEPARATION, MIN_SEPARATION)
    is_separate = (
        is_regular.any() & (model.weights > EMPTY_WEIGHT) & (separations > min_separations)
    )

    # A Poisson likelihood ratio tests a component's row count against its neighbor's density. The
    # threshold allows for the choice of the location, and for the rows that fit any hyperplane.
    log_ratios = jnp.log(pivots / pivots[neighbors])
    log_contraction = jnp.where(log_ratios < -math.log(MIN_PIVOT_RATIO), log_ratios, 0).sum(1)
    log_neighbor_mass = log_ratios.sum(1) + (rank - (separations + jnp.sqrt(rank)) ** 2) / 2
    log_excess = jax.nn.softplus(
        model.log_weights - model.log_weights[neighbors] - log_neighbor_mass
    )
    test_statistics = row_counts * (log_excess / -jnp.expm1(-log_excess) - 1)
    thresholds = (rank + 1) * jnp.log(num_rows) - rank * log_contraction
    is_random = (log_contraction < 0) & (test_statistics < thresholds)

    floor_gains = jnp.where(is_floored, model.weights * jnp.maximum(-log_ratios.sum(1), 0), 0)
    is_spurious = (is_floored | is_small | is_random) & ~is_separate & is_active
    is_spurious &= constraints.count_active(model) > 1
    return DegeneracyReport(is_floored, is_spurious, floor_gains.sum() + grid_gain)


def _find_floored(
    model: GaussianMixture,
    whitening: Array,
    pivots: Array,
    is_free: Array,
    dataset: Dataset,
    constraints: ModelConstraints,
) -> Array:
    floors = compute_numerical_floors(model, dataset, constraints)
    is_floored = (is_free & (pivots < 1.5 * floors)).any(1)
    if model.structure.is_dense:
        # In a direction that the rows do not span, the ridge supplies all the variance.
        ridge_std = RANK_RIDGE * linalg.compute_marginal_std(model.cholesky_factors)
        ridge_fractions = jnp.where(is_free[..., None], (whitening * ridge_std[:, None]) ** 2, 0)
        is_singular = ridge_fractions.sum((1, 2)) > 0.5
        is_floored |= is_singular & is_rank_deficient(model, model.weights, dataset, constraints)
    if constraints.prior is not None:
        return is_floored
    # With this few rows, the columns are linearly dependent for any data.
    max_singular_rows = query_structure(
        model, constraints, lambda structure: model.dim if structure.is_dense else 1
    )
    return is_floored | (dataset.effective_num_rows <= max_singular_rows)


def find_unobserved_components(
    model: GaussianMixture, dataset: Dataset, constraints: ModelConstraints
) -> Array:
    """Return which components observe some column, or pair of columns, in too few rows."""
    is_identified = constraints.prior is not None or constraints.fixed is not None
    if not dataset.max_missing_per_row or is_identified:
        return jnp.zeros(model.num_components, bool)

    def count_observed(
        _: Array, block: tuple[DoubleWord, Array | None, Array], weights: Array
    ) -> Array:
        rows, _labels, observed_mask = block
        log_joint, _ = evaluate_components(model, rows, observed_mask, dataset.max_missing_per_row)
        responsibilities = jax.nn.softmax(log_joint, 0) * weights[None]
        indicators = observed_mask.astype(weights.dtype)
        if not model.structure.is_dense:
            return linalg.dot(responsibilities, indicators.T)[..., None]
        return linalg.dot(responsibilities[:, None] * indicators[None], indicators.T)

    block_size = get_kernel_cost(model, dataset, is_batched=False).block_size
    counts = dataset.reduce_blocks(count_observed, block_size=block_size).rounded()
    counts *= dataset.effective_num_rows / dataset.total_weight

    def is_unobserved(structure: CovarianceStructure) -> Array:
        # A mean needs one value, and a variance of that column alone needs two.
        min_count = 0.5 if structure.is_dense or structure.is_isotropic else 1.5
        has_sparse_column = linalg.diagonal(counts).min(1) < min_count
        if not structure.is_dense:
            return has_sparse_column
        return has_sparse_column | (structure.pool(counts).min((1, 2)) < model.dim + 0.5)

    return query_structure(model, constraints, is_unobserved) & constraints.get_active_mask(model)


def reset_degenerate_components(
    model: GaussianMixture, subsample: Dataset, constraints: ModelConstraints
) -> GaussianMixture:
    """Give each floored or small component the covariance of the largest regular one."""
    factors = model.cholesky_factors
    if len(factors) == 1:
        return model
    is_degenerate = detect_degeneracy(model, subsample, replace(constraints, prior=None)).is_floored
    is_degenerate |= model.weights * subsample.effective_num_rows < 2 * model.dim + 2
    replacement = factors[jnp.where(is_degenerate, -jnp.inf, model.log_weights).argmax()]
    return replace(model, cholesky_factors=tree_where(is_degenerate, replacement[None], factors))
