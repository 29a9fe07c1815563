"""Match the rows and columns of a small cost matrix, for very many matrices under `vmap`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

# The largest matrix that is unrolled, and the bits of one column index.
MAX_UNROLLED_COLUMNS, INDEX_BITS = 5, 3


class _SwapState(NamedTuple):
    order: Array
    is_improved: Array


def solve_assignment(costs: Array, priorities: Array, platform: str = "cpu") -> Array:
    """Return a column for each row: greedily by decreasing priority, then by pairwise swaps.

    `platform` selects the arithmetic, and does not change the result.
    """
    is_unrolled = platform != "cpu" and 1 < len(costs) <= MAX_UNROLLED_COLUMNS
    return (_match_unrolled if is_unrolled else _match_vectorized)(costs, priorities)


def _match_vectorized(costs: Array, priorities: Array) -> Array:
    num_columns = len(costs)
    index = jnp.arange(num_columns)

    def assign_next(_: Array, order: Array) -> Array:
        is_unassigned = (order[:, None] != index[None]).all(0)
        column = jnp.where(is_unassigned, jnp.nan_to_num(priorities), -jnp.inf).argmax()
        row = jnp.where(order < 0, jnp.nan_to_num(costs[:, column]), jnp.inf).argmin()
        return jnp.where(index == row, column, order)

    def swap_best_pair(state: _SwapState) -> _SwapState:
        order = state.order
        permuted = costs[:, order]
        current = jnp.diagonal(permuted)
        gains = (current[:, None] + current[None]) - (permuted + permuted.T)
        a, b = jnp.divmod(gains.argmax(), num_columns)
        swapped = jnp.where(index == a, order[b], jnp.where(index == b, order[a], order))
        return _SwapState(jnp.where(gains.max() > 0, swapped, order), gains.max() > 0)

    order = lax.fori_loop(0, num_columns, assign_next, jnp.full_like(index, -1))
    return lax.while_loop(
        lambda state: state.is_improved, swap_best_pair, _SwapState(order, jnp.array(True))
    ).order


def _match_unrolled(costs: Array, priorities: Array) -> Array:
    """`_match_vectorized` on scalars, with the order packed into one integer.

    A GPU stores the result of every reduction, gather and transpose over a small axis. In this
    form the greedy phase and each exchange are one kernel.
    """
    num_columns = len(costs)
    indices = range(num_columns)
    shifts = INDEX_BITS * np.arange(num_columns, dtype=np.int32)

    def unpack(packed: Array, shift: ArrayLike) -> Array:
        return (packed >> shift) & (2**INDEX_BITS - 1)

    def get_cost(row: int, column: Array) -> Array:
        return _select_case(column, [costs[row, index] for index in indices])

    def assign_greedily() -> Array:
        packed = jnp.zeros((), np.int32)
        remaining = [jnp.nan_to_num(priorities[index]) for index in indices]
        is_assigned = [jnp.asarray(False)] * num_columns
        for _ in indices:
            _, column = _find_max(remaining, indices)
            scores = [-jnp.nan_to_num(get_cost(row, column)) for row in indices]
            free_scores = list(map(jnp.where, is_assigned, [-jnp.inf] * num_columns, scores))
            _, row = _find_max(free_scores, indices)
            packed |= column << (INDEX_BITS * row)
            remaining = [
                jnp.where(column == index, -jnp.inf, remaining[index]) for index in indices
            ]
            is_assigned = [is_assigned[index] | (row == index) for index in indices]
        return packed

    def swap_best_pair(state: _SwapState) -> _SwapState:
        packed = state.order
        order = [unpack(packed, shift) for shift in shifts]
        permuted = [[get_cost(row, column) for column in order] for row in indices]
        pairs = list(itertools.combinations(indices, 2))
        gains = [
            (permuted[a][a] + permuted[b][b]) - (permuted[a][b] + permuted[b][a]) for a, b in pairs
        ]
        masks = [(order[a] ^ order[b]) * (1 << shifts[a] | 1 << shifts[b]) for a, b in pairs]
        gain, mask = _find_max(gains, masks)
        return _SwapState(jnp.where(gain > 0, packed ^ mask, packed), gain > 0)

    packed, _ = lax.while_loop(
        lambda state: state.is_improved,
        swap_best_pair,
        _SwapState(assign_greedily(), jnp.array(True)),
    )
    return unpack(packed, shifts).astype(int)


def _select_case(index: Array, cases: Sequence[Array]) -> Array:
    selected = cases[0]
    for case_index, case in enumerate(cases[1:], 1):
        selected = jnp.where(index == case_index, case, selected)
    return selected


def _find_max(values: Sequence[Array], payloads: Sequence[Array | int]) -> tuple[Array, Array]:
    """Return the maximum of some scalars, NaN if any is, and the first such scalar's payload."""
    maximum, best = values[0], jnp.asarray(payloads[0], np.int32)
    for value, payload in zip(values[1:], payloads[1:], strict=True):
        best = jnp.where(value > maximum, payload, best)
        maximum = jnp.maximum(maximum, value)
    return maximum, best
