"""The sequential bootstrap of López de Prado (2018), by exact rejection sampling.

A proposal is a uniform event and a uniform time in its interval. It is accepted with probability
1 / (1 + c), where the concurrency c is the number of drawn events that cover that time. Concurrency
only grows, so each round first tests a batch of proposals against the concurrency at its start.
The few that pass are then tested against each other, in order.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics import variates
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.numerics.indexing import take_unchecked
from jaxstat._core.pytree import pytree, static
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arrays import validate_scalar
from jaxstat.resample._base_scheme import JackknifeGroups, Scheme, check_length
from jaxstat.resample._counting import count_occurrences, find_eligible_rows
from jaxstat.resample._event_intervals import EventIntervals, compute_uniqueness
from jaxstat.resample._event_times import Duration

MAX_DRAWS_PER_ROUND = 128
MAX_PROPOSALS_PER_ROUND = 2**14
# The concurrency is stored as prefix sums in a tree with 2**RADIX_BITS children per node.
RADIX_BITS = 5


class _SamplerState(NamedTuple):
    round_index: Array | int
    num_drawn: Array
    concurrency_tree: Array
    drawn_events: Array


@pytree
class Sequential(Scheme):
    """Events drawn one at a time, each in proportion to its uniqueness given the earlier draws.

    Args:
        first, last: the inclusive interval of each event, as integers, floats or dates. The events
            may be in any order.
        fraction: the number of draws per event, or "uniqueness" for the events' average
            uniqueness, which leaves events out of bag however long the overlaps are.
        bar: the duration of one time point. The default is 1 for integers, and otherwise the step
            of the times' grid. It is 0, which means continuous time, for floats on no grid.

    Raises:
        ValueError: if a time is missing, or an event ends before it starts.
    """

    intervals: EventIntervals
    time_order: HostOrDeviceArray
    fraction: float | str = static()
    num_draws: int = static()
    num_proposals: int = static()
    """Per round."""
    typical_concurrency: int = static()
    _has_independent_units = False

    def __init__(
        self,
        first: DataLike,
        last: DataLike,
        *,
        fraction: float | Literal["uniqueness"] = 1,
        bar: Duration | None = None,
    ) -> None:
        if not isinstance(fraction, str):
            fraction = float(
                validate_scalar("fraction", fraction, lambda f: (f > 0) & (f < np.inf), "positive")
            )
        elif fraction != "uniqueness":
            raise ValueError(f'fraction must be a number or "uniqueness"; got {fraction!r}.')
        with jax.ensure_compile_time_eval():
            intervals = EventIntervals.from_times(first, last, bar)
            uniqueness = float(np.asarray(compute_uniqueness(intervals, None), np.float64).mean())
        draws_per_event = uniqueness if isinstance(fraction, str) else fraction
        num_draws = max(round(draws_per_event * intervals.num_events), 1)
        # The reciprocal of the acceptance rate after half of the draws.
        proposals_per_draw = 1 + draws_per_event / uniqueness / 2
        num_proposals = min(num_draws, MAX_DRAWS_PER_ROUND) * proposals_per_draw
        vars(self).update(
            intervals=intervals,
            time_order=np.argsort(np.asarray(intervals.first_cells), kind="stable").astype(
                np.int32
            ),
            fraction=fraction,
            num_draws=num_draws,
            num_proposals=min(2 ** int(np.ceil(np.log2(num_proposals))), MAX_PROPOSALS_PER_ROUND),
            typical_concurrency=2 ** round(-np.log2(uniqueness)),
        )

    def __repr__(self) -> str:
        return f"Sequential({len(self.time_order)} events, fraction={self.fraction!r})"

    def _check_num_rows(self, num_rows: int) -> None:
        check_length("first", len(self.time_order), num_rows)

    def _get_resample_size(self, num_rows: int) -> int:
        return self.num_draws

    def _sample_indices(self, key: Array, num_rows: int) -> Array:
        return self._sample_events(key, None, num_rows, self.num_draws, self.num_draws)

    def _sample_counts(self, key: Array, num_rows: int, copies: Array | None) -> Array:
        if copies is None:
            return count_occurrences(self._sample_indices(key, num_rows), num_rows)
        eligible_events, num_eligible = find_eligible_rows(copies)
        if isinstance(self.fraction, str):
            capacity, target = num_rows, (copies * compute_uniqueness(self.intervals, copies)).sum()
        else:
            capacity, target = self.num_draws, self.fraction * num_eligible
        has_events = jnp.minimum(num_eligible, 1)
        num_draws = has_events * jnp.clip(jnp.round(target).astype(int), 1, capacity)
        events = self._sample_events(key, eligible_events, num_eligible, num_draws, capacity)
        return count_occurrences(events, num_rows, num_draws)

    def _mark_in_bag(self, is_drawn: Array) -> Array:
        return self.intervals.mark_overlapping(is_drawn)

    def _make_jackknife_groups(self, num_rows: int, max_groups: int) -> JackknifeGroups:
        group_size = max(-(-num_rows // max_groups), min(self.typical_concurrency, num_rows // 2))
        return JackknifeGroups.from_consecutive_rows(self.time_order, group_size)

    def _sample_events(
        self,
        key: Array,
        eligible_events: Array | None,
        num_eligible: Array | int,
        num_draws: Array | int,
        capacity: int,
    ) -> Array:
        """Draw from the first `num_eligible` of `eligible_events`; pad the result to `capacity`."""
        intervals, num_proposals = self.intervals, self.num_proposals
        num_candidates, num_cells = min(MAX_DRAWS_PER_ROUND, num_proposals), intervals.num_cells

        def run_round(state: _SamplerState) -> _SamplerState:
            round_key = jax.random.fold_in(key, state.round_index)
            event_key, time_key, acceptance_key = jax.random.split(round_key, 3)
            events = variates.sample_integers(event_key, num_proposals, num_eligible)
            events = events if eligible_events is None else take_unchecked(eligible_events, events)
            cells = intervals.sample_cells(time_key, events)
            # A proposal is accepted if c + 1 <= 1 / u. Its slack is how much c may still grow.
            bits = variates.sample_uint32(acceptance_key, num_proposals)
            reciprocals = 2.0**32 / (bits.astype(get_float_dtype()) + 0.5)
            max_concurrency = jnp.minimum(reciprocals, 2.0**30).astype(np.int32) - 1
            max_concurrency = jnp.maximum(max_concurrency, 0)
            slack = max_concurrency - _get_concurrency(state.concurrency_tree, num_cells, cells)

            # Later proposals do not affect the first `num_candidates` that pass, and are dropped.
            num_passed = jnp.cumsum(slack >= 0)
            candidates = jnp.searchsorted(num_passed[:-1], jnp.arange(num_candidates), "right")
            slack = jnp.where(jnp.arange(num_candidates) < num_passed[-1], slack[candidates], -1)
            events, cells = events[candidates], cells[candidates]
            first, last = intervals.first_cells[events], intervals.last_cells[events]
            is_accepted = _resolve_acceptances(first, last, cells, slack)

            indices = state.num_drawn + jnp.cumsum(is_accepted) - 1
            outputs = state.drawn_events.at[jnp.where(is_accepted, indices, capacity)]
            drawn_events = outputs.set(events.astype(np.int32), mode="drop")
            tree = _add_intervals(state.concurrency_tree, num_cells, first, last, is_accepted)
            num_drawn = jnp.minimum(state.num_drawn + is_accepted.sum(), num_draws)
            return _SamplerState(state.round_index + 1, num_drawn, tree, drawn_events)

        num_nodes = _get_tree_layout(num_cells).first_nodes[-1] + 1
        empty_tree = jnp.zeros((num_nodes, 2**RADIX_BITS), np.int32)
        initial = _SamplerState(0, jnp.zeros((), int), empty_tree, jnp.zeros(capacity, np.int32))
        return lax.while_loop(
            lambda state: ~reduce_all_over_vmap(state.num_drawn >= num_draws), run_round, initial
        ).drawn_events


class _AcceptanceState(NamedTuple):
    is_accepted: Array
    has_converged: Array | bool


def _resolve_acceptances(first: Array, last: Array, cells: Array, slack: Array) -> Array:
    """Accept each proposal unless more than `slack` earlier accepted ones cover its cell.

    This is a fixed-point iteration. Each pass determines at least one more proposal, and usually
    nearly all of them.
    """
    covers = (first[:, None] <= cells[None]) & (cells[None] <= last[:, None])
    covers_later = (covers & ~np.tri(len(cells), dtype=bool)).astype(np.float32)

    def update(state: _AcceptanceState) -> _AcceptanceState:
        is_accepted = jnp.matmul(state.is_accepted.astype(np.float32), covers_later) <= slack
        return _AcceptanceState(is_accepted, (is_accepted == state.is_accepted).all())

    initial = _AcceptanceState(slack >= 0, False)
    return lax.while_loop(
        lambda state: ~reduce_all_over_vmap(state.has_converged), update, initial
    ).is_accepted


class _TreeLayout(NamedTuple):
    shifts: np.ndarray
    """For each level, the number of bits of a cell index that the levels below it resolve."""
    first_nodes: np.ndarray


def _get_tree_layout(num_cells: int) -> _TreeLayout:
    shifts = np.arange(0, num_cells.bit_length(), RADIX_BITS, dtype=np.int32)
    num_nodes = (num_cells >> (shifts + RADIX_BITS)) + 1
    return _TreeLayout(shifts, (np.cumsum(num_nodes) - num_nodes).astype(np.int32))


def _get_concurrency(tree: Array, num_cells: int, cells: Array) -> Array | int:
    """Return the number of drawn events that cover each of `cells`."""
    return sum(
        take_unchecked(tree.ravel(), (first_node << RADIX_BITS) + (cells >> shift))
        for shift, first_node in zip(*_get_tree_layout(num_cells), strict=True)
    )


def _add_intervals(tree: Array, num_cells: int, first: Array, last: Array, mask: Array) -> Array:
    """Increment the concurrency from each `first` in `mask`, and decrement it after its `last`."""
    shifts, first_nodes = (values[:, None] for values in _get_tree_layout(num_cells))
    positions = jnp.concatenate([first, last + 1])[None] >> shifts
    # The child that contains a boundary is updated by the level below it.
    children = jnp.arange(2**RADIX_BITS)[None, None]
    is_after = children >= (positions % 2**RADIX_BITS + (shifts > 0))[..., None]
    increments = mask.astype(np.int32)
    increments = jnp.where(is_after, jnp.concatenate([increments, -increments])[None, :, None], 0)
    nodes = first_nodes + (positions >> RADIX_BITS)
    return tree.at[nodes].add(increments, mode="promise_in_bounds")
