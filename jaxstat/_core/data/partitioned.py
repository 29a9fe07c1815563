"""The `RowSource` implementations for rows that are sharded over devices or streamed."""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxstat._core.execution.mesh import ROW_AXIS, DeviceMesh, RowSharded
from jaxstat._core.execution.row_source import RowPartition
from jaxstat._core.numerics.double_word import DoubleWord, add_double_words, is_double_word
from jaxstat._core.numerics.systematic_sampling import (
    compute_systematic_positions,
    find_last_positive_index,
)
from jaxstat._core.pytree import pytree, static, tree_index, tree_zeros_like
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import HostOrDeviceArray

READERS: weakref.WeakValueDictionary[int, Callable] = weakref.WeakValueDictionary()
"""The function from a partition's index to its arrays, by handle, for the duration of a call."""


@pytree
class PartitionedRows:
    """Partitions of equal length. The rows that pad a shorter one have weight zero."""

    bounds: HostOrDeviceArray
    """Partition `i` has the rows from `bounds[i]` to `bounds[i + 1]`."""
    num_rows: int = static()
    is_weighted: bool = static()
    mesh: DeviceMesh = static()

    @property
    def is_addressable(self) -> bool:
        """Whether all the rows are in the device memory of this process."""
        return False

    def concatenate(self) -> RowPartition:
        """Return all the rows, on the host."""
        raise ValueError(
            "The rows cannot be copied to this host: other processes own some of them."
        )

    def _load_arrays(self, local_index: Array | int, index: Array | int) -> tuple:
        """Return the tables, metadata and weights of one of this device's partitions."""
        raise NotImplementedError

    def sum[Result](self, function: Callable[[RowPartition], Result]) -> Result:
        totals = self._reduce_local_partitions(function, _add)
        if self.mesh.num_row_shards == 1:
            return totals
        return jax.tree.map(_sum_over_shards, totals, is_leaf=is_double_word)

    def max[Result](self, function: Callable[[RowPartition], Result]) -> Result:
        maxima = self._reduce_local_partitions(
            lambda partition: lax.stop_gradient(function(partition)), jnp.maximum
        )
        if self.mesh.num_row_shards == 1:
            return maxima
        return jax.tree.map(lambda leaf: lax.all_gather(leaf, ROW_AXIS).max(0), maxima)

    def sample[Result](
        self,
        get_values: Callable[[RowPartition], Result],
        get_masses: Callable[[RowPartition], Array] | None,
        num_samples: int,
    ) -> Result:
        partition_masses = jnp.diff(self.bounds)
        if get_masses is not None:
            indices = jnp.arange(len(partition_masses))
            partition_masses = self.sum(
                lambda rows: jnp.where(indices == rows.index, get_masses(rows).sum(), 0)
            )
        cumulative = jnp.cumsum(partition_masses)
        total = self.num_rows if get_masses is None else cumulative[-1]
        positions = compute_systematic_positions(total, num_samples)
        partition_indices = jnp.minimum(
            jnp.searchsorted(cumulative, positions, "right"),
            find_last_positive_index(partition_masses),
        )
        positions = jnp.maximum(positions - (cumulative - partition_masses)[partition_indices], 0)

        def sample_partition(partition: RowPartition) -> list[Array]:
            """Return the sampled values that are in `partition`, and zeros for the others."""
            row_indices = jnp.minimum(positions, partition.num_rows - 1)
            if get_masses is not None:
                masses = get_masses(partition)
                row_indices = jnp.searchsorted(jnp.cumsum(masses), positions, "right")
                row_indices = jnp.minimum(row_indices, find_last_positive_index(masses))
            leaves = jax.tree.leaves(tree_index(get_values(partition), (..., row_indices)))
            is_local = partition_indices == partition.index
            return [jnp.where(lax.broadcast_to_rank(is_local, a.ndim), a, 0) for a in leaves]

        shapes, structure = jax.tree.flatten(
            jax.eval_shape(lambda: get_values(self._load_partition(0)))
        )
        pairs = zip(self.sum(sample_partition), shapes, strict=True)
        return jax.tree.unflatten(structure, [leaf.astype(shape.dtype) for leaf, shape in pairs])

    def average_over_shards(self, value: Array) -> Array:
        return value if self.mesh.num_row_shards == 1 else lax.pmean(value, ROW_AXIS)

    @property
    def _num_local_partitions(self) -> int:
        return (len(self.bounds) - 1) // self.mesh.num_row_shards

    def _load_partition(self, local_index: Array | int) -> RowPartition:
        index = local_index
        if self.mesh.num_row_shards > 1:
            index += lax.axis_index(ROW_AXIS) * self._num_local_partitions
        tables, metadata, weights = self._load_arrays(local_index, index)
        start, stop = (jnp.asarray(self.bounds)[index + offset] for offset in (0, 1))
        is_present = jnp.arange(tables[0].high.shape[-1]) < stop - start
        weights = jnp.where(is_present, 1 if weights is None else weights, 0)
        return RowPartition(tables, metadata, weights.astype(get_float_dtype()), start, index)

    def _reduce_local_partitions(self, function: Callable, combine: Callable) -> PyTree:
        if self._num_local_partitions == 1:
            return function(self._load_partition(0))
        # Traced once, for both its shapes and the loop.
        evaluate = jax.jit(lambda local_index: function(self._load_partition(local_index)))

        def accumulate(totals: PyTree, local_index: Array) -> tuple[PyTree, None]:
            values = evaluate(local_index)
            return jax.tree.map(combine, totals, values, is_leaf=is_double_word), None

        local_indices = jnp.arange(self._num_local_partitions)
        zeros = jax.tree.map(
            lambda node: node.with_low_part() if is_double_word(node) else node,
            tree_zeros_like(jax.eval_shape(evaluate, local_indices[0])),
            is_leaf=is_double_word,
        )
        return lax.scan(accumulate, zeros, local_indices)[0]


@pytree
class ShardedRows(PartitionedRows):
    """One partition in the memory of each device along the row axis."""

    shards: RowSharded | None
    """None after loading, if other processes held some of the rows."""

    @property
    def is_addressable(self) -> bool:
        leaves = jax.tree.leaves(self.shards)
        return bool(leaves) and all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves)

    def concatenate(self) -> RowPartition:
        if self.shards is None or not self.is_addressable:
            return super().concatenate()
        lengths = np.diff(self.bounds)

        def concatenate_leaf(shards: np.ndarray) -> np.ndarray:
            pairs = zip(shards, lengths, strict=True)
            return np.concatenate([shard[..., :length] for shard, length in pairs], -1)

        return RowPartition(*jax.tree.map(concatenate_leaf, jax.device_get(self.shards.value)))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"shards": self.shards if self.is_addressable else None}

    def _load_arrays(self, local_index: Array | int, index: Array | int) -> tuple:
        if self.shards is None:
            raise ValueError(
                "The run has no rows: several processes owned them, so they were not saved."
            )
        return tree_index(self.shards.value, local_index)


class PartitionShapes(NamedTuple):
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    structure: PyTreeDef


@pytree
class StreamedRows(PartitionedRows):
    """Rows that stay on the host, from which a callback reads one partition at a time."""

    handle: HostOrDeviceArray
    """The key of the reader in `READERS`."""
    shapes: PartitionShapes = static()

    def _load_arrays(self, local_index: Array | int, index: Array | int) -> tuple:
        # As 32-bit words: JAX calls back on threads that do not share a `jax.enable_x64` block.
        word_shapes = [
            jax.ShapeDtypeStruct((*leaf.shape, leaf.dtype.itemsize // 4), np.uint32)
            for leaf in self.shapes.leaves
        ]
        words = jax.pure_callback(
            _read_partition, word_shapes, self.handle, index, vmap_method="sequential"
        )
        leaves = [
            lax.bitcast_convert_type(leaf, shape.dtype).reshape(shape.shape)
            for leaf, shape in zip(words, self.shapes.leaves, strict=True)
        ]
        return jax.tree.unflatten(self.shapes.structure, leaves)


def _read_partition(handle: Array, index: Array) -> list[np.ndarray]:
    leaves = jax.tree.leaves(READERS[int(handle)](int(index)))
    return [leaf[..., None].view(np.uint32) for leaf in leaves]


def _add(total: PyTree, value: PyTree) -> PyTree:
    return add_double_words(total, value) if is_double_word(value) else total + value


def _sum_over_shards(total: Array | DoubleWord) -> Array | DoubleWord:
    if not isinstance(total, DoubleWord):
        return lax.psum(total, ROW_AXIS)
    if total.high.ndim:
        return DoubleWord(lax.psum(total.rounded(), ROW_AXIS), None)
    terms = lax.all_gather(total.with_low_part(), ROW_AXIS)
    return lax.scan(lambda sum_, term: (_add(sum_, term), None), tree_zeros_like(terms[0]), terms)[
        0
    ]


def restore_keyboard_interrupt[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Re-raise a Ctrl-C inside `_read_partition`, which JAX reports as a callback error."""

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **options)
        except (ValueError, RuntimeError) as error:
            if "callback" in str(error) and "KeyboardInterrupt" in str(error):
                raise KeyboardInterrupt from None
            raise

    return call
