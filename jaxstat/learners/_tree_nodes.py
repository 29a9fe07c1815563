"""Presorted columns, and segmented operations over the nodes of one tree level.

The active rows are stored node after node, and within a node in each column's sorted order. A
*position* is an index into that layout, and a *view* is one sorted order of one column.
"""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, Num

from jaxstat._core.numerics import sorting
from jaxstat._core.numerics.indexing import take_flat
from jaxstat._core.pytree import pytree


@pytree
class SortedColumns:
    """The V views of D columns, with an extra row N for padding.

    If values are missing, each column has two views, with NaN sorted last and NaN sorted first, so
    that the split search tries sending missing values to either child.
    """

    is_missing: Array
    """`(D, N + 1)`."""
    sort_keys: Array
    """`(V, N + 1)`: integers whose order is that of each view."""
    sorted_rows: Array
    """`(V, N)`: the row indices in each view's order."""


class NodeSegments(NamedTuple):
    """For each position: the index of its node, and that node's range of positions."""

    node_index: Array
    start: Array
    stop: Array

    @classmethod
    def from_node_indices(cls, node_index: Int[Array, " positions"]) -> "NodeSegments":
        """Find the runs of equal `node_index`."""
        num_positions = len(node_index)
        position = jnp.arange(num_positions, dtype=np.int32)
        is_last = (node_index != jnp.roll(node_index, -1)) | (position == num_positions - 1)
        is_last = is_last.astype(np.int32)
        segment = compute_prefix_sums(is_last) - is_last
        bounds = scatter(jnp.zeros(num_positions + 1, np.int32), segment + 1, position + 1, "max")
        return cls(node_index, take_flat(bounds, segment), take_flat(bounds, segment + 1))

    def reduce(
        self,
        operation: Literal["add", "min", "max"],
        values: Num[Array, " positions"],
        initial: float | int,
    ) -> Num[Array, " positions"]:
        """Return, at each position, the reduction of `values` over its node."""
        reduced = scatter(jnp.full_like(values, initial), self.start, values, operation)
        return take_flat(reduced, self.start)

    def sum_exactly(
        self, values: Int[Array, " positions"]
    ) -> tuple[Int[Array, " positions"], Int[Array, " positions"]]:
        """Return, at each position, the sum over all preceding nodes and the sum over its node."""
        prefix_sums = compute_prefix_sums(values)
        preceding = take_flat(prefix_sums - values, self.start)
        return preceding, take_flat(prefix_sums, self.stop - 1) - preceding


def scatter(
    target: Array,
    indices: Array,
    values: Array,
    operation: Literal["set", "add", "min", "max"] = "set",
) -> Array:
    """Apply `operation` to `target.at[indices]`, and drop indices that are out of bounds."""
    return getattr(target.at[indices], operation)(values, mode="drop", wrap_negative_indices=False)


def compute_prefix_sums(values: Int[Array, "*views positions"]) -> Int[Array, "*views positions"]:
    """Return the cumulative sums along the last axis."""

    def scan_values(values: Array) -> Array:
        # If arithmetic on the sums were fused into the scan, its other operands would be stored.
        return lax.optimization_barrier(lax.cumsum(values, values.ndim - 1))

    # On a GPU, the CPU's algorithm would launch about 20 kernels.
    return lax.platform_dependent(values, cpu=sorting.compute_prefix_sums, default=scan_values)
