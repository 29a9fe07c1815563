"""Events' time intervals on a partition of time into cells, and their uniqueness."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics import variates
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.indexing import take_unchecked
from jaxstat._core.pytree import pytree, static
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arrays import validate_sample_weight
from jaxstat.resample._event_times import GRID_TOLERANCE, Duration, validate_event_times

# In continuous time, the length of a single time point relative to the shortest gap.
POINT_LENGTH = 1e-9
# Each bar is its own cell if there are fewer bars per event than this.
MAX_BARS_PER_EVENT = 4


class _RangeSumState(NamedTuple):
    sums: Array
    next_cells: Array
    window_sums: Array
    """At level k, the sum of the 2**k cells from each cell on."""


@pytree
class EventIntervals:
    """Events as inclusive ranges of cells. Within a cell, the set of active events is constant."""

    first_cells: Array
    last_cells: Array
    cell_edges: DoubleWord | None
    """`(num_cells + 1,)`, or None if all cells have one length."""
    cell_lengths: Array | None
    num_cells: int = static()

    @classmethod
    def from_times(cls, first: DataLike, last: DataLike, bar: Duration | None) -> Self:
        """Validate the arguments of `Sequential`, and partition time into cells."""
        times = validate_event_times(first, last)
        if bar is None:
            endpoints, step = times.detect_grid()
        else:
            endpoints, step = (
                np.stack([times.first, times.last]),
                times.validate_duration("bar", bar),
            )
        if step:  # Replace each time by the index of the bar that contains it.
            if endpoints.dtype.kind == "i" and step.is_integer():
                endpoints = endpoints // int(step)
            else:
                endpoints = np.floor(endpoints / step + GRID_TOLERANCE)
            if endpoints.max() < MAX_BARS_PER_EVENT * endpoints.shape[1]:
                first_cells, last_cells = jax.device_put(tuple(endpoints.astype(np.int32)))
                return cls(first_cells, last_cells, None, None, int(endpoints.max()) + 1)
        unique_times, ranks = np.unique(endpoints, return_inverse=True)
        gaps = np.diff(unique_times).astype(np.float64)
        gaps = gaps - 1 if step else gaps / gaps.min(initial=np.inf) / POINT_LENGTH
        # Cells alternate between a distinct time and the gap, if any, before the next.
        lengths = np.stack([np.ones(len(unique_times)), np.append(gaps, 0)], 1).ravel()
        cells = (np.cumsum(lengths > 0) - 1)[2 * ranks.reshape(endpoints.shape)].astype(np.int32)
        lengths = np.maximum(lengths[lengths > 0] / lengths.sum(), 1e-25)
        edges = DoubleWord.split(np.append(0, np.cumsum(lengths)))
        first_cells, last_cells, lengths = jax.device_put(
            (*cells, lengths.astype(get_float_dtype()))
        )
        return cls(first_cells, last_cells, edges, lengths, len(lengths))

    @property
    def num_events(self) -> int:
        return len(self.first_cells)

    def sum_over_cells(self, values: Array) -> Array:
        """Return each event's sum of the `values` of its cells.

        It adds windows whose sizes are powers of two, as differences of prefix sums would cancel.
        """
        lengths = self.last_cells - self.first_cells + 1

        def add_window(level: Array, state: _RangeSumState) -> _RangeSumState:
            has_window = (lengths >> level.astype(lengths.dtype)) & 1
            windows = state.window_sums.at[state.next_cells].get(mode="clip")
            sums = state.sums + jnp.where(has_window, windows, 0)
            width = (1 << level).astype(state.next_cells.dtype)
            next_cells = state.next_cells + has_window * width
            window_sums = state.window_sums + jnp.roll(state.window_sums, -width)
            return _RangeSumState(sums, next_cells, window_sums)

        initial = _RangeSumState(jnp.zeros(len(lengths), values.dtype), self.first_cells, values)
        max_length = lengths.max()

        def process_level(level: Array, state: _RangeSumState) -> _RangeSumState:
            is_finished = reduce_all_over_vmap(max_length >> level.astype(lengths.dtype) == 0)
            return lax.cond(is_finished, lambda _, state: state, add_window, level, state)

        return lax.fori_loop(0, self.num_cells.bit_length(), process_level, initial).sums

    def compute_concurrency(self, weights: Array) -> Array:
        """Return each cell's total weight of active events: the transpose of `sum_over_cells`."""
        _, transpose = jax.vjp(self.sum_over_cells, jnp.zeros(self.num_cells, weights.dtype))
        return transpose(weights)[0]

    def mark_overlapping(self, mask: Array) -> Array:
        """Return a mask of the events that share a cell with an event in `mask`."""
        increments, zeros = mask.astype(np.int32), jnp.zeros(self.num_cells + 1, np.int32)
        num_started = jnp.cumsum(zeros.at[self.first_cells + 1].add(increments))
        num_ended = jnp.cumsum(zeros.at[self.last_cells + 1].add(increments))
        return num_started[self.last_cells + 1] > num_ended[self.first_cells]

    def sample_cells(self, key: Array, events: Array) -> Array:
        """Return the cell of a uniform time in the interval of each of `events`."""
        first = take_unchecked(self.first_cells, events)
        last = take_unchecked(self.last_cells, events)
        if (edges := self.cell_edges) is None:
            return first + variates.sample_integers(key, len(events), last - first + 1)
        start_times, uniforms = (
            edges[first],
            variates.sample_uniform(key, len(events), get_float_dtype()),
        )
        offsets = uniforms * (edges[last + 1] - start_times)

        def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            lower, upper = bounds
            midpoint = (lower + upper + 1) // 2
            is_above = (edges[midpoint] - start_times <= offsets) | (lower == upper)
            return jnp.where(is_above, midpoint, lower), jnp.where(is_above, upper, midpoint - 1)

        num_steps = 32 - lax.clz((self.last_cells - self.first_cells).max())
        cells, _ = lax.fori_loop(0, num_steps, bisect, (first, last))
        return cells


def average_uniqueness(
    first: DataLike,
    last: DataLike,
    *,
    sample_weight: ArrayLike | None = None,
    bar: Duration | None = None,
) -> Array:
    """Compute each event's mean, over its interval, of one over the number of active events.

    Args:
        first, last, bar: as for `Sequential`.
        sample_weight: the number of copies of each event, such as a resample's weights. An event of
            weight zero gets the uniqueness that it would have if it were added.

    Returns:
        The uniqueness of each event, `(N,)`.

    Raises:
        ValueError: if a time is missing, or an event ends before it starts.
    """
    intervals = EventIntervals.from_times(first, last, bar)
    weights = validate_sample_weight(sample_weight, intervals.num_events, allow_none_used=True)
    return compute_uniqueness(intervals, weights)


@jax.jit
def compute_uniqueness(intervals: EventIntervals, weights: HostOrDeviceArray | None) -> Array:
    """`average_uniqueness` on validated input."""
    dtype, lengths = get_float_dtype(), intervals.cell_lengths
    weights = jnp.asarray(jnp.ones(intervals.num_events) if weights is None else weights, dtype)
    lengths = jnp.ones(intervals.num_cells, dtype) if lengths is None else lengths
    concurrency = intervals.compute_concurrency(weights)
    divisors = jnp.stack([jnp.where(concurrency > 0, concurrency, 1), 1 + concurrency])
    if_present, if_added = jax.vmap(intervals.sum_over_cells)(lengths[None] / divisors)
    return jnp.where(weights > 0, if_present, if_added) / intervals.sum_over_cells(lengths)
