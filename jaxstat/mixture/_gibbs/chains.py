"""The initial state of a run, and the precompilation of its programs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat._core.execution import Executor, derive_item_keys
from jaxstat._core.pytree import tree_index
from jaxstat._core.tracing import get_float_dtype
from jaxstat.mcmc._config import SamplingConfig
from jaxstat.mcmc._loop import precompile_chains
from jaxstat.mcmc._state import SamplerState, repeat_starts
from jaxstat.mixture._gibbs.relabeling import relabel_draws
from jaxstat.mixture._gibbs.target import PosteriorTarget
from jaxstat.mixture._gibbs.transition import GibbsState, GibbsTransition
from jaxstat.mixture._model.capabilities import ConjugateDensity
from jaxstat.mixture._model.initialization import (
    align_to_fixed_parameters,
    draw_starts,
    draw_weighted_subsample,
)
from jaxstat.mixture._protocol import Mixture, get_family


def build_sampler_state(
    key: Array,
    target: PosteriorTarget,
    starts: Mixture | None,
    config: SamplingConfig,
    run_program: Callable | None = None,
) -> SamplerState:
    """Return the state before the first step.

    Args:
        starts: a batch of mixtures, each for a group of consecutive chains. By default the starts
            are random, and only then do the chains jump between modes.
        run_program: what calls the jitted initialization; by default `Executor.run`.
    """
    keys, states = (run_program or config.executor.run)(
        initialize_chains,
        key,
        target,
        starts,
        num_starts=config.num_starts,
        num_chains=config.num_chains,
        executor=config.executor,
    )
    return SamplerState(keys, states, target, 0, GibbsTransition(config.num_chains))


def precompile_run(
    precompile: Callable,
    key: Array,
    target: PosteriorTarget,
    starts: Mixture | None,
    config: SamplingConfig,
) -> None:
    """Submit the three largest programs of a run, whose compilation dominates a first call."""
    state = build_sampler_state(key, target, starts, config, precompile)
    if config.num_stored is None:
        draws = precompile_chains(precompile, state, config).model
        classes = target.get_exchangeability_classes(draws)
        precompile(relabel_draws, draws, classes, config.executor.local, None)


@functools.partial(jax.jit, static_argnames=("num_starts", "num_chains", "executor"))
def initialize_chains(
    key: Array,
    target: PosteriorTarget,
    starts: Mixture | None,
    num_starts: int,
    num_chains: int,
    executor: Executor,
) -> tuple[Array, GibbsState]:
    """Return the chains' keys and states."""
    start_key, chain_key = jax.random.split(key)
    prior, fixed, proposal_pool = target.broadcast_prior, target.fixed, None
    family, num_components = get_family(prior), len(prior.concentration)
    if starts is None:
        subsample = draw_weighted_subsample(target.dataset, num_components)
        num_active = (prior.concentration > 0).sum()
        starts = draw_starts(
            start_key, subsample, family, num_components, num_starts, executor, num_active
        )
        starts = align_to_fixed_parameters(starts, subsample, fixed)
        if num_components > 1 and fixed is None and isinstance(family, ConjugateDensity):
            proposal_pool = repeat_starts(tree_index(prior, None), 2 * num_chains)
    if fixed is not None:
        starts = jax.vmap(fixed.apply)(starts)
    states = GibbsState(
        models=repeat_starts(starts, num_chains),
        num_occupied=jnp.zeros(num_chains, int),
        proposal_pool=proposal_pool,
        mode_change_excess=jnp.zeros((), get_float_dtype()),
    )
    return derive_item_keys(chain_key, num_chains), states
