"""The evidence of a mixture by bridge sampling (Meng and Wong, 1996).

The proposal is an equal mixture of the two in `bridge_proposals`. It is symmetric over the K!
labelings, so the estimate does not depend on which labelings the chains visit. Each group of chains
is compared with a proposal that is fitted to the other groups only.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln

from jaxstat._core.execution import Executor, derive_item_keys, map_items
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.linalg import MAX_WHITENED_DISTANCE
from jaxstat._core.pytree import count_bytes, pytree, tree_concatenate, tree_index, tree_where
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gibbs.mode_jump import get_density_family, sort_by_concentration
from jaxstat.mixture._gibbs.relabeling import flatten_draws, subsample_draws
from jaxstat.mixture._gibbs.sweep import run_sweep
from jaxstat.mixture._model.expectation import compute_log_likelihood, get_kernel_cost
from jaxstat.mixture._model.ordering import permute_components
from jaxstat.mixture._protocol import Mixture, ParameterDistribution, get_family
from jaxstat.mixture._selection.bridge_proposals import (
    NUM_CONDITIONALS,
    AlignedCoordinates,
    GaussianProposal,
    PooledProposal,
)

# The standard error is estimated from the variance between this many groups of chains.
NUM_GROUPS = 16
MAX_CONDITIONALS_PER_GROUP = 64
# With more parameters, the draws are too few to estimate the Gaussian proposal's covariance.
MAX_GAUSSIAN_PARAMETERS = 1000
# This bounds `max_cancellation * total_weight`, and so the log-likelihood's rounding error.
MAX_TOTAL_CANCELLATION = 5e5
NUM_BISECTIONS = 80


@pytree
class LogImportanceRatios:
    """Log ratios of the unnormalized posterior density to the proposal's, as `(group, point)`."""

    draw_log_ratios: DoubleWord
    proposal_log_ratios: DoubleWord


class BridgeSolution(NamedTuple):
    log_evidence: DoubleWord
    standard_error: Array
    overlap: Array
    """The effective number of points that are plausible under both distributions."""


class _BridgeSample(NamedTuple):
    """A posterior draw or a proposal, with the auxiliary variables of its density estimate."""

    key: Array
    model: Mixture
    conditional_indices: Array
    is_draw: Array
    is_from_pool: Array


class _LogDensities(NamedTuple):
    likelihood: DoubleWord
    prior: Array
    proposal: Array
    """Summed over the labelings of the active components."""


@functools.partial(jax.jit, static_argnames="executor")
@jax.default_matmul_precision("highest")
def compute_log_ratios(
    key: Array, draws: Mixture, dataset: Dataset, prior: ParameterDistribution, executor: Executor
) -> tuple[LogImportanceRatios, Array]:
    """Return the log ratios, and the `(chain, draw)` log-likelihoods relative to the first draw."""
    pool_key, group_key = jax.random.split(key)
    evaluator = _GroupEvaluator(pool_key, draws, dataset, prior, executor)
    items = derive_item_keys(group_key, NUM_GROUPS), jnp.arange(NUM_GROUPS)
    # The groups run sequentially, since the points of one group fill a batch.
    densities = lax.map(lambda item: evaluator.evaluate_group(*item), items)

    log_num_labelings = gammaln(evaluator.is_active.sum() + 1.0)
    log_prior_ratios = densities.prior - densities.proposal + log_num_labelings
    is_finite = jnp.isfinite(densities.likelihood.high + log_prior_ratios)
    zeros = jnp.zeros_like(log_prior_ratios)
    log_zero = DoubleWord(zeros - MAX_WHITENED_DISTANCE, zeros)
    log_ratios = tree_where(is_finite, densities.likelihood + log_prior_ratios, log_zero)
    group_size = evaluator.group_size
    log_likelihoods = densities.likelihood[:, :group_size] - densities.likelihood[0, 0]
    return (
        LogImportanceRatios(log_ratios[:, :group_size], log_ratios[:, group_size:]),
        log_likelihoods.reshape(draws.log_weights.shape[:2]),
    )


@jax.jit
def solve_bridge_equation(log_ratios: LogImportanceRatios) -> BridgeSolution:
    """Find the log evidence at which draws and proposals are misclassified equally often."""
    origin = log_ratios.draw_log_ratios[0, 0]
    draw_log_ratios, proposal_log_ratios = (
        log_ratios.draw_log_ratios - origin,
        log_ratios.proposal_log_ratios - origin,
    )

    def compute_group_residuals(value: Array) -> Array:
        return (
            jax.nn.sigmoid(proposal_log_ratios - value) - jax.nn.sigmoid(value - draw_log_ratios)
        ).sum(1)

    def bisect_interval(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, upper = interval
        midpoint = (lower + upper) / 2
        is_below_root = compute_group_residuals(midpoint).sum() > 0
        return tree_where(is_below_root, (midpoint, upper), (lower, midpoint))

    interval = draw_log_ratios.min() - 100, draw_log_ratios.max() + 100
    root, _ = lax.fori_loop(0, NUM_BISECTIONS, bisect_interval, interval)
    probabilities = jax.nn.sigmoid(jnp.stack([draw_log_ratios, proposal_log_ratios]) - root)
    overlap = (probabilities * (1 - probabilities)).sum()
    standard_error = compute_group_residuals(root).std(ddof=1) * math.sqrt(NUM_GROUPS) / overlap
    return BridgeSolution(origin + root, standard_error, overlap)


class _GroupEvaluator:
    """The densities at one group's draws, followed by those at as many proposals."""

    def __init__(
        self,
        key: Array,
        draws: Mixture,
        dataset: Dataset,
        prior: ParameterDistribution,
        executor: Executor,
    ) -> None:
        self.dataset, self.prior, self.executor = dataset, prior, executor
        self.draws, self.is_active = flatten_draws(draws), prior.concentration > 0
        self.group_size = len(self.draws.log_weights) // NUM_GROUPS
        model = tree_index(self.draws, 0)
        workspace_bytes = get_kernel_cost(model, dataset, is_batched=True).workspace_bytes
        self.point_bytes = workspace_bytes + 8 * NUM_CONDITIONALS * count_bytes(model)

        pool_size = NUM_GROUPS * min(MAX_CONDITIONALS_PER_GROUP, self.group_size)
        conditionals = map_items(
            lambda item: sort_by_concentration(run_sweep(*item, dataset, prior).conditional),
            (derive_item_keys(key, pool_size), subsample_draws(draws, pool_size)),
            executor,
            item_bytes=self.point_bytes,
        )
        self.pool = PooledProposal(conditionals, NUM_GROUPS)

        num_parameters = get_family(model).count_parameters(model.num_components, model.dim)
        self.has_gaussian = model.num_components > 1 and num_parameters <= MAX_GAUSSIAN_PARAMETERS
        if self.has_gaussian:
            self.coordinates = AlignedCoordinates(draws, self.is_active, executor)
            self.encoded_draws = self.coordinates.encode(self.draws)

    def evaluate_group(self, key: Array, group: Array) -> _LogDensities:
        group_size = self.group_size
        pool_keys, gaussian_keys, point_keys = jax.random.split(key, (3, 2 * group_size))
        draw_indices = group * group_size + jnp.arange(group_size)
        pooled = jax.vmap(self.pool.sample, (0, None))(pool_keys, group)
        proposals = tree_index(pooled.model, np.s_[group_size:])
        is_gaussian = jnp.zeros(group_size, bool)
        if self.has_gaussian:
            gaussian = self._fit_gaussian(group)
            is_valid = (self.is_active.sum() > 1) & jnp.isfinite(gaussian.inverse_factor).all()
            is_gaussian = is_valid & (jnp.arange(group_size) < group_size // 2)
            samples = jax.vmap(gaussian.sample)(gaussian_keys[:group_size])
            decoded = jax.vmap(self.coordinates.flat.decode)(samples)
            proposals = tree_where(is_gaussian, decoded, proposals)

        points = _BridgeSample(
            key=point_keys,
            model=tree_concatenate(tree_index(self.draws, draw_indices), proposals),
            conditional_indices=pooled.conditional_indices,
            is_draw=jnp.arange(2 * group_size) < group_size,
            is_from_pool=jnp.pad(~is_gaussian, (group_size, 0)),
        )
        densities = map_items(
            self._evaluate_point, points, self.executor, item_bytes=self.point_bytes
        )
        if not self.has_gaussian:
            return densities

        encoded = tree_concatenate(
            tree_index(self.encoded_draws, draw_indices), self.coordinates.encode(proposals)
        )
        log_gaussian = jax.vmap(gaussian.compute_log_density)(encoded.points) - encoded.log_measures
        fraction = is_gaussian.mean(dtype=log_gaussian.dtype)
        log_proposal = jnp.logaddexp(
            jnp.log1p(-fraction) + densities.proposal,
            jnp.log(fraction) + jnp.nan_to_num(log_gaussian, nan=-jnp.inf),
        )
        # The Gaussian represents one labeling, so its samples in another labeling have no weight.
        is_rejected = jnp.pad(is_gaussian, (group_size, 0)) & ~encoded.is_aligned
        log_prior = jnp.where(is_rejected, -jnp.inf, densities.prior)
        return _LogDensities(densities.likelihood, log_prior, log_proposal)

    def _fit_gaussian(self, excluded_group: Array) -> GaussianProposal:
        points = self.encoded_draws.points
        is_included = jnp.arange(len(points)) // self.group_size != excluded_group
        weights = is_included / jnp.asarray(len(points) - self.group_size, points.dtype)
        return GaussianProposal.fit(points, weights, self.coordinates.flat.get_free_mask())

    def _evaluate_point(self, point: _BridgeSample) -> _LogDensities:
        """Return the densities, with the pool alone as the proposal."""
        model, num_components = point.model, point.model.num_components
        uniforms = jax.random.uniform(
            point.key, (NUM_CONDITIONALS + 1, num_components), model.dtype
        )
        log_pool = self.pool.estimate_log_density(
            model, point.conditional_indices, uniforms[1:], point.is_from_pool
        )
        # The prior may distinguish the components, so a proposal's labels are uniformly random.
        keeps_label = point.is_draw | ~self.is_active
        order = jnp.argsort(jnp.where(keeps_label, 1 + jnp.arange(num_components), uniforms[0]))
        labeled_model = permute_components(model, order)
        max_cancellation = MAX_TOTAL_CANCELLATION / self.dataset.total_weight
        return _LogDensities(
            likelihood=compute_log_likelihood(
                model, self.dataset, is_batched=True, max_cancellation=max_cancellation
            ),
            prior=get_density_family(model).compute_log_density(self.prior, labeled_model),
            proposal=log_pool - gammaln((~self.is_active).sum() + 1.0),
        )
