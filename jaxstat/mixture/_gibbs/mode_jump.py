"""Metropolis-Hastings jumps between the modes that any chain has found.

Gibbs sampling rarely leaves a mode, so pooled chains would weight the modes by their starts. A jump
proposes a mixture from a conditional posterior that some chain had during warm-up, and accepts it
by the posterior density with the labels marginalized. This pool of conditionals is frozen before
the first draw is stored, so the draws come from a fixed, exact kernel.

The proposal density is a sum over all matchings of a conditional's components to the model's: a
permanent, which costs O(2^K). Sampling one matching sequentially estimates it without bias in
O(K^2), and treating that matching as an auxiliary variable keeps the jump exact.
"""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.variates import sample_categorical
from jaxstat._core.pytree import tree_index, tree_where
from jaxstat.mixture._gibbs.target import PosteriorTarget
from jaxstat.mixture._model.capabilities import ConjugateDensity
from jaxstat.mixture._model.expectation import compute_log_likelihood
from jaxstat.mixture._model.ordering import permute_components
from jaxstat.mixture._protocol import Mixture, ParameterDistribution, get_family

# A jump changes the mode if the log density of the chain's own conditional at the proposal is this
# much lower than that of the conditional which generated it.
MODE_CHANGE_LOG_RATIO = 10
# The time of the jumps as a fraction of the time of the sweeps.
JUMP_OVERHEAD = 1 / 3
# This bound on `max_cancellation * total_weight` limits the log-likelihood's error to about 0.02.
MAX_TOTAL_CANCELLATION = 5e6


class JumpConfig(NamedTuple):
    interval: int
    """The number of sweeps per jump."""
    num_conditionals: int
    """The number of pooled conditionals of which one jump's proposal is a mixture."""


class JumpResult(NamedTuple):
    model: Mixture
    has_changed_mode: Array


class _Endpoint(NamedTuple):
    """The current or the proposed state of a jump."""

    model: Mixture
    labeled_model: Mixture
    """`model` with its components in the order in which the prior is evaluated."""
    uniforms: Array
    """`(K, conditional)`: the variates that select the matchings."""
    source_index: Array
    """The conditional from which `model` was drawn, or -1."""


class _EndpointDensities(NamedTuple):
    log_ratio: DoubleWord
    """The log of the unnormalized posterior density divided by the proposal density."""
    log_conditionals: Array


def get_density_family(value: Mixture | ParameterDistribution) -> ConjugateDensity:
    """Return the family of `value`, which the caller knows to have this capability."""
    return cast(ConjugateDensity, get_family(value))


def configure_jumps(model: Mixture, num_rows: int) -> JumpConfig:
    """Return the sizes at which jumps add about `JUMP_OVERHEAD` to the time of a run."""
    costs = get_density_family(model).estimate_jump_costs(model, num_rows)
    num_conditionals = int(np.clip(8 * costs.sweep / costs.proposal, 4, 16))
    cost_in_sweeps = 1.5 + num_conditionals * costs.proposal / costs.sweep
    return JumpConfig(round(cost_in_sweeps / JUMP_OVERHEAD), num_conditionals)


def sort_by_concentration(conditional: ParameterDistribution) -> ParameterDistribution:
    """Put the largest components first, whose matches are the most certain."""
    order = jnp.argsort(-conditional.concentration)
    return jax.tree.map(lambda leaf: leaf[order] if len(leaf) > 1 else leaf, conditional)


def run_jump(
    key: Array,
    model: Mixture,
    pool_index: Array,
    pool: ParameterDistribution,
    target: PosteriorTarget,
    num_conditionals: int,
) -> JumpResult:
    """Propose a mixture from random conditionals of `pool`, and accept or reject it.

    The chain's own conditional, `pool[pool_index]`, is always among them. Otherwise a chain could
    never leave a mode that the others omit, since the reverse proposal would have no density.
    """
    num_components = model.num_components
    selection_key, proposal_key = jax.random.split(key)
    # One call generates all the uniform variates, as each call has a fixed cost.
    shape = 2 * num_components + 1, num_conditionals + 1
    uniforms = jax.random.uniform(selection_key, shape, model.dtype)
    selection_uniforms, acceptance_uniform = uniforms[0, :-1], uniforms[0, -1]
    current_uniforms, proposal_uniforms = jnp.split(uniforms[1:, :-1], 2)
    permutation_uniforms = uniforms[1 : num_components + 1, -1]

    random_indices = (selection_uniforms[1:] * len(pool.concentration)).astype(pool_index.dtype)
    conditionals = tree_index(pool, jnp.concatenate([pool_index[None], random_indices]))
    source_index = (selection_uniforms[0] * num_conditionals).astype(int)
    proposal = labeled_proposal = tree_index(conditionals, source_index).sample(proposal_key)
    if not target.is_exchangeable:
        labeled_proposal = permute_components(proposal, jnp.argsort(permutation_uniforms))

    endpoints = jax.tree.map(
        lambda *leaves: jnp.stack(leaves),
        _Endpoint(model, model, current_uniforms, -jnp.ones_like(source_index)),
        _Endpoint(proposal, labeled_proposal, proposal_uniforms, source_index),
    )
    # A sequential loop compiles the pass over the data once.
    densities = lax.map(functools.partial(_evaluate_endpoint, conditionals, target), endpoints)
    current, proposed = tree_index(densities, 0), tree_index(densities, 1)
    is_accepted = jnp.log1p(-acceptance_uniform) < proposed.log_ratio - current.log_ratio
    mode_threshold = proposed.log_conditionals[source_index] - MODE_CHANGE_LOG_RATIO
    has_changed_mode = is_accepted & (proposed.log_conditionals[0] < mode_threshold)
    return JumpResult(tree_where(is_accepted, labeled_proposal, model), has_changed_mode)


def _evaluate_endpoint(
    conditionals: ParameterDistribution, target: PosteriorTarget, endpoint: _Endpoint
) -> _EndpointDensities:
    model, dataset = endpoint.model, target.dataset
    is_source = jnp.arange(len(conditionals.concentration)) == endpoint.source_index
    log_conditionals = jax.vmap(estimate_proposal_log_density, (0, None, 1, 0))(
        conditionals, model, endpoint.uniforms, is_source
    )
    family = get_density_family(model)
    log_prior = family.compute_log_density(target.broadcast_prior, endpoint.labeled_model)
    max_cancellation = MAX_TOTAL_CANCELLATION / dataset.total_weight
    log_likelihood = compute_log_likelihood(
        model, dataset, is_batched=True, max_cancellation=max_cancellation
    )
    log_ratio = log_likelihood + (log_prior - jax.nn.logsumexp(log_conditionals))
    return _EndpointDensities(log_ratio, log_conditionals)


def estimate_proposal_log_density(
    conditional: ParameterDistribution,
    model: Mixture,
    uniforms: Float[Array, " components"],
    is_source: Bool[Array, ""],
) -> Float[Array, ""]:
    """Return the log of an unbiased estimate of the density of `model`, summed over labelings.

    If `model` was drawn from `conditional` (`is_source`), the matching is the identity.
    """
    family, labels = get_density_family(model), jnp.arange(model.num_components)
    compute_log_terms = family.make_log_kernel(conditional, model)
    min_log_term = jnp.finfo(uniforms.dtype).min / (2 * len(labels))

    def match_component(is_unmatched: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        index, uniform = item
        log_terms = jnp.fmax(compute_log_terms(index[None]), min_log_term)
        log_terms = jnp.where(is_unmatched, log_terms, -jnp.inf)
        max_log_term = log_terms.max()
        terms = jnp.exp(log_terms - max_log_term)
        label = jnp.where(is_source, index, sample_categorical(terms, uniform))
        return is_unmatched & (labels != label), max_log_term + jnp.log(terms.sum())

    _, log_sums = lax.scan(match_component, labels >= 0, (labels, uniforms))
    return log_sums.sum() + family.compute_log_normalizer(conditional)
