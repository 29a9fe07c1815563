"""The Dirichlet and normal-inverse-Wishart distribution: its update, mode, samples and density."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics import linalg, variates
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.special import compute_stirling_remainder
from jaxstat._core.pytree import InputSchemaMixin, pytree, static
from jaxstat._core.validation.arguments import require_key
from jaxstat._core.validation.input_schema import copy_schema, remove_schema
from jaxstat.conjugate._normal_inverse_wishart import NormalParameters
from jaxstat.conjugate._normal_inverse_wishart_update import (
    NormalPrior,
    sample_parameters,
    update_posterior,
)
from jaxstat.mixture._gaussian.covariance_structures import get_structure
from jaxstat.mixture._gaussian.distribution import GaussianMixture, construct_mixture
from jaxstat.mixture._gaussian.statistics import Statistics
from jaxstat.mixture._model.update import compute_log_weight_mode
from jaxstat.mixture._protocol import ParameterDistribution


@pytree
class Conditional(ParameterDistribution[GaussianMixture], InputSchemaMixin):
    """A Dirichlet and normal-inverse-Wishart distribution over mixtures, from `Prior.update`."""

    concentration: Array
    locations: DoubleWord
    mean_precision: Array
    dof: Array
    scale_cholesky: Array
    """The Cholesky factor of the scale, in the shape of the covariance structure."""
    mode_counts: Array
    """`concentration - 1`, stored separately so that tiny counts keep their precision."""
    mode_dof: Array
    """The divisor of the scale at the mode, stored for the same reason."""
    covariance: str = static()

    def mode(self) -> GaussianMixture:
        """Return the most probable mixture."""
        return copy_schema(_compute_mode(remove_schema(self)), self)

    @require_key
    def sample(self, key: Array) -> GaussianMixture:
        """Return one random mixture."""
        return copy_schema(_sample_mixture(key, remove_schema(self)), self)

    def __repr__(self) -> str:
        return f"Conditional(concentration={self.concentration}, covariance={self.covariance!r})"


@functools.partial(jax.jit, static_argnames=("covariance", "num_components"))
def broadcast_prior(prior: NormalParameters, covariance: str, num_components: int) -> Conditional:
    """Repeat a `Prior` for each component, with its scale projected onto the structure."""
    structure, dim = get_structure(covariance), len(prior.scale_cholesky)
    scale_cholesky = structure.project_factors(prior.scale_cholesky, num_components, dim)
    concentration = jnp.broadcast_to(prior.concentration, num_components)  # type: ignore[attr-defined]
    dof = jnp.full(len(scale_cholesky), prior.dof)
    shape = num_components, dim
    return Conditional(
        concentration=concentration,
        locations=jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), prior.location),
        mean_precision=jnp.full(num_components, prior.mean_precision),
        dof=dof,
        scale_cholesky=scale_cholesky,
        mode_counts=concentration - 1,
        mode_dof=dof + structure.get_prior_exponent(num_components, dim),
        covariance=covariance,
    )


def compute_posterior(
    prior: Conditional | None,
    statistics: Statistics,
    min_std: Array | None = None,
    *,
    may_fail: bool = False,
) -> Conditional:
    """Return the posterior given `statistics`, under a flat prior if `prior` is None.

    Args:
        min_std: a lower bound on the mode's standard deviation in each column, given the earlier
            columns.
        may_fail: use a faster factorization, which returns NaN where that bound would apply.
    """
    structure = get_structure(statistics.covariance)
    concentration = mean_precision = mode_counts = statistics.counts
    dof = mode_dof = structure.pool_counts(statistics.counts, statistics.first_moment.shape[1])
    normal_prior = None
    if prior is not None:
        concentration = concentration + prior.concentration
        mean_precision = mean_precision + prior.mean_precision
        dof = dof + prior.dof
        mode_counts = mode_counts + prior.mode_counts
        mode_dof = mode_dof + prior.mode_dof
        normal_prior = NormalPrior(prior.locations, prior.mean_precision, prior.scale_cholesky)
    min_diagonal = None
    if min_std is not None:
        min_diagonal = min_std * jnp.sqrt(lax.stop_gradient(mode_dof))[:, None]
    factorize = linalg.try_cholesky if may_fail else linalg.cholesky
    locations, scale_cholesky = update_posterior(
        normal_prior, statistics, structure.pool, min_diagonal, factorize
    )
    return Conditional(
        concentration=concentration,
        locations=locations,
        mean_precision=mean_precision,
        dof=dof,
        scale_cholesky=scale_cholesky,
        mode_counts=mode_counts,
        mode_dof=mode_dof,
        covariance=statistics.covariance,
    )


@jax.jit
def _compute_mode(distribution: Conditional) -> GaussianMixture:
    log_weights = compute_log_weight_mode(distribution.mode_counts)
    divisors = jnp.maximum(distribution.mode_dof, jnp.finfo(log_weights.dtype).tiny ** 0.5)
    factors = distribution.scale_cholesky / jnp.sqrt(divisors)[:, None, None]
    return construct_mixture(log_weights, distribution.locations, factors, distribution.covariance)


@jax.jit
def _sample_mixture(key: Array, distribution: Conditional) -> GaussianMixture:
    concentration, scale_cholesky = distribution.concentration, distribution.scale_cholesky
    # The cost of random numbers is per call, so the weights and covariances share one.
    gamma_key, normal_key = jax.random.split(key)
    bartlett_shapes = variates.compute_bartlett_shapes(distribution.dof, scale_cholesky)
    gamma_shapes = jnp.concatenate([concentration, bartlett_shapes.ravel()])
    logits, log_gammas = jnp.split(variates.gamma(gamma_key, gamma_shapes)[1], [len(concentration)])
    locations, factors = sample_parameters(
        normal_key,
        distribution.locations,
        distribution.mean_precision,
        scale_cholesky,
        log_gammas.reshape(bartlett_shapes.shape),
    )
    log_weights = linalg.log_normalize(logits)
    return construct_mixture(log_weights, locations, factors, distribution.covariance)


def make_log_kernel(distribution: Conditional, model: GaussianMixture) -> Callable[..., Array]:
    """See `ConjugateDensity.make_log_kernel`.

    Each term vanishes at the mode. The textbook terms grow with the rows and cancel, which leaves
    errors of several nats in float32 at a million rows. The density is relative to the
    scale-invariant measure of `compute_log_measure`. An inactive component matches only a
    component of weight zero, and its other parameters are ignored.
    """
    whitening, num_components = linalg.inverse(model.cholesky_factors), model.num_components
    log_total_concentration = jnp.log(distribution.concentration.sum())
    has_shared_scale = len(distribution.scale_cholesky) < num_components

    def compute_terms(index: Array | slice = slice(None)) -> Array:
        scale_index = slice(None) if has_shared_scale else index
        concentration, dof = distribution.concentration[index], distribution.dof[scale_index]
        log_ratios = model.log_weights + (log_total_concentration - jnp.log(concentration))
        weight_terms = concentration * (log_ratios - jnp.expm1(log_ratios))

        offsets = linalg.matvec(whitening, model.locations - distribution.locations[index])
        mean_terms = -distribution.mean_precision[index] * (offsets**2).sum(1) / 2

        mode_factors = distribution.scale_cholesky[scale_index] / jnp.sqrt(dof)[:, None, None]
        ratios = linalg.multiply(whitening, mode_factors)
        mask = linalg.get_diagonal_mask(ratios)
        log_squares = 2 * jnp.log(jnp.where(mask, ratios, 1))
        entries = jnp.where(mask, log_squares - jnp.expm1(log_squares), -(ratios**2))
        covariance_terms = dof * entries.sum((1, 2)) / 2 * (len(ratios) / num_components)

        inactive_terms = covariance_terms * (len(ratios) < num_components)
        inactive_terms = jnp.where(model.log_weights > -jnp.inf, -jnp.inf, inactive_terms)
        active_terms = weight_terms + mean_terms + covariance_terms
        return jnp.where(concentration > 0, active_terms, inactive_terms)

    return compute_terms


def compute_log_normalizer(distribution: Conditional) -> Array:
    """Return the constant that completes the sum of `make_log_kernel`'s terms."""
    concentration, dim = distribution.concentration, distribution.locations.high.shape[1]
    is_active = concentration > 0
    mean_terms = dim * jnp.log(distribution.mean_precision / (2 * math.pi)) / 2
    component_terms = compute_stirling_remainder(concentration) + mean_terms
    total = component_terms.sum(where=is_active) - compute_stirling_remainder(concentration.sum())
    # The multivariate gamma function has one factor per column, with decreasing shapes.
    half_dof = distribution.dof[:, None] / 2
    decrements = np.arange(distribution.scale_cholesky.shape[1], dtype=half_dof.dtype)[None] / 2
    decrements *= get_structure(distribution.covariance).is_dense
    shapes = half_dof - decrements
    corrections = decrements * (jnp.log(half_dof) - 1) + shapes * jnp.log1p(decrements / shapes)
    column_terms = compute_stirling_remainder(shapes) + corrections - decrements * math.log(math.pi)
    return total + column_terms.sum(1).sum(where=is_active[: len(column_terms)])


def compute_log_measure(model: GaussianMixture) -> Array:
    """Return the log density of the reference measure over weights, means and covariances."""
    log_determinants = linalg.log_determinant(model.cholesky_factors, model.dim)
    exponent = model.dim + 1 if model.structure.is_dense else 2
    return (
        -(model.log_weights + log_determinants).sum()
        - exponent * jnp.log(linalg.diagonal(model.cholesky_factors)).sum()
    )
