"""The compiled loop that advances all chains and stores their draws.

It runs chunks of steps. On a GPU a chunk is a loop with a constant bound and no conditional. On a
CPU, where branches are cheap, it is a single step.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxstat._core.execution import Executor
from jaxstat._core.execution.steps import run_speculatively, run_steps
from jaxstat._core.pytree import tree_where, tree_zeros_like
from jaxstat.mcmc._state import SamplerState
from jaxstat.mcmc._transition import Transition, clone_keys


class FilledSegment(NamedTuple):
    chain_states: PyTree
    segment: PyTree


class _LoopState(NamedTuple):
    step: Array
    chain_states: PyTree
    segment: PyTree


class _StepResult(NamedTuple):
    chain_states: PyTree
    auxiliary: PyTree


class _ChunkResult(NamedTuple):
    last_step: _StepResult
    draws: PyTree
    """Of every step, as `(step, chain, ...)`."""


def fill_segment(
    segment: PyTree,
    state: SamplerState,
    origin: Array,
    stop: Array,
    thin: Array,
    executor: Executor,
    max_chunk_length: int,
) -> FilledSegment:
    """Advance to step `stop`. `segment[i]` gets the draw after `origin + (i + 1) * thin` steps."""
    transition, data, mesh = state.transition, state.data, executor.mesh
    chain_states = transition.map_chain_fields(mesh.get_local_items, state.chain_states)
    chain_states, segment = clone_keys((chain_states, mesh.get_local_items(segment, 1)))
    keys, speculative_data = transition.prepare_loop(
        mesh.get_local_items(state.keys), chain_states, data, executor.local
    )
    schedule = transition.get_schedule(chain_states, data, max_chunk_length)
    take_steps = functools.partial(_take_steps, transition, executor.local, schedule.length)

    def run_chunk(loop_state: _LoopState) -> _LoopState:
        start, chain_states, segment = loop_state
        chunk_keys = jax.random.clone(keys)
        if schedule.length == 1 and speculative_data is None:
            end, step_keys = start + 1, derive_step_keys(chunk_keys, start)
            last_step = _StepResult(*transition.step(step_keys, chain_states, data, executor.local))
        else:
            end = jnp.minimum(start + schedule.count_remaining_steps(start), stop)
            arguments = chunk_keys, start, end, chain_states
            last_step, draws = run_speculatively(take_steps, arguments, speculative_data, data)
            steps = end - schedule.length + jnp.arange(schedule.length)
            is_stored = (steps >= jnp.maximum(start, origin)) & ((steps - origin + 1) % thin == 0)
            segment = _scatter_draws(segment, draws, is_stored, (steps - origin) // thin)
        last_keys = derive_step_keys(keys, end - 1)
        chain_states = transition.finish_chunk(
            last_keys, end - 1, last_step.chain_states, last_step.auxiliary, data, executor
        )
        # `finish_chunk` may have changed the last state. Unless that state is a draw, a later step
        # overwrites it.
        draw_index = jnp.maximum(end - 1 - origin, 0) // thin
        store = functools.partial(lax.dynamic_update_index_in_dim, index=draw_index, axis=0)
        segment = jax.tree.map(store, segment, transition.extract_draw(chain_states))
        return _LoopState(end, chain_states, segment)

    initial = _LoopState(jnp.asarray(state.num_steps), chain_states, segment)
    final = lax.while_loop(lambda loop_state: loop_state.step < stop, run_chunk, initial)
    all_gather = functools.partial(mesh.all_gather_items, num_items=len(state.keys))
    chain_states = transition.map_chain_fields(all_gather, final.chain_states)
    return clone_keys(FilledSegment(chain_states, all_gather(final.segment, axis=1)))


def derive_step_keys(keys: Array, step: Array) -> Array:
    """Return each chain's key for the step with index `step`."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, step)


def _take_steps(
    transition: Transition,
    executor: Executor,
    max_length: int,
    keys: Array,
    start: Array,
    end: Array,
    chain_states: PyTree,
    data: PyTree,
) -> _ChunkResult:
    """Take the steps from `start` to `end`, in a loop of exactly `max_length` iterations."""

    @jax.jit  # Traced once, for `eval_shape` and for the loop.
    def take_step(step_keys: Array, chain_states: PyTree, data: PyTree) -> _StepResult:
        return _StepResult(*transition.step(step_keys, chain_states, data, executor))

    steps = end - max_length + jnp.arange(max_length)
    step_keys = jax.vmap(derive_step_keys, (None, 0))(keys, steps)
    auxiliary_shapes = take_step.eval_shape(step_keys[0], chain_states, data).auxiliary
    pack, unpack = _make_packing(jax.eval_shape(transition.extract_draw, chain_states))

    def run_iteration(previous: _StepResult, index: Array) -> tuple[_StepResult, list[Array]]:
        result = take_step(jax.random.clone(step_keys[index]), previous.chain_states, data)
        # A short chunk discards its first iterations, so one loop serves chunks of every length.
        is_active = index >= max_length - (end - start)
        next_states = tree_where(is_active, result.chain_states, previous.chain_states)
        packed_draw = pack(transition.extract_draw(result.chain_states))
        return _StepResult(next_states, result.auxiliary), packed_draw

    initial = _StepResult(chain_states, tree_zeros_like(auxiliary_shapes))
    last_step, packed_draws = run_steps(run_iteration, initial, max_length)
    return _ChunkResult(last_step, jax.vmap(unpack)(packed_draws))


def _make_packing(shapes: PyTree) -> tuple[Callable, Callable]:
    """Return the maps to and from one vector per dtype, which a single GPU kernel can store."""
    leaves, structure = jax.tree.flatten(shapes)
    indices_by_dtype: dict[DTypeLike, list[int]] = {}
    for index, leaf in enumerate(leaves):
        # int32 is bitcast to float32, so that it needs no vector of its own.
        dtype = jnp.dtype("float32") if leaf.dtype == jnp.int32 else leaf.dtype
        indices_by_dtype.setdefault(dtype, []).append(index)

    def bitcast(array: Array, dtype: DTypeLike) -> Array:
        return array if array.dtype == dtype else lax.bitcast_convert_type(array, dtype)

    def pack(tree: PyTree) -> list[Array]:
        arrays = jax.tree.leaves(tree)
        return [
            jnp.concatenate([bitcast(arrays[index].ravel(), dtype) for index in indices])
            for dtype, indices in indices_by_dtype.items()
        ]

    def unpack(vectors: list[Array]) -> PyTree:
        arrays = list(leaves)
        for vector, indices in zip(vectors, indices_by_dtype.values(), strict=True):
            flat_arrays = lax.split(vector, [leaves[index].size for index in indices])
            for index, array in zip(indices, flat_arrays, strict=True):
                arrays[index] = bitcast(array, leaves[index].dtype).reshape(leaves[index].shape)
        return jax.tree.unflatten(structure, arrays)

    return pack, unpack


def _scatter_draws(segment: PyTree, draws: PyTree, is_stored: Array, indices: Array) -> PyTree:
    def scatter(buffer: Array, values: Array) -> Array:
        return buffer.at[jnp.where(is_stored, indices, len(buffer))].set(values, mode="drop")

    return jax.tree.map(scatter, segment, draws)
