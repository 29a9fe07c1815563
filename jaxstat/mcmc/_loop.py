"""The host loop of a run: it fills segments of draws, and summarizes and checkpoints them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from jaxstat._core.execution import Chunk, Executor, HostLoop, run_loop
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes
from jaxstat._core.pytree import count_bytes, replace, tree_unflatten_like
from jaxstat._core.tracing import is_eager
from jaxstat.mcmc._checkpoint import Checkpoint, Snapshot
from jaxstat.mcmc._config import SamplingConfig
from jaxstat.mcmc._device_loop import fill_segment
from jaxstat.mcmc._online_moments import OnlineSummary
from jaxstat.mcmc._state import (
    SamplerState,
    allocate_segment,
    concatenate_segments,
    get_segment_shapes,
    swap_chain_and_draw_axes,
)

# The approximate limit on the size of a segment, each of which is saved or summarized once.
SEGMENT_BYTES = 2**26
# A GPU fills a segment in milliseconds, so its segments are this many times as large.
GPU_SEGMENT_FACTOR = 8
# A GPU takes at most this many steps between two synchronizations with the host.
MAX_CHUNK_LENGTH = 16
# The end of a segment truncates a chunk. With this many chunks per segment, few steps are wasted.
MIN_CHUNKS_PER_SEGMENT = 8

type SummarizeSegment = Callable[[OnlineSummary | None, PyTree, int], tuple[OnlineSummary, PyTree]]
"""`(summary, draws, index of the first draw) -> (updated summary, the draws to store)`."""


class SamplingOutput(NamedTuple):
    state: SamplerState
    draws: PyTree
    """`(chain, draw, ...)`."""


class LoopLengths(NamedTuple):
    segment_length: int
    """The number of draws per segment."""
    max_chunk_length: int
    """The maximum number of steps per iteration of the compiled loop."""


class SamplingProgress(NamedTuple):
    """The state of a `SamplingLoop`."""

    num_steps: int
    chain_states: PyTree
    open_segment: PyTree = None
    """The partly filled segment, if there is one."""
    segments: tuple[PyTree, ...] = ()
    summary: OnlineSummary | None = None


def advance_chains(
    state: SamplerState, executor: Executor, *, num_warmup: int, num_draws: int, thin: int
) -> SamplingOutput:
    """Take `num_warmup + num_draws * thin` more steps, eagerly or under a JAX transformation."""
    transition = state.transition.refresh_cache_key(state.keys, state.chain_states, state.data)
    state = replace(state, transition=transition)
    if is_eager(state):
        loop = SamplingLoop(state, executor, num_warmup=num_warmup, num_draws=num_draws, thin=thin)
        return loop.advance_to(num_draws)
    origin = state.num_steps + num_warmup
    stop = origin + num_draws * thin
    lengths = choose_loop_lengths(state, executor, num_warmup, num_draws, thin)
    chain_states, segment = executor.mesh.run_donating(
        fill_segment,
        allocate_segment(state, num_draws),
        specialize_state(state, executor),
        origin,
        stop,
        thin,
        executor=executor,
        max_chunk_length=lengths.max_chunk_length,
    )
    state = replace(state, chain_states=chain_states, num_steps=stop)
    return SamplingOutput(state, concatenate_segments([segment], num_draws))


def precompile_chains(precompile: Callable, state: SamplerState, config: SamplingConfig) -> PyTree:
    """Submit the programs of an eager single-device run, and return the shapes of its draws."""
    executor, num_draws = config.executor, config.num_draws
    lengths = choose_loop_lengths(state, executor, config.num_warmup, num_draws, config.thin)
    _, segment = executor.mesh.precompile_donating(
        precompile,
        fill_segment,
        get_segment_shapes(state, lengths.segment_length),
        specialize_state(state, executor),
        config.num_warmup,
        config.num_steps,
        config.thin,
        executor=executor,
        max_chunk_length=lengths.max_chunk_length,
    )
    num_segments = -(-num_draws // lengths.segment_length)
    return precompile(concatenate_segments, [segment] * num_segments, num_draws)


def specialize_state(state: SamplerState, executor: Executor) -> SamplerState:
    """Return `state` for its current device, which need not be the one on which it started."""
    platform = executor.get_device(state).platform
    return replace(state, data=state.transition.specialize_data(state.data, platform))


def choose_loop_lengths(
    state: SamplerState, executor: Executor, num_warmup: int, num_draws: int, thin: int
) -> LoopLengths:
    """Return segments of equal length, and on a GPU chunks whose length is a power of two."""
    is_cpu = executor.get_device(state).platform == "cpu"
    segment_bytes = SEGMENT_BYTES if is_cpu else GPU_SEGMENT_FACTOR * SEGMENT_BYTES
    max_segment_length = segment_bytes // max(count_bytes(get_segment_shapes(state, 1)), 1)
    num_segments, segment_length = compute_batch_sizes(num_draws, max_segment_length)
    if is_cpu:
        return LoopLengths(segment_length, max_chunk_length=1)
    steps_per_chunk = (num_warmup + num_draws * thin) // (MIN_CHUNKS_PER_SEGMENT * num_segments)
    max_length = max(min(steps_per_chunk, max_segment_length, MAX_CHUNK_LENGTH), 1)
    return LoopLengths(segment_length, max_chunk_length=1 << (max_length.bit_length() - 1))


class SamplingLoop(HostLoop[SamplingProgress]):
    """An eager run that `advance_to` extends to any number of draws."""

    total_steps: int

    def __init__(
        self,
        state: SamplerState,
        executor: Executor,
        *,
        num_warmup: int,
        num_draws: int,
        thin: int,
        checkpoint: Checkpoint | None = None,
        summarize_segment: SummarizeSegment | None = None,
    ) -> None:
        """Start from the snapshot of `checkpoint` if it has one, and otherwise from `state`."""
        self.initial_state, self.executor, self.thin = state, executor, thin
        self.checkpoint, self.summarize_segment = checkpoint, summarize_segment
        self.warmup_end = int(state.num_steps) + num_warmup
        self.segment_length, self.max_chunk_length = choose_loop_lengths(
            state, executor, num_warmup, num_draws, thin
        )
        self.progress = SamplingProgress(int(state.num_steps), state.chain_states)
        if checkpoint is not None and (snapshot := checkpoint.pop_snapshot()) is not None:
            self.segment_length = snapshot.segment_length
            self.progress = self._restore_progress(checkpoint.step, snapshot)
        specialized = specialize_state(state, executor)
        self.schedule = state.transition.get_schedule(
            state.chain_states, specialized.data, self.max_chunk_length
        )
        self.replicated_state = executor.mesh.replicate(specialized)

    @property
    def num_started_draws(self) -> int:
        return max(0, -((self.warmup_end - self.progress.num_steps) // self.thin))

    def advance_to(self, num_draws: int) -> SamplingOutput:
        """Run until there are `num_draws` draws in total, and return those that are stored."""
        self.completed_steps = self.progress.num_steps
        self.total_steps = self.warmup_end + num_draws * self.thin
        if self.completed_steps < self.total_steps:
            self.progress = run_loop(self, self.progress, self.executor)
        progress, mesh = self.progress, self.executor.mesh
        segments = list(progress.segments)
        if progress.open_segment is not None:
            segments.append(mesh.fetch(progress.open_segment))
        chain_states = mesh.fetch(progress.chain_states)
        state = replace(self.initial_state, chain_states=chain_states, num_steps=progress.num_steps)
        return SamplingOutput(state, concatenate_segments(segments, num_draws))

    def run_chunk(self, state: SamplingProgress, num_strides: int) -> Chunk[SamplingProgress]:
        # Stopping only where the schedule ends a chunk makes the draws independent of timing.
        last_step = state.num_steps + num_strides - 1
        scheduled_stop = last_step + int(self.schedule.count_remaining_steps(last_step))
        origin, segment_end = self._get_segment_bounds(state)
        stop = min(scheduled_stop, segment_end, self.total_steps)
        segment = state.open_segment
        if segment is None:
            segment = allocate_segment(self.initial_state, self.segment_length)
        chain_states, segment = self.executor.mesh.run_donating(
            fill_segment,
            segment,
            replace(
                self.replicated_state, chain_states=state.chain_states, num_steps=state.num_steps
            ),
            origin,
            stop,
            self.thin,
            executor=self.executor,
            max_chunk_length=self.max_chunk_length,
        )
        progress = state._replace(num_steps=stop, chain_states=chain_states, open_segment=segment)
        return Chunk(progress, stop - state.num_steps, stop == self.total_steps)

    def finish_chunk(self, state: SamplingProgress) -> SamplingProgress:
        _, segment_end = self._get_segment_bounds(state)
        is_last = state.num_steps == self.total_steps
        if state.num_steps == segment_end or (is_last and self.summarize_segment is not None):
            state = self._close_segment(state)
        if self.checkpoint is not None and (is_last or self.checkpoint.is_due()):
            self.checkpoint.save(state.num_steps, self._make_snapshot(state))
        return state

    def _get_segment_bounds(self, progress: SamplingProgress) -> tuple[int, int]:
        """Return the steps at which the open segment starts and ends."""
        steps_per_segment = self.segment_length * self.thin
        origin = self.warmup_end + len(progress.segments) * steps_per_segment
        return origin, origin + steps_per_segment

    def _close_segment(self, progress: SamplingProgress) -> SamplingProgress:
        segment, summary = self.executor.mesh.fetch(progress.open_segment), progress.summary
        if self.summarize_segment is not None:
            origin, _ = self._get_segment_bounds(progress)
            draws = concatenate_segments([segment], (progress.num_steps - origin) // self.thin)
            first_index = len(progress.segments) * self.segment_length
            summary, stored_draws = self.summarize_segment(summary, draws, first_index)
            segment = swap_chain_and_draw_axes(stored_draws)
        segments = *progress.segments, segment
        return progress._replace(open_segment=None, segments=segments, summary=summary)

    def _make_snapshot(self, progress: SamplingProgress) -> Snapshot:
        return Snapshot(
            chain_states=jax.tree.leaves(progress.chain_states),
            open_segment=jax.tree.leaves(progress.open_segment) or None,
            segments=[jax.tree.leaves(segment) for segment in progress.segments],
            summary=progress.summary,
            segment_length=self.segment_length,
            num_warmup=self.warmup_end,
            thin=self.thin,
        )

    def _restore_progress(self, num_steps: int, snapshot: Snapshot) -> SamplingProgress:
        shapes, open_segment = get_segment_shapes(self.initial_state, 1), snapshot.open_segment
        return SamplingProgress(
            num_steps=num_steps,
            chain_states=tree_unflatten_like(
                self.initial_state.chain_states, snapshot.chain_states
            ),
            open_segment=None
            if open_segment is None
            else tree_unflatten_like(shapes, open_segment),
            segments=tuple(tree_unflatten_like(shapes, segment) for segment in snapshot.segments),
            summary=snapshot.summary,
        )
