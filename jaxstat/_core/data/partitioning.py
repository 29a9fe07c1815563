"""The division of a call's host rows into partitions, across devices and processes."""

import dataclasses
import functools
import secrets
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxstat._core.data.partitioned import (
    READERS,
    PartitionedRows,
    PartitionShapes,
    ShardedRows,
    StreamedRows,
)
from jaxstat._core.execution import Executor
from jaxstat._core.execution.memory import check_device_memory, get_device_memory
from jaxstat._core.execution.mesh import ROW_AXIS, SINGLE_DEVICE, DeviceMesh, RowSharded
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import compute_digest
from jaxstat._core.tracing import get_device, get_float_dtype, is_concrete, is_memory_mapped
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arrays import validate_data, validate_sample_weight

# Row indices are 32-bit integers.
MAX_ROWS = 2**31 - 2**24
MIN_STREAMED_PARTITION_ROWS = 256
# Processes compare a digest of about this many rows, to find whether they have the same data.
NUM_COMPARED_ROWS = 2**16


@dataclasses.dataclass
class RowPartitioner:
    """Validates and partitions the rows of one call. Streamed rows are readable while it lives."""

    mesh: DeviceMesh = SINGLE_DEVICE
    partition_bytes: int | None = None
    """The size of a streamed partition; None if the rows are copied to the devices."""
    has_process_local_rows: bool = False
    """Whether each process has different rows."""
    reader: Callable | None = None
    metadata: HostOrDeviceArray | None = None
    """This process's metadata, after `partition_rows`."""

    @classmethod
    def for_executor(cls, executor: Executor, *tables: object, allow_streaming: bool) -> Self:
        """Stream memory-mapped `tables` beyond the budget, and arrays too large to copy."""
        mesh, memory_budget = executor.mesh, executor.memory_budget
        host_tables = [table for table in tables if isinstance(table, np.ndarray)]
        shard_bytes = sum(table.nbytes for table in host_tables) // mesh.num_row_shards
        is_file = any(map(is_memory_mapped, host_tables))
        limit = memory_budget if is_file else get_device_memory(get_device()) // 4
        is_streaming = any(
            mesh.processes.all_gather_object(allow_streaming and shard_bytes > limit)
        )
        return cls(mesh, memory_budget // 4 if is_streaming else None)

    @property
    def is_streaming(self) -> bool:
        return self.partition_bytes is not None

    @property
    def is_partitioned(self) -> bool:
        return self.is_streaming or self.mesh.num_row_shards > 1

    @property
    def _shards_across_processes(self) -> bool:
        return self.mesh.processes.is_distributed and self.mesh.num_row_shards > 1

    def get_local_rows[T](self, array: T) -> T | np.ndarray:
        """Return this process's rows of a multi-process array, and any other value unchanged."""
        if not isinstance(array, jax.Array) or not is_concrete(array) or array.is_fully_addressable:
            return array
        if array.sharding.shard_shape(array.shape)[1:] != array.shape[1:]:
            raise ValueError("An array that spans several processes must be divided by rows.")
        shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
        return np.concatenate([shards[start] for start in sorted(shards)])

    def validate_data(
        self, x: object, sample_weight: object, allow_nan: bool = False, *, name: str = "x"
    ) -> tuple[HostOrDeviceArray, HostOrDeviceArray | None]:
        """`validate_data`, where streamed rows are not copied and one process may use no rows."""
        return validate_data(
            x,
            sample_weight,
            name,
            allow_none_used=self._shards_across_processes,
            allow_nan=allow_nan,
            in_place=self.is_streaming,
        )

    def compare_processes(
        self, names: object, weights: HostOrDeviceArray | None, *others: HostOrDeviceArray | None
    ) -> None:
        """Check that the processes' arrays are compatible, and set `has_process_local_rows`."""
        processes, arrays = self.mesh.processes, (weights, *others)
        processes.check_same("columns, in one order", names)
        if not self._shards_across_processes:
            return
        if not is_concrete(arrays):
            raise ValueError("Rows cannot be sharded over processes under jit, vmap or grad.")
        processes.check_same(
            "arguments, number of columns and number types",
            [None if array is None else (array.shape[1:], array.dtype.str) for array in arrays],
        )
        if weights is not None:
            totals = processes.all_gather_object(np.asarray(weights).sum(dtype=float))
            validate_sample_weight(totals, len(totals))
        samples = [
            (len(array), array[:: 1 + len(array) // NUM_COMPARED_ROWS])
            for array in arrays
            if array is not None
        ]
        digests = processes.all_gather_object(compute_digest(samples))
        self.has_process_local_rows = len(set(digests)) > 1

    def all_gather[T](self, value: T) -> list[T]:
        """Return `value`, a summary of the local rows, from each process that has its own rows."""
        if not self.has_process_local_rows:
            return [value]
        return self.mesh.processes.all_gather_object(value)

    def partition_rows(
        self,
        tables: tuple[HostOrDeviceArray, ...],
        metadata: HostOrDeviceArray | None,
        weights: HostOrDeviceArray | None,
    ) -> PartitionedRows:
        """Partition `(N, C)` tables, which become `(C, N)` `DoubleWord` values."""
        mesh, dtype, self.metadata = self.mesh, get_float_dtype(), metadata
        row_bytes = 2 * dtype.itemsize * sum(table.shape[1] for table in tables)
        bounds, offset = self._compute_bounds(len(tables[0]), row_bytes)
        length, arrays = int(np.diff(bounds).max()), (tables, metadata, weights)
        is_traced = not is_concrete(arrays)
        arrays = arrays if is_traced else jax.tree.map(np.asarray, arrays)

        def read_partition(index: int) -> tuple:
            start, stop = bounds[index : index + 2] - offset
            rows = slice(start, stop) if start < stop else slice(1)
            tables, *others = jax.tree.map(lambda array: _pad_rows(array[rows].T, length), arrays)
            tables = tuple(DoubleWord.split_on_host(table, dtype) for table in tables)
            return tables, *jax.tree.map(lambda array: array.astype(dtype, copy=False), others)

        layout = bounds.astype(np.int32), int(bounds[-1]), weights is not None, mesh
        first_local_index = int(np.searchsorted(bounds, offset, "right")) - 1
        if self.is_streaming:
            handle = mesh.processes.all_gather_object(secrets.randbits(31))[0]
            self.reader = READERS[handle] = read_partition
            leaves, structure = jax.tree.flatten(read_partition(first_local_index))
            shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
            return StreamedRows(
                *layout, np.array(handle, np.int32), PartitionShapes(shapes, structure)
            )
        check_device_memory(length * row_bytes, f"A device's {length:,} rows", "Use more devices.")
        if is_traced:
            partitions = map(read_partition, range(mesh.num_row_shards))
            shards = jax.tree.map(lambda *leaves: jnp.stack(leaves), *partitions)
        else:
            shards = self._transfer_shards(functools.cache(read_partition), first_local_index)
        return ShardedRows(*layout, RowSharded(shards))

    def _transfer_shards(self, read_partition: Callable[[int], tuple], local_index: int) -> tuple:
        """Put each partition on its devices. `local_index` is that of a partition held here."""
        sharding = NamedSharding(self.mesh.mesh, PartitionSpec(ROW_AXIS))  # type: ignore[arg-type]
        leaves, structure = jax.tree.flatten(read_partition(local_index))

        def read_leaf(leaf_index: int, slices: tuple[slice, ...]) -> np.ndarray:
            return jax.tree.leaves(read_partition(slices[0].start))[leaf_index][None]

        with jax.core.eval_context():
            arrays = [
                jax.make_array_from_callback(
                    (self.mesh.num_row_shards, *leaf.shape),
                    sharding,
                    functools.partial(read_leaf, leaf_index),  # type: ignore[arg-type]
                )
                for leaf_index, leaf in enumerate(leaves)
            ]
        return jax.tree.unflatten(structure, arrays)

    def _compute_bounds(self, num_local_rows: int, row_bytes: int) -> tuple[np.ndarray, int]:
        """Return the bounds of all partitions, and the index of this process's first row."""
        row_counts = np.array(self.all_gather(num_local_rows))
        shard_counts = np.array([self.mesh.num_row_shards])
        if self.has_process_local_rows and self.mesh.mesh is not None:
            owners = np.vectorize(lambda device: device.process_index)(self.mesh.mesh.devices)
            if (owners != owners[:, :1]).any():
                raise ValueError(
                    "The processes gave different rows, so the devices with the same index on the "
                    '"row" axis must belong to one process: put "row" first in the mesh.'
                )
            shard_counts = np.bincount(owners[:, 0])
        if (num_rows := row_counts.sum()) > MAX_ROWS:
            raise ValueError(f"x has {num_rows:,} rows, but at most {MAX_ROWS:,} are allowed.")
        partitions_per_shard = 1
        if self.partition_bytes is not None:
            max_length = max(self.partition_bytes // row_bytes, MIN_STREAMED_PARTITION_ROWS)
            partitions_per_shard = int(np.ceil((row_counts / shard_counts).max() / max_length))
        offsets = np.cumsum(row_counts) - row_counts
        stops = [
            offset + np.arange(1, num_partitions + 1) * num_process_rows // num_partitions
            for offset, num_process_rows, num_partitions in zip(
                offsets, row_counts, shard_counts * partitions_per_shard, strict=True
            )
        ]
        process_index = jax.process_index() if self.has_process_local_rows else 0
        return np.concatenate([[0], *stops]), int(offsets[process_index])


def _pad_rows(rows: HostOrDeviceArray, length: int) -> HostOrDeviceArray:
    """Return a contiguous floating-point copy of `rows`, padded to `length` with the last row."""
    num_rows = rows.shape[-1]
    if not is_concrete(rows):
        return rows[..., np.minimum(np.arange(length), num_rows - 1)]
    rows = np.asarray(rows)
    padded = np.empty((*rows.shape[:-1], length), rows.dtype if rows.dtype == "f4" else "f8")
    padded[..., :num_rows], padded[..., num_rows:] = rows, rows[..., -1:]
    return padded
