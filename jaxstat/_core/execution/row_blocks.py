"""`reduce_rows` and `map_rows`: passes over rows in blocks, with the rows on the last axis."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxstat._core.execution.executor import Executor
from jaxstat._core.execution.memory import estimate_workspace_bytes
from jaxstat._core.execution.row_source import RowPartition, RowSource
from jaxstat._core.numerics.batch_sizes import (
    SIMD_WIDTH,
    compute_batch_sizes,
    round_up_to_simd_width,
)
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import tree_index, tree_zeros_like
from jaxstat._core.tracing import get_float_dtype

type BlockFunction = Callable[[Array, PyTree, Array], PyTree]


def reduce_rows(
    function: BlockFunction,
    source: RowSource,
    block_size: int,
    *,
    prepare: Callable[[RowPartition], RowPartition] | None = None,
    align_blocks: bool = False,
) -> PyTree:
    """Return the sum of `function(block_index, tables, weights)` over blocks of rows.

    Each leaf of the sum is a `DoubleWord`, so a long sum keeps its precision. Rows that pad a block
    have weight zero.

    Args:
        source: the rows; `RowPartition(tables, weights=weights)` for arrays in memory.
        prepare: a transformation of each partition, before it is divided into blocks.
        align_blocks: whether a row keeps its block and its index in it under any partitioning, so
            that random numbers keyed by `block_index` do not depend on the mesh.
    """

    def reduce_partition(partition: RowPartition) -> PyTree:
        partition = partition if prepare is None else prepare(partition)
        if partition.start is None:
            return _sum_blocks(function, partition, block_size)
        if align_blocks:
            return _sum_aligned_blocks(function, partition, block_size, source.num_rows)
        _, even_size = compute_batch_sizes(partition.num_rows, block_size)
        return _sum_blocks(function, partition, round_up_to_simd_width(even_size))

    return source.sum(reduce_partition)


def _sum_blocks(function: BlockFunction, partition: RowPartition, block_size: int) -> PyTree:
    num_rows, weights = partition.num_rows, partition.weights
    indices = jnp.arange(-(-num_rows // block_size))
    if len(indices) == 1 and partition.first_block is None:
        weights = jnp.ones(num_rows, get_float_dtype()) if weights is None else weights
        tables = _pad_rows(partition.tables, block_size)
        sums = function(indices[0], tables, jnp.pad(weights, (0, block_size - num_rows)))
        return jax.tree.map(lambda value: DoubleWord(value, None), sums)

    def sum_block(index: Array) -> PyTree:
        # The last block overlaps the previous one, and gives the repeated rows weight zero.
        start = jnp.minimum(index * block_size, num_rows - block_size)
        slice_block = functools.partial(
            lax.dynamic_slice_in_dim, start_index=start, slice_size=block_size, axis=-1
        )
        mask = (start + jnp.arange(block_size) >= index * block_size).astype(get_float_dtype())
        tables = jax.tree.map(slice_block, partition.tables)
        return function(index, tables, mask if weights is None else mask * slice_block(weights))

    if partition.first_block is not None:  # An index beyond the last block masks all its rows.
        indices = indices[:: partition.block_stride] + partition.first_block
    return _accumulate_blocks(sum_block, indices)


def _sum_aligned_blocks(
    function: BlockFunction, partition: RowPartition, block_size: int, total_rows: int
) -> PyTree:
    """Sum over the blocks of the whole source that intersect `partition`."""
    start, num_rows = jnp.asarray(partition.start), partition.num_rows

    def sum_block(index: Array) -> PyTree:
        first_row = jnp.minimum(index * block_size, max(total_rows - block_size, 0))
        row_indices = first_row + jnp.arange(block_size)
        is_local = row_indices >= jnp.maximum(index * block_size, start)
        is_local &= row_indices - start < num_rows
        local_indices = jnp.clip(row_indices - start, 0, num_rows - 1)
        tables, weights = tree_index((partition.tables, partition.weights), (..., local_indices))
        return function(index, tables, jnp.where(is_local, weights, 0))

    num_blocks = min(-(-num_rows // block_size) + 1, -(-total_rows // block_size))
    return _accumulate_blocks(sum_block, start // block_size + jnp.arange(num_blocks))


def _accumulate_blocks(sum_block: Callable[[Array], PyTree], indices: Array) -> PyTree:
    sum_block = jax.jit(sum_block)  # Traced once, for both its shapes and the loop.

    def add_block(totals: PyTree, index: Array) -> tuple[PyTree, None]:
        # A gradient recomputes each block, so its memory does not grow with the rows.
        values = jax.checkpoint(sum_block, prevent_cse=False)(index)
        return jax.tree.map(lambda value, total: total + value, values, totals), None

    zeros = tree_zeros_like(jax.eval_shape(sum_block, indices[0]))
    return lax.scan(add_block, jax.tree.map(lambda zero: DoubleWord(zero, zero), zeros), indices)[0]


def map_rows[Result](
    function: Callable[..., Result],
    rows: PyTree,
    executor: Executor,
    *,
    row_bytes: int | None = None,
    block_size: int | None = None,
) -> Result:
    """Return `function(rows)`, computed in blocks. Its results have the rows on the last axis too.

    Args:
        row_bytes: the workspace per row; by default it is estimated from the jaxpr.
        block_size: the maximum block size, instead of the one that the memory budget allows.
    """
    if block_size is None:
        if row_bytes is None:
            single_row = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct((*leaf.shape[:-1], 1), leaf.dtype), rows
            )
            row_bytes = estimate_workspace_bytes(lambda row: function(row), single_row).item_bytes
        block_size = executor.get_batch_size(row_bytes)
    num_rows = jax.tree.leaves(rows)[0].shape[-1]
    num_blocks, size = compute_batch_sizes(num_rows, block_size)
    if num_blocks == 1:
        return function(rows)
    size = min(round_up_to_simd_width(size), block_size // SIMD_WIDTH * SIMD_WIDTH or size)
    num_blocks = -(-num_rows // size)

    def split_blocks(leaf: Array) -> Array:
        return jnp.moveaxis(leaf.reshape(*leaf.shape[:-1], num_blocks, size), -2, 0)

    def merge_blocks(leaf: Array) -> Array:
        return jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1)[..., :num_rows]

    blocks = jax.tree.map(split_blocks, _pad_rows(rows, num_blocks * size))
    return jax.tree.map(merge_blocks, lax.map(function, blocks))


def _pad_rows[Tree](rows: Tree, length: int) -> Tree:
    def pad_leaf(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, 0)] * (leaf.ndim - 1) + [(0, length - leaf.shape[-1])], "edge")

    return jax.tree.map(pad_leaf, rows)
