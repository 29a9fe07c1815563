"""`Dataset`: a source of rows, with the statistics of their columns."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxstat._core.data.checksum import compute_checksum
from jaxstat._core.data.partitioned import PartitionedRows
from jaxstat._core.execution import RowPartition, reduce_rows
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, static, tree_index, tree_where
from jaxstat._core.types import HostOrDeviceArray

# About two seconds of a CPU and of a GPU, in rows times columns times components times passes.
CPU_COST_THRESHOLD, GPU_COST_THRESHOLD = 2**31, 2**38
# A row of weight zero is replaced if it is more than this many IQRs from the median.
MAX_UNUSED_DISTANCE = 1e6


class HostRows(NamedTuple):
    """Rows in the user's order and layout."""

    rows: np.ndarray
    """`(N, D)`, with NaN for missing values."""
    weights: np.ndarray | None
    labels: np.ndarray | None


@pytree
class Dataset:
    """The rows of a mixture's data, and the column statistics that every pass needs."""

    source: RowPartition | PartitionedRows | None
    """In memory, the tables are `(rows, labels, observed_mask)`, and the rows are sorted by their
    number of missing values, with their original indices as metadata. Partitioned rows have the
    one table `rows`, with NaN, and labels as metadata. None after `drop_rows`."""
    total_weight: Array
    effective_num_rows: Array
    """The total weight, or the number of rows with weight if that is greater."""
    median: DoubleWord
    iqr: Array
    """The interquartile range; `max_abs_deviation` where that is zero, and 1 if both are."""
    max_abs_deviation: Array
    """The greatest distance from the median."""
    grid_step: Array | None
    """The grid step of each discrete column, and 0 for the others. None if no column has one."""
    min_std: Array
    """A standard deviation far below any that distinct values of the column could have."""
    ridge_std: Array
    """The standard deviation given to a constant or linearly dependent column."""
    is_constant: Array
    is_dependent: Array
    """Whether the column is constant, or linear in the columns before it."""
    is_finite: Array
    has_integer_weights: Array
    labeled_components: Array | None
    """`(K,)`: whether some row has this label. None if there are no labels."""
    max_missing_per_row: int = static()
    input_epsilon: float = static()
    """The relative precision of the user's rows."""
    platform: str = static()

    @property
    def dim(self) -> int:
        return self.iqr.shape[-1]

    @property
    def num_rows(self) -> int:
        return self._get_source().num_rows

    @property
    def is_in_memory(self) -> bool:
        """Whether all rows are on one device, so that `rows` and the like can be read."""
        return isinstance(self.source, RowPartition)

    @property
    def is_addressable(self) -> bool:
        """Whether `to_numpy` can return the rows."""
        return self.source.is_addressable if isinstance(self.source, PartitionedRows) else True

    @property
    def has_weights(self) -> bool:
        return self._get_source().is_weighted

    @property
    def has_labels(self) -> bool:
        return self.labeled_components is not None

    @property
    def has_low_parts(self) -> bool:
        """Whether the rows may have more digits than the working precision."""
        return not self.is_in_memory or self.rows.low is not None

    @property
    def has_frequencies(self) -> bool:
        """Whether a row may represent several copies, each of which samples its own label."""
        return self.has_weights

    @property
    def is_valid(self) -> Array:
        """Whether the Gibbs sampler accepts the data."""
        return self.is_finite & self.has_integer_weights

    @property
    def rows(self) -> DoubleWord:
        """`(D, N)`, so that arithmetic vectorizes along the rows. Missing values are finite."""
        return self._get_partition().tables[0]

    @property
    def labels(self) -> Array | None:
        return self._get_partition().tables[1]

    @property
    def observed_mask(self) -> Array | None:
        """`(D, N)`; None if no value is missing."""
        return self._get_partition().tables[2]

    @property
    def weights(self) -> Array | None:
        return self._get_partition().weights

    def _get_source(self) -> RowPartition | PartitionedRows:
        if self.source is None:
            raise TypeError("The rows of this dataset were dropped.")
        return self.source

    def _get_partition(self) -> RowPartition:
        if not isinstance(self.source, RowPartition):
            raise TypeError("These rows are not in memory: use sum, sample_rows or reduce_blocks.")
        return self.source

    def get_row_weights(self) -> Array:
        """Return `weights`, or ones."""
        return jnp.ones_like(self.rows.high[0]) if self.weights is None else self.weights

    def is_long_running(self, num_passes: int) -> bool:
        """Whether `num_passes` passes of one component take long enough to be run in chunks."""
        limit = CPU_COST_THRESHOLD if self.platform == "cpu" else GPU_COST_THRESHOLD
        return not self.is_in_memory or self.num_rows * (self.dim + 1) * num_passes > limit

    def standardize(self, rows: DoubleWord) -> Array:
        """Return `(D, N)` rows as IQRs from the median."""
        return (rows - self.median[:, None]) / self.iqr[:, None]

    def get_exchangeability_classes(self, concentration: Array) -> Array:
        """Return a number per component, equal where neither prior nor labels distinguish them."""
        if self.labeled_components is None:
            return concentration
        distinct_classes = -1 - jnp.arange(len(concentration))
        return jnp.where(self.labeled_components, distinct_classes, concentration)

    def drop_rows(self) -> Self:
        """Return the column statistics alone."""
        return replace(self, source=None)

    def replace_weights(self, weights: Array | None) -> Self:
        """Return the same in-memory rows and statistics with other weights."""
        return replace(self, source=replace(self._get_partition(), weights=weights))

    def take_rows(self, indices: HostOrDeviceArray | slice) -> Self:
        """Return the same statistics with a subset of the in-memory rows."""
        arrays = _get_row_arrays(self._get_partition())
        return replace(self, source=RowPartition(*tree_index(arrays, (..., indices))))

    def sample_rows(self, get_masses: Callable[[Self], Array] | None, num_samples: int) -> Self:
        """Return the same statistics with a systematic sample of the rows, in memory."""

        def get_partition_masses(partition: RowPartition) -> Array:
            return get_masses(self._restrict(partition))  # type: ignore[misc]

        tables, metadata, weights = self._get_source().sample(
            lambda partition: _get_row_arrays(self._prepare_partition(partition)),
            None if get_masses is None else get_partition_masses,
            num_samples,
        )
        sample = RowPartition(tables, metadata, weights if self.has_weights else None)
        return replace(self, source=sample)

    def sum[Result](self, function: Callable[[Self], Result]) -> Result:
        """Return the sum of `function` over the partitions, each as an in-memory dataset."""
        return self._get_source().sum(lambda partition: function(self._restrict(partition)))

    @property
    def reduce_blocks(self) -> Callable[..., PyTree]:
        """`reduce_rows(function, block_size=..., align_blocks=...)` on these rows.

        It sums `function(block_index, (rows, labels, observed_mask), weights)`.
        """
        source = self._get_source()
        return functools.partial(reduce_rows, source=source, prepare=self._prepare_partition)

    def compute_checksum(self) -> Array:
        """Return the checksum of the observed values and their weights."""

        def compute_for_partition(dataset: Dataset) -> DoubleWord:
            values, mask = dataset.rows.high, dataset.observed_mask
            values = values if mask is None else jnp.where(mask, values, jnp.nan)
            return DoubleWord(compute_checksum(values, dataset.weights), None)

        return self.sum(compute_for_partition).rounded()

    def to_numpy(self) -> HostRows:
        """Return the rows, weights and labels as the user gave them."""
        if isinstance(self.source, PartitionedRows):
            partition = self.source.concatenate()
            labels = None if partition.metadata is None else partition.metadata.astype(np.int32)
            return HostRows(partition.tables[0].to_numpy().T, partition.weights, labels)
        tables, original_indices, weights = jax.device_get(_get_row_arrays(self._get_partition()))
        if original_indices is not None:
            tables, weights = tree_index((tables, weights), (..., np.argsort(original_indices)))
        rows, labels, mask = tables
        values = rows.to_numpy()
        return HostRows(
            (values if mask is None else np.where(mask, values, np.nan)).T, weights, labels
        )

    def mask_unused_rows(self, rows: DoubleWord, is_used: Array) -> DoubleWord:
        """Replace unused rows that could overflow. The gradient by a weight needs the others."""
        distances = jnp.abs(lax.stop_gradient(rows) - self.median[:, None])
        is_retained = (is_used[None] | (distances < MAX_UNUSED_DISTANCE * self.iqr[:, None])).all(0)
        return tree_where(is_retained[None], rows, self._get_fill_value(rows))

    def _get_fill_value(self, rows: DoubleWord) -> DoubleWord:
        return replace(self.median, low=None if rows.low is None else self.median.low)[:, None]

    def _prepare_partition(self, partition: RowPartition) -> RowPartition:
        """Return one partition of `source` in the layout of in-memory rows."""
        if self.is_in_memory:
            return partition
        rows = partition.tables[0]
        mask = ~jnp.isnan(rows.high) if self.max_missing_per_row else None
        rows = rows if mask is None else tree_where(mask, rows, self._get_fill_value(rows))
        rows = self.mask_unused_rows(rows, partition.get_used_mask()) if self.has_weights else rows
        labels = None if partition.metadata is None else partition.metadata.astype(np.int32)
        return replace(partition, tables=(rows, labels, mask), metadata=None)

    def _restrict(self, partition: RowPartition) -> Self:
        if self.is_in_memory:
            return self
        arrays = _get_row_arrays(self._prepare_partition(partition))
        return replace(self, source=RowPartition(*arrays))


def _get_row_arrays(partition: RowPartition) -> tuple[PyTree, PyTree, PyTree]:
    return partition.tables, partition.metadata, partition.weights
