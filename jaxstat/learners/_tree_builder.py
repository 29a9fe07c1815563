"""Build a tree level by level, from columns that are sorted once."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxstat._core.numerics.batch_sizes import round_up_to_simd_width
from jaxstat._core.numerics.compiler_workarounds import call_without_fusion, reduce_all_over_vmap
from jaxstat._core.numerics.indexing import take_flat
from jaxstat.learners._split_search import BestSplits, TrainingRows, find_best_splits
from jaxstat.learners._tree_nodes import NodeSegments, SortedColumns, compute_prefix_sums, scatter

# When the active rows fall to these fractions, the loop continues on shorter arrays. A bootstrap
# resample starts at 63%.
STAGE_FRACTIONS = 0.66, 0.3, 0.06
# A stage is compiled only if it shortens the arrays by this many rows.
MIN_STAGE_REDUCTION = 512
# Up to this depth few rows become inactive, so only the first fraction is used.
MAX_SHALLOW_DEPTH = 8


class TreeConfig(NamedTuple):
    """The static options of `build_tree`."""

    max_depth: int | None
    min_samples_leaf: int
    num_candidate_columns: int


class TreeBuilderState(NamedTuple):
    """A partial tree with capacity for S splits. `Tree` describes the numbering of its nodes."""

    active_rows: Array
    """`(V, M)`: the rows of the nodes that may still be split, followed by padding."""
    num_active_rows: Array
    node_indices: Array
    """`(N + 1,)`: the node that contains each row."""
    depth: Array
    num_splits: Array
    split_columns: Array
    """`(S,)`: twice the column index, plus 1 if missing values go right."""
    last_left_rows: Array
    first_right_rows: Array
    """`(S,)`: with `last_left_rows`, the rows on either side of each threshold."""
    node_splits: Array
    """`(2S + 1,)`: the index of each node's split, or -1."""
    impurity_decreases: Array


def build_tree(
    key: Array,
    columns: SortedColumns,
    responses: Float[Array, "outputs rows"],
    weights: Float[Array, " rows"],
    num_copies: Float[Array, " rows"],
    config: TreeConfig,
) -> TreeBuilderState:
    """Split the rows of positive weight greedily, to minimize the squared error of `responses`.

    `num_copies` is the number of times that each row counts toward `min_samples_leaf`.
    """
    stage_lengths = _compute_stage_lengths(len(weights), config.max_depth)
    num_copies = jnp.clip(jnp.round(jnp.pad(num_copies, (0, 1))), 1, config.min_samples_leaf)
    data = TrainingRows(
        columns,
        jnp.pad(responses, ((0, 0), (0, 1))),
        jnp.pad(weights, (0, 1)),
        num_copies.astype(np.int32),
    )

    def split_level(state: TreeBuilderState) -> TreeBuilderState:
        return _split_level(jax.random.fold_in(key, state.depth), state, data, config)

    def exceeds_length(length: int, state: TreeBuilderState) -> Array:
        return ~reduce_all_over_vmap(state.num_active_rows <= length)

    state = _initialize_state(data, stage_lengths[0], config.max_depth)
    for length, next_length in zip(stage_lengths, [*stage_lengths[1:], 0], strict=True):
        state = state._replace(active_rows=state.active_rows[:, :length])
        state = lax.while_loop(functools.partial(exceeds_length, next_length), split_level, state)
    return state


def _compute_stage_lengths(num_rows: int, max_depth: int | None) -> list[int]:
    is_shallow = max_depth is not None and max_depth <= MAX_SHALLOW_DEPTH
    lengths = [round_up_to_simd_width(num_rows)]
    for fraction in STAGE_FRACTIONS[:1] if is_shallow else STAGE_FRACTIONS:
        length = round_up_to_simd_width(int(fraction * num_rows))
        if lengths[-1] - length >= MIN_STAGE_REDUCTION:
            lengths.append(length)
    return lengths


def _initialize_state(data: TrainingRows, length: int, max_depth: int | None) -> TreeBuilderState:
    num_rows = len(data.weights) - 1
    capacity = max(min(num_rows, 2 ** min(max_depth or 31, 31)) - 1, 1)
    padding = (0, 0), (0, length - num_rows)
    rows = jnp.pad(data.columns.sorted_rows, padding, constant_values=num_rows)
    is_used = take_flat(data.weights, rows) > 0

    def compute_destinations() -> Array:
        return compute_prefix_sums(is_used.astype(np.int32)) - 1

    return TreeBuilderState(
        active_rows=_move_rows(rows, compute_destinations, is_used, num_rows),
        num_active_rows=is_used[0].sum(dtype=np.int32),
        node_indices=jnp.zeros(num_rows + 1, np.int32).at[-1].set(-1),
        depth=jnp.zeros((), np.int32),
        num_splits=jnp.zeros((), np.int32),
        split_columns=jnp.zeros(capacity, np.int32),
        last_left_rows=jnp.zeros(capacity, np.int32),
        first_right_rows=jnp.zeros(capacity, np.int32),
        node_splits=jnp.full(2 * capacity + 1, -1, np.int32),
        impurity_decreases=jnp.zeros(capacity, data.responses.dtype),
    )


def _split_level(
    key: Array, state: TreeBuilderState, data: TrainingRows, config: TreeConfig
) -> TreeBuilderState:
    """Split every node that has a valid split, and deactivate the rows of the other nodes."""
    rows, padding_row = state.active_rows, len(data.weights) - 1
    nodes = NodeSegments.from_node_indices(take_flat(state.node_indices, rows[0]))
    best = find_best_splits(
        key, rows, nodes, data, config.num_candidate_columns, config.min_samples_leaf
    )

    # Each split is written from its last left position; other positions write out of bounds.
    position = jnp.arange(rows.shape[1], dtype=np.int32)
    is_writer = best.is_split & (position == best.last_left_position)
    split_index = state.num_splits + compute_prefix_sums(is_writer.astype(np.int32))
    split_index -= position >= best.last_left_position
    write_index = jnp.where(is_writer, split_index, len(state.split_columns))
    parent_index = jnp.where(is_writer, nodes.node_index, len(state.node_splits))
    is_right = (position > best.last_left_position).astype(np.int32)
    split_rows = jnp.where(best.is_split, best.row, padding_row + 1)

    # A stable partition of each view: the rows of left children, then those of right children.
    is_left = scatter(jnp.zeros_like(state.node_indices), best.row, best.is_split * (1 - is_right))
    is_left = take_flat(is_left, rows)
    num_left = compute_prefix_sums(is_left)
    num_active = compute_prefix_sums(best.is_split.astype(np.int32))

    def compute_destinations() -> Array:
        return jnp.where(is_left, num_left, num_left[0, -1] + num_active[None] - num_left) - 1

    is_last_level = False if config.max_depth is None else state.depth + 1 >= config.max_depth
    return TreeBuilderState(
        active_rows=_move_rows(rows, compute_destinations, best.is_split[None], padding_row),
        num_active_rows=jnp.where(is_last_level, 0, num_active[-1]),
        node_indices=scatter(state.node_indices, split_rows, 2 * split_index + 1 + is_right),
        depth=state.depth + best.is_split.any(),
        num_splits=state.num_splits + is_writer.sum(dtype=np.int32),
        split_columns=scatter(
            state.split_columns, write_index, _encode_columns(best, nodes, data.columns)
        ),
        last_left_rows=scatter(state.last_left_rows, write_index, best.row),
        first_right_rows=scatter(state.first_right_rows, write_index, jnp.roll(best.row, -1)),
        node_splits=scatter(state.node_splits, parent_index, split_index),
        impurity_decreases=scatter(state.impurity_decreases, write_index, best.impurity_decrease),
    )


def _encode_columns(best: BestSplits, nodes: NodeSegments, columns: SortedColumns) -> Array:
    """Return twice each split's column index, plus 1 if missing values go right."""
    num_columns, row_stride = columns.is_missing.shape
    column = best.view % num_columns
    # In a node without missing values, new missing values go to the child of greater weight.
    is_missing_right = best.weight_difference <= 0
    if len(columns.sorted_rows) > num_columns:
        is_missing = take_flat(columns.is_missing.ravel(), column * row_stride + best.row)
        has_missing = take_flat(is_missing, nodes.start) | take_flat(is_missing, nodes.stop - 1)
        is_missing_right = jnp.where(has_missing, best.view < num_columns, is_missing_right)
    return 2 * column + is_missing_right


def _move_rows(
    rows: Array, compute_destinations: Callable[[], Array], is_active: Array, padding_row: int
) -> Array:
    """Move the active rows of each view to new positions, and pad the other positions."""
    view_starts = np.c_[0 : rows.size : rows.shape[1]].astype(np.int32)
    indices = call_without_fusion(
        lambda: jnp.where(is_active, compute_destinations() + view_starts, rows.size)
    )

    def scatter_with_extra_element(indices: Array, rows: Array) -> Array:
        # Inactive rows go to the extra element: a CPU would mispredict the branch that drops them.
        return scatter(jnp.full(rows.size + 1, padding_row, np.int32), indices, rows)[:-1]

    def scatter_unique(indices: Array, rows: Array) -> Array:
        # With an extra element, a GPU's writes would all be atomic, and would contend for it.
        target = jnp.full(rows.size, padding_row, np.int32).at[indices]
        return target.set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)

    return lax.platform_dependent(
        indices.ravel(), rows.ravel(), cpu=scatter_with_extra_element, default=scatter_unique
    ).reshape(rows.shape)
