"""The protocol of a transition of all chains, and its implementation for independent chains."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.execution import Executor, map_items
from jaxstat._core.pytree import tree_unflatten_like
from jaxstat._core.tracing import is_key
from jaxstat._core.user_code.callables import StaticValue, make_static_value


@dataclasses.dataclass(frozen=True)
class ChunkSchedule:
    """Chunks end every `length` steps from the start of each period, and at the period's end."""

    length: int
    period: int
    offset: Array | int = 0
    """A step at which a period starts."""

    def count_remaining_steps(self, step: Array | int) -> Array | int:
        """Return the number of steps from `step` to the end of its chunk."""
        phase = (step - self.offset) % self.period
        bounds = self.length - phase % self.length, self.period - phase
        return jnp.minimum(*bounds) if isinstance(phase, Array) else min(bounds)


@runtime_checkable
class Transition(Protocol):
    """One Markov step of all chains. It is hashable, since it is a static argument under `jit`."""

    def specialize_data(self, data: PyTree, platform: str) -> PyTree:
        """On the host: return `data` in the form that a run on `platform` reads."""

    def refresh_cache_key(self, keys: Array, states: PyTree, data: PyTree) -> Self:
        """On the host: return the transition keyed on what any user code in it computes now."""

    def set_num_warmup(self, data: PyTree, num_warmup: int) -> PyTree:
        """On the host: return `data` for a warm-up that has been extended to `num_warmup` steps."""

    def get_schedule(self, states: PyTree, data: PyTree, max_length: int) -> ChunkSchedule:
        """Return chunks of at most `max_length` steps, which end wherever `finish_chunk` acts."""

    def prepare_loop(
        self, keys: Array, states: PyTree, data: PyTree, executor: Executor
    ) -> tuple[Array, PyTree]:
        """Return the chains' keys, and the data for speculative steps or `None`."""

    def step(
        self, keys: Array, states: PyTree, data: PyTree, executor: Executor
    ) -> tuple[PyTree, PyTree]:
        """Return the next states of this device's chains, and the `auxiliary` of `finish_chunk`."""

    def finish_chunk(
        self,
        keys: Array,
        index: Array,
        states: PyTree,
        auxiliary: PyTree,
        data: PyTree,
        executor: Executor,
    ) -> PyTree:
        """Complete step `index`, the last of a chunk. Only this may branch or communicate."""

    def map_chain_fields(self, function: Callable[[PyTree], PyTree], states: PyTree) -> PyTree:
        """Apply `function` to the fields of `states` that have a leading chain axis."""

    def extract_draw(self, states: PyTree) -> PyTree:
        """Return the values to store, with a leading chain axis."""


@dataclasses.dataclass(frozen=True)
class IndependentTransition:
    """A `Transition` that applies one kernel to each chain. User code is in `StaticValue`s."""

    kernel: Callable
    """`(key, state, data) -> state`."""
    record_fn: Callable | None
    """`state -> draw`, or `None` to store the state."""
    bytes_per_chain: int | None = None
    """The kernel's workspace. By default it is estimated from the jaxpr."""

    def specialize_data[Data](self, data: Data, platform: str) -> Data:
        return data

    def refresh_cache_key(self, keys: Array, states: PyTree, data: PyTree) -> Self:
        if not isinstance(self.kernel, StaticValue):
            return self
        key, state = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), (keys, states)
        )
        kernel, record_fn = make_static_value(self.kernel.value, key, state, data), self.record_fn
        if isinstance(record_fn, StaticValue):
            record_fn = make_static_value(record_fn.value, state)
        return dataclasses.replace(self, kernel=kernel, record_fn=record_fn)

    def set_num_warmup[Data](self, data: Data, num_warmup: int) -> Data:
        return data

    def get_schedule(self, states: PyTree, data: PyTree, max_length: int) -> ChunkSchedule:
        return ChunkSchedule(max_length, max_length)

    def prepare_loop(
        self, keys: Array, states: PyTree, data: PyTree, executor: Executor
    ) -> tuple[Array, None]:
        return keys, None

    def step[States](
        self, keys: Array, states: States, data: PyTree, executor: Executor
    ) -> tuple[States, None]:
        new_states = map_items(
            lambda key_and_state: self.kernel(*key_and_state, data),
            (keys, states),
            executor,
            item_bytes=self.bytes_per_chain,
            description="chains",
        )
        return tree_unflatten_like(states, new_states), None

    def finish_chunk[States](
        self,
        keys: Array,
        index: Array,
        states: States,
        auxiliary: None,
        data: PyTree,
        executor: Executor,
    ) -> States:
        return states

    def map_chain_fields(self, function: Callable[[PyTree], PyTree], states: PyTree) -> PyTree:
        return function(states)

    def extract_draw(self, states: PyTree) -> PyTree:
        states = clone_keys(states)
        return states if self.record_fn is None else jax.vmap(self.record_fn)(states)


def clone_keys[Tree](tree: Tree) -> Tree:
    """Clone the random keys in `tree`, so that storing one does not count as its reuse."""
    return jax.tree.map(lambda leaf: jax.random.clone(leaf) if is_key(leaf) else leaf, tree)
