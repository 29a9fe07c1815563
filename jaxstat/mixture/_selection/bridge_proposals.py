"""The two proposal distributions of bridge sampling.

A pool of Gibbs conditionals fits separated clusters, empty components and multiple modes. Where
components overlap, the posterior is much wider than any conditional and its parameters are
correlated, which a Gaussian distribution in unconstrained coordinates fits.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxstat._core.execution import Executor
from jaxstat._core.numerics import lapack
from jaxstat._core.pytree import tree_index
from jaxstat.mixture._gibbs.mode_jump import estimate_proposal_log_density, get_density_family
from jaxstat.mixture._gibbs.relabeling import align_draws, fit_reference
from jaxstat.mixture._protocol import Mixture, ParameterDistribution

# The proposal for one point is a mixture of this many conditionals of the pool.
NUM_CONDITIONALS = 32
# The fitted covariance has this fraction of its diagonal added to it.
RELATIVE_RIDGE = 1e-5


class PooledSample(NamedTuple):
    conditional_indices: Array
    model: Mixture
    """A draw from the first of those conditionals."""


@dataclasses.dataclass(frozen=True, eq=False)
class PooledProposal:
    """An equal number of conditionals from each group of chains, in the order of the groups."""

    conditionals: ParameterDistribution
    num_groups: int

    def sample(self, key: Array, excluded_group: Array) -> PooledSample:
        """Select `NUM_CONDITIONALS` conditionals of the other groups, and draw from the first."""
        selection_key, sample_key = jax.random.split(key)
        group_size = len(self.conditionals.concentration) // self.num_groups
        num_eligible = (self.num_groups - 1) * group_size
        indices = jax.random.randint(selection_key, (NUM_CONDITIONALS,), 0, num_eligible)
        indices += group_size * (indices >= excluded_group * group_size)
        return PooledSample(indices, tree_index(self.conditionals, indices[0]).sample(sample_key))

    def estimate_log_density(
        self, model: Mixture, conditional_indices: Array, uniforms: Array, is_sampled: Array
    ) -> Array:
        """Estimate the log density, summed over labelings, of the selected conditionals' mixture.

        `is_sampled` is whether `model` came from `sample`, together with `conditional_indices`.
        """
        is_source = is_sampled & (jnp.arange(NUM_CONDITIONALS) == 0)
        log_densities = jax.vmap(estimate_proposal_log_density, (0, None, 0, 0))(
            tree_index(self.conditionals, conditional_indices), model, uniforms, is_source
        )
        return jax.nn.logsumexp(log_densities) - math.log(NUM_CONDITIONALS)


class EncodedModels(NamedTuple):
    points: Array
    log_measures: Array
    """The log density at `points` of the measure to which the family's densities are relative."""
    is_aligned: Array
    """Whether the model's components already were in the order of the reference."""


class AlignedCoordinates:
    """Unconstrained coordinates of mixtures, after relabeling them to a reference."""

    def __init__(self, draws: Mixture, is_active: Array, executor: Executor) -> None:
        self.reference = fit_reference(draws, is_active, executor)
        self.flat = get_density_family(draws).make_flat_coordinates(self.reference, is_active)
        self.is_active, self.executor = is_active, executor

    def encode(self, models: Mixture) -> EncodedModels:
        aligned = align_draws(models, self.reference, self.is_active, self.executor).model
        points, log_measures = jax.vmap(self.flat.encode)(aligned)
        is_aligned = (aligned.log_weights == models.log_weights).all(1)
        return EncodedModels(points, log_measures, is_aligned)


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianProposal:
    """A Gaussian distribution over the coordinates in which `is_free`. The others are constant."""

    mean: Array
    cholesky_factor: Array
    inverse_factor: Array
    is_free: Array

    @classmethod
    def fit(
        cls,
        points: Float[Array, "draws coordinates"],
        weights: Float[Array, " draws"],
        is_free: Bool[Array, " coordinates"],
    ) -> "GaussianProposal":
        """Match the moments of `points`, under `weights` that sum to 1."""
        mean = weights @ points
        centered = points - mean[None]
        covariance = (centered.T * weights[None]) @ centered
        ridge = jnp.where(is_free, RELATIVE_RIDGE * jnp.diagonal(covariance), 1)
        factor = lapack.cholesky(covariance + jnp.diag(ridge))
        inverse_factor = lapack.solve_triangular(factor, jnp.eye(len(mean)), lower=True)
        return cls(mean, factor, inverse_factor, is_free)

    def sample(self, key: Array) -> Array:
        noise = self.is_free * jax.random.normal(key, self.mean.shape)
        return self.mean + self.cholesky_factor @ noise

    def compute_log_density(self, point: Array) -> Array:
        log_densities = jax.scipy.stats.norm.logpdf(self.inverse_factor @ (point - self.mean))
        return (log_densities - jnp.log(jnp.diagonal(self.cholesky_factor))).sum(where=self.is_free)
