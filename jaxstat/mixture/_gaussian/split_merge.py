"""The merge and split formulas of Gaussian components, by moment matching."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxstat._core.numerics import linalg
from jaxstat._core.pytree import replace, tree_where
from jaxstat.mixture._gaussian.density import compute_log_normalizers
from jaxstat.mixture._gaussian.distribution import GaussianMixture, construct_mixture
from jaxstat.mixture._gaussian.submodels import has_shared_covariance
from jaxstat.mixture._model.constraints import ModelConstraints

# The mean and the standard deviation of a standard half-normal distribution.
HALF_NORMAL_MEAN, HALF_NORMAL_STD = 0.8, 0.6


def merge_components(
    model: GaussianMixture, merge_targets: Int[Array, " components"], constraints: ModelConstraints
) -> GaussianMixture:
    """Return the model whose component `k` has the moments of `k` and `partners[k]` together."""
    merge_target = jax.tree.map(lambda leaf: leaf[merge_targets % len(leaf)], model)
    log_weights = jnp.logaddexp(model.log_weights, merge_target.log_weights)
    fractions = jnp.exp(model.log_weights - log_weights)[:, None]
    offsets = model.locations - merge_target.locations
    whitening = linalg.inverse(merge_target.cholesky_factors)
    whitened = jnp.clip(linalg.matvec(whitening, offsets), -1e6, 1e6)
    ratios = jnp.clip(linalg.multiply(whitening, model.cholesky_factors), -1e6, 1e6)
    scatter = fractions[..., None] * linalg.compute_gram_matrix(ratios)
    scatter += (1 - fractions[..., None]) * linalg.get_diagonal_mask(ratios)
    scatter += linalg.outer(fractions * (1 - fractions) * whitened, whitened, ratios)
    min_pivots = jnp.full_like(whitened, jnp.finfo(model.dtype).eps)
    factors = linalg.multiply(merge_target.cholesky_factors, linalg.cholesky(scatter, min_pivots))

    is_shared = has_shared_covariance(model, constraints)
    factors = jnp.where(is_shared, merge_target.cholesky_factors, factors)[
        : len(model.cholesky_factors)
    ]
    factors = model.structure.project_factors(factors, model.num_components, model.dim)
    locations = merge_target.locations + fractions * offsets
    merged = construct_mixture(log_weights, locations, factors, model.covariance)
    if constraints.structure_index is None:
        return merged
    return tree_where(is_shared, merged, replace(constraints, num_active=None).apply(merged))


def compute_excess_kurtosis(
    model: GaussianMixture,
    log_joint: Float[Array, "components rows"],
    weighted_responsibilities: Float[Array, "components rows"],
) -> Float[Array, " components"]:
    """Return the magnitude of each component's excess kurtosis (Mardia's), in standard errors."""
    squares = jnp.clip(2 * (compute_log_normalizers(model)[:, None] - log_joint), 0, 1e6)
    counts = jnp.maximum(weighted_responsibilities.sum(1), 1)
    mean = (weighted_responsibilities * squares).sum(1) / counts
    mean_square = (weighted_responsibilities * squares**2).sum(1) / counts
    return jnp.nan_to_num(jnp.abs(mean_square - mean * (mean + 2)) * jnp.sqrt(counts))


def split_component(
    component: GaussianMixture, column_scales: Float[Array, " dim"]
) -> tuple[GaussianMixture, GaussianMixture]:
    """Return the halves of `component` on either side of its mean in its widest column."""
    factor = linalg.to_dense(component.cholesky_factors, component.dim) / column_scales[:, None]
    marginal_std = linalg.compute_marginal_std(factor)
    direction = factor[marginal_std.argmax()] / marginal_std.max()
    axis = column_scales * linalg.matvec(factor, direction)
    half = replace(
        component,
        log_weights=component.log_weights - math.log(2),
        cholesky_factors=HALF_NORMAL_STD ** (1 / component.dim) * component.cholesky_factors,
    )
    return (
        replace(half, locations=half.locations + -HALF_NORMAL_MEAN * axis),
        replace(half, locations=half.locations + HALF_NORMAL_MEAN * axis),
    )


def restore_shared_parameters(
    moved: GaussianMixture, model: GaussianMixture, constraints: ModelConstraints
) -> GaussianMixture:
    """Return `moved` with the covariance of `model`, if all components share it."""
    is_shared = has_shared_covariance(model, constraints)
    factors = jnp.where(is_shared, model.cholesky_factors, moved.cholesky_factors)
    return replace(moved, cholesky_factors=factors)
