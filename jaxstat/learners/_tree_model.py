"""A fitted decision tree, stored as flat arrays."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.float64 import ExactDoubleWord, Float64Bits, call_with_x64
from jaxstat._core.numerics.indexing import take_flat
from jaxstat._core.pytree import pytree
from jaxstat.learners._model import Model, is_all_finite
from jaxstat.learners._thresholds import round_thresholds


class _TreeStructure(NamedTuple):
    split_columns: Array
    node_splits: Array
    depth: Array


class _Remainders(NamedTuple):
    """The parts of large integers that float64 does not represent."""

    rows: Array
    thresholds: Array


class _TraversalState(NamedTuple):
    level: Array
    splits: Array
    """Each row's entry of `Tree.node_splits`."""


@pytree
class Tree(Model):
    """S splits. Node 0 is the root, and nodes 2s + 1 and 2s + 2 are the children of split s."""

    origin: Array
    """`(D,)`: the offset that is subtracted from each column before comparison."""
    split_columns: Array
    """`(S,)`: twice the column index, plus 1 if missing values go right."""
    thresholds: Array | Float64Bits
    """`(S,)`. For `ExactDoubleWord` rows it is `Float64Bits` and `origin` is zero."""
    node_splits: Array
    """`(2S + 1,)`: each node's split index, or the bitwise complement of its leaf index."""
    leaf_values: Array
    """`(K, S + 1)`."""
    importances: Array
    depth: Array
    _shared_fields = ("origin",)

    def __call__(self, rows: DoubleWord) -> Array:
        thresholds = self.thresholds
        structure = _TreeStructure(self.split_columns, self.node_splits, self.depth)
        if isinstance(thresholds, Float64Bits) and isinstance(rows, ExactDoubleWord):
            leaves = call_with_x64(_find_leaves_exactly, rows.bits, thresholds, structure)
        else:
            x = rows - DoubleWord(self.origin[:, None], None)
            x = jnp.where(jnp.isinf(rows.high), rows.high, x)  # After overflow, `low` is NaN.
            if isinstance(thresholds, Float64Bits):
                thresholds = round_thresholds(thresholds, x.dtype)
            leaves = _find_leaves(lax.stop_gradient(x), lax.stop_gradient(thresholds), structure)
        return self.leaf_values[:, leaves]

    @property
    def requires_exact_rows(self) -> bool:
        return isinstance(self.thresholds, Float64Bits)

    def has_converged(self) -> Array:
        return is_all_finite(self.leaf_values)


def _find_leaves(
    x: Array, thresholds: Array, tree: _TreeStructure, remainders: _Remainders | None = None
) -> Array:
    """Return the leaf index of each row of `x`, which is `(D, N)`."""
    row_starts, values = jnp.arange(0, x.size, len(x), dtype=np.int32), x.T.ravel()
    if remainders is not None:
        remainders = remainders._replace(rows=remainders.rows.T.ravel())

    def advance_level(state: _TraversalState) -> _TraversalState:
        split = jnp.maximum(state.splits, 0)
        column_code = take_flat(tree.split_columns, split)
        index = row_starts + (column_code >> 1)
        value, threshold = take_flat(values, index), take_flat(thresholds, split)
        if remainders is not None:
            value -= threshold
            threshold = take_flat(remainders.thresholds, split)
            threshold -= take_flat(remainders.rows, index)
        is_right = jnp.where(jnp.isnan(value), column_code & 1, value > threshold)
        child_splits = take_flat(tree.node_splits, 2 * split + 1 + is_right)
        is_leaf = state.splits < 0
        return _TraversalState(state.level + 1, jnp.where(is_leaf, state.splits, child_splits))

    root = jnp.broadcast_to(tree.node_splits[0], row_starts.shape)
    return ~lax.while_loop(
        lambda state: ~reduce_all_over_vmap(state.level >= tree.depth),
        advance_level,
        _TraversalState(jnp.zeros((), np.int32), root),
    ).splits


def _find_leaves_exactly(rows: Float64Bits, thresholds: Float64Bits, tree: _TreeStructure) -> Array:
    remainders = None
    if rows.remainder is not None or thresholds.remainder is not None:
        remainders = _Remainders(rows.get_remainder(), thresholds.get_remainder())
    return _find_leaves(rows.decode(), thresholds.decode(), tree, remainders)
