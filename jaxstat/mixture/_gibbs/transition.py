"""The transition of a mixture's chains: a sweep in every step, and periodically a mode jump."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.execution import Executor, map_items
from jaxstat._core.numerics import philox
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.pytree import pytree, replace, tree_concatenate, tree_index, tree_where
from jaxstat.mcmc._transition import ChunkSchedule
from jaxstat.mixture._gibbs.mode_jump import (
    JumpResult,
    configure_jumps,
    run_jump,
    sort_by_concentration,
)
from jaxstat.mixture._gibbs.sweep import run_sweep
from jaxstat.mixture._gibbs.target import PosteriorTarget
from jaxstat.mixture._model.expectation import get_kernel_cost
from jaxstat.mixture._model.speculation import prepare_speculation, specialize_dataset
from jaxstat.mixture._protocol import Mixture, ParameterDistribution, get_family

# The tenths of the warm-up at which jumps start, and at which the proposal pool is frozen.
JUMP_START_TENTHS, ADAPTATION_END_TENTHS = 2, 8
# If the warm-up's jumps from the frozen pool change the mode at a rate below MIN_MODE_CHANGE_RATE,
# the interval between later jumps is multiplied by JUMP_BACKOFF_FACTOR.
JUMP_BACKOFF_FACTOR, MIN_MODE_CHANGE_RATE = 10, 0.004
# A sweep splits its key in two, which are the streams 0 and 1 of that key.
JUMP_STREAM = 2


class GibbsDraw[M: Mixture](NamedTuple):
    """The values that a run stores, with a leading axis for the chains."""

    model: M
    num_occupied: Array


@pytree
class GibbsState:
    """The state of all the chains."""

    models: Mixture
    num_occupied: Array
    proposal_pool: ParameterDistribution | None
    """Each chain's conditional at the first jump, then each chain's at its latest jump during the
    adaptation. None disables the jumps."""
    mode_change_excess: Array
    """The mode change rate minus its minimum, summed over the warm-up's last jumps."""


@dataclasses.dataclass(frozen=True)
class GibbsTransition:
    """The implementation of `mcmc._transition.Transition`, which documents these methods."""

    num_chains: int

    def step(
        self, keys: Array, states: GibbsState, target: PosteriorTarget, executor: Executor
    ) -> tuple[GibbsState, ParameterDistribution | None]:
        sweep_chain = functools.partial(
            run_sweep, dataset=target.dataset, prior=target.broadcast_prior, fixed=target.fixed
        )
        item_bytes = _estimate_sweep_bytes(states, target)
        results = map_items(
            sweep_chain, (keys, states.models), executor, item_bytes=item_bytes, unpack=True
        )
        states = replace(states, models=results.model, num_occupied=results.num_occupied)
        return states, None if states.proposal_pool is None else results.conditional

    def finish_chunk(
        self,
        keys: Array,
        index: Array,
        states: GibbsState,
        conditionals: ParameterDistribution | None,
        target: PosteriorTarget,
        executor: Executor,
    ) -> GibbsState:
        """Run a jump in every chain, if one is scheduled after step `index`."""
        if conditionals is None:
            return states
        interval = configure_jumps(states.models, target.dataset.num_rows).interval
        is_frequent = (index < target.num_warmup) | (states.mode_change_excess >= 0)
        period = jnp.where(is_frequent, interval, JUMP_BACKOFF_FACTOR * interval)
        jump_start = _get_jump_start(target)
        is_due = (index >= jump_start) & ((index - jump_start) % period == 0)
        run_jumps = functools.partial(
            self._run_jumps, keys, index, states, conditionals, target, executor, is_due
        )
        return lax.cond(reduce_all_over_vmap(~is_due), lambda: states, run_jumps)

    def _run_jumps(
        self,
        keys: Array,
        index: Array,
        states: GibbsState,
        conditionals: ParameterDistribution,
        target: PosteriorTarget,
        executor: Executor,
        is_due: Array,
    ) -> GibbsState:
        """`is_due` is false only under `vmap`, for the runs whose schedule differs."""
        num_chains, adaptation_end = self.num_chains, _get_adaptation_end(target)
        num_conditionals = configure_jumps(states.models, target.dataset.num_rows).num_conditionals

        def update_pool() -> ParameterDistribution | None:
            # Through the second half, a mode that one chain found reaches the others at an
            # exponential rate. The first half retains the modes that all chains have left.
            latest = jax.vmap(sort_by_concentration)(conditionals)
            latest = executor.mesh.all_gather_items(latest, num_chains)
            initial = tree_index(states.proposal_pool, np.s_[:num_chains])
            initial = tree_where(index == _get_jump_start(target), latest, initial)
            new_pool = tree_concatenate(initial, latest)
            return tree_where(index <= adaptation_end, new_pool, states.proposal_pool)

        is_frozen = reduce_all_over_vmap(index > adaptation_end)
        pool = lax.cond(is_frozen, lambda: states.proposal_pool, update_pool)

        def jump_chain(key: Array, model: Mixture, pool_index: Array) -> JumpResult:
            jump_key = jax.random.fold_in(key, JUMP_STREAM)
            return run_jump(jump_key, model, pool_index, pool, target, num_conditionals)

        pool_indices = executor.mesh.get_local_items(num_chains + jnp.arange(num_chains))
        item_bytes = 2 * _estimate_sweep_bytes(states, target)
        items = keys, states.models, pool_indices
        results = map_items(jump_chain, items, executor, item_bytes=item_bytes, unpack=True)
        rate = executor.mesh.all_gather_items(results.has_changed_mode, num_chains).mean()
        is_measured = (index >= adaptation_end) & (index < target.num_warmup)
        excess = states.mode_change_excess + jnp.where(is_measured, rate - MIN_MODE_CHANGE_RATE, 0)
        new_states = GibbsState(results.model, states.num_occupied, pool, excess)
        return tree_where(is_due, new_states, states)

    def get_schedule(
        self, states: GibbsState, target: PosteriorTarget, max_length: int
    ) -> ChunkSchedule:
        if states.proposal_pool is None:
            return ChunkSchedule(max_length, max_length)
        interval = configure_jumps(states.models, target.dataset.num_rows).interval
        _, length = compute_batch_sizes(interval, max_length)
        return ChunkSchedule(length, interval, _get_jump_start(target) + 1)

    def specialize_data(self, target: PosteriorTarget, platform: str) -> PosteriorTarget:
        dataset, family = (
            replace(target.dataset, platform=platform),
            get_family(target.broadcast_prior),
        )
        return replace(target, dataset=specialize_dataset(dataset, family, is_sampling=True))

    def prepare_loop(
        self, keys: Array, states: GibbsState, target: PosteriorTarget, executor: Executor
    ) -> tuple[Array, PosteriorTarget | None]:
        if target.dataset.platform == "cpu":
            return keys, None
        keys = jax.vmap(philox.derive_key)(jax.random.clone(keys))
        num_fixed = 0 if target.fixed is None else len(target.fixed.names)
        if num_fixed == len(get_family(states.models).parameter_fields):
            return keys, None  # No sampled parameter could propagate the NaN of a failed step.
        dataset = prepare_speculation(states.models, target.dataset, executor, is_sampling=True)
        return keys, None if dataset is None else replace(target, dataset=dataset)

    def refresh_cache_key(self, keys: Array, states: GibbsState, target: PosteriorTarget) -> Self:
        return self

    def set_num_warmup(self, target: PosteriorTarget, num_warmup: int) -> PosteriorTarget:
        return replace(target, num_warmup=num_warmup)

    def map_chain_fields(
        self, function: Callable[[GibbsDraw], GibbsDraw], states: GibbsState
    ) -> GibbsState:
        fields = function(self.extract_draw(states))
        return replace(states, models=fields.model, num_occupied=fields.num_occupied)

    def extract_draw(self, states: GibbsState) -> GibbsDraw:
        return GibbsDraw(states.models, states.num_occupied)


def _get_jump_start(target: PosteriorTarget) -> Array | int:
    return target.num_warmup // 10 * JUMP_START_TENTHS


def _get_adaptation_end(target: PosteriorTarget) -> Array | int:
    return target.num_warmup // 10 * ADAPTATION_END_TENTHS


def _estimate_sweep_bytes(states: GibbsState, target: PosteriorTarget) -> int:
    return get_kernel_cost(states.models, target.dataset, is_batched=True).workspace_bytes
