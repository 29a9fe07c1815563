"""SQUAREM from many starts at once, with pruning of those that cannot become the best."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstat._core.execution import map_items
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.pytree import pytree, replace, static, tree_index
from jaxstat.mixture._em.iteration import EMProblem
from jaxstat.mixture._em.loop import EMLoop, EMState
from jaxstat.mixture._em.squarem import STEPS_PER_CYCLE, SquaremIterate, run_squarem_cycle

# The cycles that a GPU runs on a batch of starts between two convergence tests.
GPU_CYCLES_PER_STRIDE = 4
MAX_CPU_BATCH_SIZE = 8
# A start is pruned if this multiple of its estimated remaining gain would not make it the best.
PRUNING_GAIN_FACTOR = 100
MIN_STEPS_BEFORE_PRUNING = 24


def rank_starts(starts: SquaremIterate) -> Array:
    """Return the indices from best to worst: by fewest spurious components, then by score."""
    return jnp.lexsort((-starts.score, starts.num_spurious))


def is_better(candidate: SquaremIterate, incumbent: SquaremIterate, margin: ArrayLike) -> Array:
    """Compare in the order of `rank_starts`, with a `margin` on the scores."""
    difference = candidate.num_spurious - incumbent.num_spurious
    has_higher_score = candidate.score > incumbent.score + margin
    return jnp.asarray((difference < 0) | (difference == 0) & has_higher_score)


@pytree
class MultistartState(EMState[SquaremIterate]):
    min_score: Array
    """Starts that cannot reach this score are pruned."""


@pytree
class MultistartLoop(EMLoop[SquaremIterate]):
    """Runs every start until it converges or is pruned."""

    batch_size: int = static()

    step_function, steps_per_call = run_squarem_cycle, STEPS_PER_CYCLE

    @property
    def stride(self) -> int:
        """Starts that run one at a time are too costly to run past their convergence."""
        is_gpu_batch = self.problem.dataset.platform != "cpu" and self.batch_size > 1
        return STEPS_PER_CYCLE * (GPU_CYCLES_PER_STRIDE if is_gpu_batch else 1)

    def initialize(self, starts: SquaremIterate, min_score: ArrayLike) -> MultistartState:
        dtype = starts.score.dtype
        objectives = jnp.zeros((self.num_starts, self.trace_length), dtype)
        return MultistartState(
            starts, objectives, jnp.zeros((), int), jnp.asarray(min_score, dtype)
        )

    def is_finished(self, state: MultistartState) -> Array:  # type: ignore[override]
        return state.iterate.is_stopped.all()

    def step(  # type: ignore[override]
        self, state: MultistartState, speculative_problem: EMProblem | None
    ) -> MultistartState:
        advance_starts = functools.partial(
            map_items,
            functools.partial(self._advance_start, speculative_problem),
            executor=self.executor,
            distribute=True,
        )
        starts, batch_size = state.iterate, min(self.batch_size, MAX_CPU_BATCH_SIZE)
        if self.problem.dataset.platform != "cpu" or not 1 < batch_size < self.num_starts:
            return self._prune(state.record(*advance_starts(starts, batch_size=self.batch_size)))
        # With the running starts first, the later batches have stopped and are skipped.
        positions = _get_partition_positions(starts.is_stopped)
        order = jnp.zeros_like(positions).at[positions].set(jnp.arange(self.num_starts))
        results = advance_starts(tree_index(starts, order), batch_size=batch_size)
        return self._prune(state.record(*tree_index(results, positions)))

    def _advance_start(
        self, speculative_problem: EMProblem | None, start: SquaremIterate
    ) -> tuple[SquaremIterate, Array]:
        shape = self.stride // STEPS_PER_CYCLE, STEPS_PER_CYCLE
        return lax.cond(
            reduce_all_over_vmap(start.is_stopped),
            lambda: (start, jnp.zeros(shape, start.objective.dtype)),
            self.bind_stride(speculative_problem, start),
        )

    def _prune(self, state: MultistartState) -> MultistartState:
        starts, total_weight = state.iterate, self.problem.dataset.total_weight
        max_gain = PRUNING_GAIN_FACTOR * total_weight * starts.step_norm * starts.peak_step_length
        # A start that has not converged may still collapse, so its score prunes no other.
        is_incumbent = starts.has_converged & (starts.num_spurious == starts.num_spurious.min())
        min_score = jnp.where(is_incumbent, starts.score, -jnp.inf).max(initial=state.min_score)
        is_pruned = starts.score + max_gain < min_score
        is_pruned &= state.num_loop_steps >= MIN_STEPS_BEFORE_PRUNING
        return replace(state, iterate=replace(starts, is_stopped=starts.is_stopped | is_pruned))


def _get_partition_positions(is_last: Array) -> Array:
    """Return each element's position in a stable partition, which on a CPU beats a sort."""
    return jnp.where(is_last, len(is_last) - jnp.cumsum(is_last), jnp.cumsum(~is_last) - 1)
