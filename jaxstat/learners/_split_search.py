"""Find the best split of every node in one tree level.

One prefix sum along a view scores every split of every node. The sums are of integers, scaled per
node, so they are exact: a small node loses no precision to the large nodes before it, and splits
that tie do so on every device.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.numerics.indexing import take_flat
from jaxstat.learners._tree_nodes import NodeSegments, SortedColumns, compute_prefix_sums, scatter

# Greater than the tie-breaking code of any split.
NO_CODE = np.iinfo(np.int32).max


class TrainingRows(NamedTuple):
    """The data of one tree, with an extra row N for padding."""

    columns: SortedColumns
    responses: Array
    """`(K, N + 1)`: the values whose squared error the splits minimize."""
    weights: Array
    num_copies: Array
    """`(N + 1,)`: how many times each row counts toward `min_samples_leaf`."""


class BestSplits(NamedTuple):
    """For each position, the best split of its node."""

    is_split: Array
    """False if the node has no valid split."""
    view: Array
    last_left_position: Array
    row: Array
    """The row at this position when the node is sorted by `view`."""
    weight_difference: Array
    """The left child's weight minus the right child's, for a split after this position."""
    impurity_decrease: Array


class SplitGains(NamedTuple):
    """For each candidate view and position, the split after that position."""

    gains: Array
    gain_scale: Array
    """Per position: converts a gain to a decrease in squared error. It is zero in a pure node."""
    weight_differences: Array


def find_best_splits(
    key: Array,
    active_rows: Int[Array, "views positions"],
    nodes: NodeSegments,
    data: TrainingRows,
    num_candidate_columns: int,
    min_samples_leaf: int,
) -> BestSplits:
    """Return each node's split of maximum gain; ties go by random priority, then by position."""
    num_views, num_positions = active_rows.shape
    position, rows = jnp.arange(num_positions, dtype=np.int32), active_rows[0]
    views, priorities = _sample_views(key, active_rows, nodes, data.columns, num_candidate_columns)
    uses_all_views, candidate_rows = len(views) == num_views, active_rows
    if not uses_all_views:
        candidate_rows = take_flat(active_rows.ravel(), views * num_positions + position[None])
    splits = _compute_gains(candidate_rows, rows, nodes, data.responses, data.weights)

    keys = take_flat(data.columns.sort_keys.ravel(), views * len(data.weights) + candidate_rows)
    is_splittable = (position + 1 < nodes.stop) & (splits.gain_scale > 0)
    is_valid = (keys != jnp.roll(keys, -1, 1)) & is_splittable[None]
    if min_samples_leaf > 1:
        num_left, num_right = _sum_left_and_right(data.num_copies, candidate_rows, rows, nodes)
        is_valid &= jnp.minimum(num_left, num_right) >= min_samples_leaf

    max_gain, code = lax.platform_dependent(
        jnp.where(is_valid, splits.gains, -1),
        priorities * len(views) + np.c_[: len(views)].astype(np.int32),
        nodes,
        cpu=_reduce_gains_in_two_passes,
        default=_reduce_gains_in_one_pass,
    )
    best_code, last_position = nodes.reduce("min", code, NO_CODE), num_positions - 1
    best_positions = jnp.where(code == best_code, position, last_position)
    best_candidate = best_code % len(views)

    def select_best(values: Array) -> Array:
        values = jnp.broadcast_to(values, candidate_rows.shape).ravel()
        return take_flat(values, best_candidate * num_positions + position)

    return BestSplits(
        is_split=max_gain >= 0,
        view=best_candidate if uses_all_views else select_best(views),
        last_left_position=nodes.reduce("min", best_positions, last_position),
        row=select_best(candidate_rows),
        weight_difference=select_best(splits.weight_differences),
        impurity_decrease=max_gain * splits.gain_scale,
    )


def _reduce_gains_in_two_passes(
    gains: Array, codes: Array, nodes: NodeSegments
) -> tuple[Array, Array]:
    """Return each position's node's maximum gain, and the position's minimum code that has it."""
    # A gain that is recomputed in a second kernel might not equal its own maximum.
    gains = lax.optimization_barrier(gains)
    max_gain = nodes.reduce("max", gains.max(0), -1)
    return max_gain, jnp.where(gains == max_gain[None], codes, NO_CODE).min(0)


def _reduce_gains_in_one_pass(
    gains: Array, codes: Array, nodes: NodeSegments
) -> tuple[Array, Array]:
    """Compute the same by one variadic reduction, so that a GPU does not store `gains`."""

    def select_better(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (left_gain, left_code), (right_gain, right_code) = left, right
        is_left = (left_gain > right_gain) | (left_gain == right_gain) & (left_code < right_code)
        return jnp.maximum(left_gain, right_gain), jnp.where(is_left, left_code, right_code)

    operands = gains, jnp.broadcast_to(codes, gains.shape)
    initial = np.array(-np.inf, gains.dtype), np.int32(NO_CODE)
    gain, code = lax.optimization_barrier(lax.reduce(operands, initial, select_better, (0,)))
    max_gain = nodes.reduce("max", gain, -1)
    return max_gain, jnp.where(gain == max_gain, code, NO_CODE)


def _sample_views(
    key: Array, active_rows: Array, nodes: NodeSegments, columns: SortedColumns, num_candidates: int
) -> tuple[Array, Array]:
    """Return the candidate views of each position's node, and their priorities in a tie.

    The columns are permuted once per level, and each node reads them from a random offset.
    """
    num_columns, (permutation_key, hash_key) = len(columns.is_missing), jax.random.split(key)
    permutation = jax.random.permutation(permutation_key, num_columns).astype(np.int32)
    multiplier, increment = jax.random.bits(hash_key, (2,), np.uint32)
    hashes = nodes.node_index.astype(np.uint32) * (multiplier | 1) + increment
    offset = lax.mulhi(hashes, jnp.full_like(hashes, num_columns)).astype(np.int32)[None]
    indices = np.c_[:num_columns].astype(np.int32)

    def is_varying(column: Array) -> Array:
        def get_sort_key(position: Array) -> Array:
            row = take_flat(active_rows.ravel(), column * active_rows.shape[1] + position[None])
            return take_flat(columns.sort_keys.ravel(), column * columns.sort_keys.shape[1] + row)

        return get_sort_key(nodes.start) != get_sort_key(nodes.stop - 1)

    def skip_constant_columns() -> Array:
        # A node must not become a leaf only because all its candidates are constant.
        wrapped = jnp.where(indices < offset, indices + num_columns, indices)
        first_varying = jnp.where(is_varying(permutation[:, None]), wrapped, 2 * num_columns).min(0)
        return first_varying[None] % num_columns

    if num_candidates == num_columns:
        ranks = permutation[:, None] - offset
        views, priorities = jnp.asarray(indices), jnp.where(ranks < 0, ranks + num_columns, ranks)
    else:
        is_usable = is_varying(take_flat(permutation, offset))[0]
        is_usable = is_usable | (nodes.stop - nodes.start == 1) | (nodes.node_index < 0)
        start = lax.cond(reduce_all_over_vmap(is_usable), lambda: offset, skip_constant_columns)
        priorities = jnp.asarray(indices[:num_candidates])
        views = take_flat(jnp.tile(permutation, 2), start + priorities)
    if len(active_rows) == num_columns:
        return views, priorities
    return jnp.concatenate([views, views + num_columns]), jnp.concatenate([priorities] * 2)


def _sum_left_and_right(
    row_values: Array, candidate_rows: Array, rows: Array, nodes: NodeSegments
) -> tuple[Array, Array]:
    """Return the sums of integer `row_values` in the left and right child of every split."""
    preceding, node_sum = nodes.sum_exactly(take_flat(row_values, rows))
    left = compute_prefix_sums(take_flat(row_values, candidate_rows)) - preceding[None]
    return left, node_sum[None] - left


def _compute_gains(
    candidate_rows: Int[Array, "candidates positions"],
    rows: Int[Array, " positions"],
    nodes: NodeSegments,
    responses: Float[Array, "outputs rows"],
    weights: Float[Array, " rows"],
) -> SplitGains:
    """Score every split, from weights and responses in fixed point."""
    dtype, finfo = responses.dtype, jnp.finfo(responses.dtype)
    int_dtype, num_bits = (np.int32, 30) if dtype == np.float32 else (np.int64, 52)
    row_weights = take_flat(weights, rows)
    values = jax.vmap(take_flat, (0, None))(responses, rows)
    # On a GPU, a scattered float maximum is one atomic, but a minimum is a compare-and-swap loop.
    minima = lax.map(lambda value: -nodes.reduce("max", -value, -jnp.inf), values)
    value_range = nodes.reduce("max", (values - minima).max(0), 0)

    # Scaling by powers of two is exact for integer weights and for responses on a grid.
    def exp2(exponent: Array) -> Array:
        clipped = jnp.clip(exponent, finfo.minexp, finfo.maxexp - 1).astype(int_dtype)
        return lax.bitcast_convert_type((clipped + finfo.maxexp - 1) << finfo.nmant, dtype)

    weight_exponent = jnp.frexp(nodes.reduce("add", row_weights, 0))[1]
    range_exponent = jnp.frexp(value_range)[1]
    # `num_bits` is divided between the node's total weight and the quantized responses.
    weight_bits = jnp.clip(weight_exponent, 7, 20)
    scaled_weights = row_weights * exp2(weight_bits - weight_exponent)
    num_levels = exp2(num_bits - weight_bits)

    def sum_children(values: Array) -> tuple[Array, Array]:
        row_values = scatter(jnp.zeros(len(weights), int_dtype), rows, values)
        return _sum_left_and_right(row_values, candidate_rows, rows, nodes)

    def multiply_by_weights(levels: Array) -> Array:
        fraction = jnp.round((scaled_weights - jnp.floor(scaled_weights)) * levels)
        integer_product = scaled_weights.astype(int_dtype) * levels.astype(int_dtype)
        return integer_product + fraction.astype(int_dtype)

    integer_weights = jnp.maximum(jnp.round(scaled_weights * num_levels), 1).astype(int_dtype)
    left_weight, right_weight = sum_children(integer_weights)
    node_weight = (left_weight[0] + right_weight[0]).astype(dtype)
    weight_differences = (left_weight - right_weight).astype(dtype)

    def add_squared_contrast(squares: Array, value: Array) -> tuple[Array, None]:
        levels = jnp.round(value * exp2(-range_exponent) * num_levels)
        # Centered sums do not cancel, and a coarsely rounded mean keeps small sums exact.
        mean = nodes.sum_exactly(multiply_by_weights(levels))[1].astype(dtype) / node_weight
        centered = levels - jnp.round(256 * mean) * (num_levels / 256)
        left, right = sum_children(multiply_by_weights(centered))
        # In this form, exchanging the two children does not change the rounding.
        contrast = (left - right).astype(dtype) * node_weight[None]
        contrast -= weight_differences * (left + right).astype(dtype)
        return squares + (contrast * 2.0**-num_bits) ** 2, None

    zeros = jnp.zeros(candidate_rows.shape, dtype)
    squares, _ = lax.scan(add_squared_contrast, zeros, values - minima, unroll=len(values) == 1)
    gains = squares / (left_weight.astype(dtype) * right_weight.astype(dtype))
    scale = exp2(weight_exponent) * exp2(range_exponent) ** 2 * (2.0**num_bits / node_weight)
    scale = jnp.where(value_range > 0, jnp.maximum(scale, finfo.tiny), 0)
    return SplitGains(gains, scale, weight_differences)
