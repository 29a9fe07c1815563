"""The protocol through which algorithms read rows, and its implementation for rows in memory."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.numerics.systematic_sampling import sample_systematic_indices
from jaxstat._core.pytree import pytree, static, tree_index


@runtime_checkable
class RowSource(Protocol):
    """Rows in one or more partitions: in memory, sharded over devices, or streamed from the host.

    Algorithms read them only through sums, maxima and small samples.
    """

    @property
    def num_rows(self) -> int: ...

    @property
    def is_weighted(self) -> bool:
        """Whether the user gave weights. Padding rows have weight zero in any case."""

    def sum[Result](self, function: Callable[["RowPartition"], Result]) -> Result:
        """Return the sum of `function` over the partitions. A scalar `DoubleWord` stays exact."""

    def max[Result](self, function: Callable[["RowPartition"], Result]) -> Result:
        """Return the maximum of the nonnegative `function` over the partitions."""

    def sample[Result](
        self,
        get_values: Callable[["RowPartition"], Result],
        get_masses: Callable[["RowPartition"], Array] | None,
        num_samples: int,
    ) -> Result:
        """Return `get_values` at a systematic sample of the rows, weighted by `get_masses`."""

    def average_over_shards(self, value: Array) -> Array:
        """Return the replicated `value`, with cotangents that are replicated too."""


@pytree
class RowPartition:
    """Consecutive rows in one device's memory, on the last axis of every leaf."""

    tables: PyTree
    metadata: PyTree = None
    """Other values per row, such as labels, in the working precision."""
    weights: PyTree = None
    start: Array | int | None = None
    """The index of the first row in its source; None if the partition is the whole source."""
    index: Array | int | None = None
    """The index of the partition in its source."""
    first_block: Array | None = None
    block_stride: int = static(default=1)
    """With `first_block`, the subset of the blocks that `reduce_rows` sums in one thread."""

    @property
    def num_rows(self) -> int:
        return jax.tree.leaves(self.tables)[0].shape[-1]

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None

    def get_used_mask(self) -> Array:
        """Return whether each row has positive weight."""
        return jnp.ones(self.num_rows, bool) if self.weights is None else self.weights > 0

    def get_row_indices(self) -> Array:
        """Return each row's index in the source."""
        return jnp.arange(self.num_rows) + (0 if self.start is None else self.start)

    def sum[Result](self, function: Callable[["RowPartition"], Result]) -> Result:
        return function(self)

    def max[Result](self, function: Callable[["RowPartition"], Result]) -> Result:
        return function(self)

    def sample[Result](
        self,
        get_values: Callable[["RowPartition"], Result],
        get_masses: Callable[["RowPartition"], Array] | None,
        num_samples: int,
    ) -> Result:
        masses = None if get_masses is None else get_masses(self)
        indices = sample_systematic_indices(masses, self.num_rows, num_samples)
        return tree_index(get_values(self), (..., indices))

    def average_over_shards(self, value: Array) -> Array:
        return value
