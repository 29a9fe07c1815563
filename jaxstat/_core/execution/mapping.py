"""`map_items`: one function over many chains, starts, resamples, members or folds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxstat._core.execution.batches import map_in_batches
from jaxstat._core.execution.executor import Executor
from jaxstat._core.execution.loop import Chunk, HostLoop, run_loop
from jaxstat._core.execution.memory import check_device_memory, estimate_workspace_bytes
from jaxstat._core.execution.mesh import SINGLE_DEVICE, DeviceMesh
from jaxstat._core.execution.thread_pool import open_thread_pool
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes
from jaxstat._core.pytree import allocate_zeros, count_bytes, tree_where, tree_zeros_like
from jaxstat._core.tracing import is_eager


def derive_item_keys(key: Array, num_items: int) -> Array:
    """Return one key per item. The key of item `i` does not depend on `num_items`."""
    return jax.vmap(functools.partial(jax.random.fold_in, key))(jnp.arange(num_items))


def map_items[Result](
    function: Callable[..., Result],
    items: PyTree,
    executor: Executor,
    *,
    item_bytes: int | None = None,
    batch_size: int | None = None,
    distribute: bool = False,
    sum_results: bool = False,
    unpack: bool = False,
    description: str = "items",
) -> Result:
    """Return `vmap(function)(items)`, computed in batches that fit the memory budget.

    Args:
        items: a pytree with the items on its leading axis, or a number of items, whose int32
            indices are then mapped.
        item_bytes: the workspace per item. By default it is estimated from the jaxpr, and results
            that exceed the device's memory raise `ValueError`.
        batch_size: the maximum batch size, instead of the one that the budget allows.
        distribute: whether to divide the items among devices; a nested map must not. A plain
            `function` must then be traced inside `Executor.run`. A callable pytree with a number
            of items is compiled here, and an eager call uses threads and reports progress.
        sum_results: whether to return the sum of the results, which are then not all stored. It
            requires a number of items, and excludes `distribute`.
        unpack: whether `items` is a tuple whose elements are separate arguments of `function`.
        description: the name of the items in error messages and progress bars.
    """
    if unpack:
        function = _unpack_arguments(function)
    if distribute and not jax.tree_util.all_leaves([function]):
        return _compile_and_map(function, items, executor, description)
    num_items = items if isinstance(items, int) else len(jax.tree.leaves(items)[0])
    if sum_results:
        return _sum_results(function, num_items, executor)
    if batch_size is None and item_bytes is None:
        batch_size, _ = _plan_batches(function, items, executor, description)
    batch_size = executor.get_batch_size(item_bytes or 0) if batch_size is None else batch_size
    items = jnp.arange(items, dtype=np.int32) if isinstance(items, int) else items
    mesh = executor.mesh if distribute else SINGLE_DEVICE
    return map_in_batches(function, items, batch_size, mesh)


def _unpack_arguments[Result](function: Callable[..., Result]) -> Callable[[tuple], Result]:
    return lambda arguments: function(*arguments)


INDEX_SHAPE = jax.ShapeDtypeStruct((), np.int32)


def _plan_batches(
    function: Callable, items: PyTree, executor: Executor, description: str
) -> tuple[int, PyTree]:
    """Return the batch size and the shapes of one result, and check that all results fit."""
    num_items, item = items, INDEX_SHAPE
    if not isinstance(items, int):
        num_items = len(jax.tree.leaves(items)[0])
        item = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), items)
    item_bytes, result_shapes = estimate_workspace_bytes(function, item)
    required_bytes = item_bytes + 2 * num_items * count_bytes(result_shapes)
    check_device_memory(required_bytes, f"{num_items:,} {description}", "Ask for fewer.")
    return min(executor.get_batch_size(item_bytes), num_items), result_shapes


def _sum_results[Result](
    function: Callable[..., Result], num_items: int, executor: Executor
) -> Result:
    item_bytes, result_shapes = estimate_workspace_bytes(function, INDEX_SHAPE)
    num_batches, batch_size = compute_batch_sizes(num_items, executor.get_batch_size(item_bytes))

    def add_batch(totals: Result, indices: Array) -> tuple[Result, None]:
        results = map_in_batches(function, jnp.minimum(indices, num_items - 1), batch_size)
        zeros = tree_zeros_like(result_shapes, batch_size)
        results = tree_where(indices < num_items, results, zeros)
        return jax.tree.map(
            lambda total, values: total + values.sum(0, total.dtype), totals, results
        ), None

    indices = jnp.arange(num_batches * batch_size, dtype=np.int32).reshape(num_batches, batch_size)
    return lax.scan(add_batch, tree_zeros_like(result_shapes), indices)[0]


def _compile_and_map[Result](
    task: Callable[..., Result], num_items: int, executor: Executor, description: str
) -> Result:
    """Select the backend for a callable pytree: threads, chunks, or a single program."""
    options = {"num_items": num_items, "executor": executor, "description": description}
    mesh = executor.mesh
    executor.processes.check_same_function(task, np.int32(0))
    if is_eager(task):
        batch, result_shapes = _get_batch_shapes.eval_shape(task, **options)
        num_batches, batch_size = compute_batch_sizes(num_items, len(batch) * mesh.num_item_shards)
        if (num_threads := min(executor.count_threads(task), num_batches)) > 1:
            return _map_on_threads(
                task, result_shapes, len(batch), num_threads, executor, description
            )
        if num_batches > 1:
            loop = _DeviceMap(mesh.replicate(task), mesh, description, batch_size, num_items)
            state = run_loop(loop, _MapState(allocate_zeros(result_shapes), 0), executor)
            return mesh.fetch(state.results)
    return executor.run(_map_task, task, **options)


@functools.partial(jax.jit, static_argnames=("num_items", "executor", "description"))
def _map_task(task: Callable, num_items: int, executor: Executor, description: str) -> PyTree:
    return map_items(
        lambda index: task(index), num_items, executor, distribute=True, description=description
    )


@functools.partial(jax.jit, static_argnames=("num_items", "executor", "description"))
def _get_batch_shapes(
    task: Callable, num_items: int, executor: Executor, description: str
) -> tuple[Array, PyTree]:
    """For `eval_shape`, which JAX caches: an array as long as a batch, and all the results."""
    batch_size, result_shapes = _plan_batches(task, num_items, executor, description)
    return jnp.zeros(batch_size), tree_zeros_like(result_shapes, num_items)


class _MapState(NamedTuple):
    results: PyTree
    num_completed: int


@dataclasses.dataclass
class _DeviceMap(HostLoop[_MapState]):
    task: Callable
    mesh: DeviceMesh
    unit_name: str
    stride: int
    total_steps: int

    def run_chunk(self, state: _MapState, num_strides: int) -> Chunk[_MapState]:
        start = state.num_completed
        stop = min(self.total_steps, start + num_strides * self.stride)
        arguments = state.results, self.task, 0, start, stop
        results = self.mesh.run_donating(
            _fill_results, *arguments, batch_size=self.stride, mesh=self.mesh
        )
        return Chunk(_MapState(results, stop), stop - start, stop == self.total_steps)


class _ThreadedMap(HostLoop[_MapState]):
    """Thread `i` fills `results[i]` with `shard_size` items from `offsets[i]` on."""

    is_compiled = True

    def __init__(
        self,
        task: Callable,
        map_on_threads: Callable,
        offsets: np.ndarray,
        shard_size: int,
        batch_size: int,
        description: str,
    ) -> None:
        self.task, self.map_on_threads, self.offsets = task, map_on_threads, offsets
        self.shard_size, self.batch_size, self.unit_name = shard_size, batch_size, description
        self.stride, self.total_steps = len(offsets) * batch_size, len(offsets) * shard_size

    def run_chunk(self, state: _MapState, num_strides: int) -> Chunk[_MapState]:
        start = state.num_completed
        stop = min(self.shard_size, start + num_strides * self.batch_size)
        results = self.map_on_threads(
            (shard, self.task, offset, np.int32(start), np.int32(stop))
            for shard, offset in zip(state.results, self.offsets, strict=True)
        )
        num_steps = len(self.offsets) * (stop - start)
        return Chunk(_MapState(list(results), stop), num_steps, stop == self.shard_size)


def _map_on_threads(
    task: Callable,
    result_shapes: PyTree,
    max_batch_size: int,
    max_threads: int,
    executor: Executor,
    description: str,
) -> PyTree:
    """The last shard overlaps the one before it, so that all have one size and one program."""
    num_items = len(jax.tree.leaves(result_shapes)[0])
    num_threads, shard_size = compute_batch_sizes(num_items, -(-num_items // max_threads))
    _, batch_size = compute_batch_sizes(shard_size, max_batch_size)
    offsets = np.minimum(np.arange(num_threads) * shard_size, num_items - shard_size)
    shard_shapes = jax.tree.map(
        lambda leaf: leaf.update(shape=(shard_size, *leaf.shape[1:])), result_shapes
    )
    shards, task = [allocate_zeros(shard_shapes) for _ in offsets], jax.device_put(task)
    example = shards[0], task, *[np.int32(0)] * 3
    with open_thread_pool(
        num_threads, _fill_local_results, *example, batch_size=batch_size, mesh=SINGLE_DEVICE
    ) as map_on_threads:
        loop = _ThreadedMap(
            task, map_on_threads, offsets.astype(np.int32), shard_size, batch_size, description
        )
        shards = run_loop(loop, _MapState(shards, 0), executor).results
    return _concatenate_shards(shards, num_items)


@functools.partial(jax.jit, static_argnums=1)
def _concatenate_shards(shards: list[PyTree], num_items: int) -> PyTree:
    def concatenate(*leaves: Array) -> Array:
        overlap = len(leaves) * len(leaves[0]) - num_items
        return jnp.concatenate([*leaves[:-1], leaves[-1][overlap:]])

    return jax.tree.map(concatenate, *shards)


def _fill_results(
    results: PyTree,
    task: Callable,
    offset: Array,
    start: Array,
    stop: Array,
    batch_size: int,
    mesh: DeviceMesh,
) -> PyTree:
    """Set `results[i] = task(offset + i)` for at least `start <= i < stop`."""
    num_results = len(jax.tree.leaves(results)[0])

    def fill_batch(batch_index: Array, results: PyTree) -> PyTree:
        first = jnp.minimum(start + batch_index * batch_size, num_results - batch_size)
        first = first.astype(np.int32)
        indices = (offset + first + jnp.arange(batch_size)).astype(np.int32)
        store = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(store, results, map_in_batches(task, indices, batch_size, mesh))

    return lax.fori_loop(0, -((start - stop) // batch_size), fill_batch, results)


_fill_local_results = jax.jit(
    _fill_results, static_argnames=("batch_size", "mesh"), donate_argnums=0
)
