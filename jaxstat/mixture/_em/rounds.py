"""One round of a multistart search: screen the starts, refine them, and keep the best.

The first round has random starts, and each later one has moves from the best fit so far. On large
data the starts are screened on a subsample, and only a few are refined on all rows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstat._core.execution import Executor, run_loop
from jaxstat._core.pytree import pytree, replace, static, tree_index, tree_where
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._em.iteration import EMProblem
from jaxstat.mixture._em.multistart_loop import (
    MultistartLoop,
    MultistartState,
    is_better,
    rank_starts,
)
from jaxstat.mixture._em.split_merge import Starts, find_removable_components
from jaxstat.mixture._em.squarem import SquaremIterate, initialize_squarem
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.degeneracy import reset_degenerate_components
from jaxstat.mixture._model.expectation import get_kernel_cost
from jaxstat.mixture._protocol import Mixture

DEFAULT_MAX_STEPS = 3000
MAX_SCREENING_STEPS = 150
# In nats of the subsample.
SCREENING_TOLERANCE = 0.01
# The limit on the distinct optima of the subsample that are refined on all rows.
MAX_REFINED_STARTS = 4
# The nats that a move must gain to be accepted.
MIN_GAIN = 0.5


@pytree
class MultistartConfig:
    """The limits of a search. They are traced, so searches that differ in them share programs."""

    num_starts: ArrayLike
    max_steps: ArrayLike = DEFAULT_MAX_STEPS
    tolerance: ArrayLike | None = None
    max_screening_steps: ArrayLike = MAX_SCREENING_STEPS
    num_refined_starts: ArrayLike = MAX_REFINED_STARTS
    min_score: ArrayLike = -np.inf
    """Starts that cannot reach this score are pruned."""


@pytree
class SearchState:
    """The best result so far, and the starts of the next round."""

    best: SquaremIterate
    objectives: Array
    """The objective before each step of `best`."""
    is_removable: Array
    """`(K,)`: the components that the next round's moves may merge. With none, the search ends."""
    starts: Starts


@pytree
class MultistartProblem:
    """The inputs that are the same in every round."""

    dataset: Dataset
    subsample: Dataset
    constraints: ModelConstraints
    config: MultistartConfig
    executor: Executor = static()

    @property
    def is_subsampled(self) -> bool:
        return self.subsample.num_rows < self.dataset.num_rows

    def make_screening_loop(self, state: SearchState) -> MultistartLoop:
        """Return the loop over all starts, on the subsample."""
        problem = EMProblem(
            self.subsample, self.constraints, SCREENING_TOLERANCE, self.config.max_screening_steps
        )
        return self._make_loop(problem, state, len(state.starts.is_unused), trace_length=1)

    def make_refinement_loop(self, state: SearchState) -> MultistartLoop:
        """Return the loop over the starts that passed screening, on all rows."""
        config, num_starts = self.config, len(state.starts.is_unused)
        problem = EMProblem(self.dataset, self.constraints, config.tolerance, config.max_steps)
        if not self.is_subsampled:
            return self._make_loop(problem, state, num_starts, len(state.objectives))
        # These starts run one at a time, so one that has stopped costs nothing.
        num_starts = min(num_starts, MAX_REFINED_STARTS)
        return self._make_loop(problem, state, num_starts, len(state.objectives), batch_size=1)

    def _make_loop(
        self,
        problem: EMProblem,
        state: SearchState,
        num_starts: int,
        trace_length: int,
        batch_size: int | None = None,
    ) -> MultistartLoop:
        model = state.best.model
        if batch_size is None:
            cost = get_kernel_cost(model, problem.dataset, is_batched=False)
            batch_size = self.executor.get_batch_size(cost.workspace_bytes)
        problem = replace(problem, is_unbatched=batch_size == 1)
        return MultistartLoop(
            problem, num_starts, model.num_components, trace_length, self.executor, batch_size
        )


def initialize_search(models: Mixture, trace_length: int) -> SearchState:
    """Return the state before the first round, whose starts are `models`."""
    num_starts, num_components = models.log_weights.shape
    best = initialize_squarem(tree_index(models, 0), is_stopped=jnp.asarray(True))
    starts = Starts(
        models=models,
        is_unused=jnp.zeros(num_starts, bool),
        has_moves=jnp.asarray(False),
        has_significant_birth=jnp.asarray(False),
    )
    objectives = jnp.zeros(trace_length, best.score.dtype)
    return SearchState(best, objectives, jnp.zeros(num_components, bool), starts)


@jax.jit
def screen_starts(search: MultistartProblem, state: SearchState) -> MultistartState:
    """Return the first state of the refinement loop: the best starts on a subsample, or all."""
    starts, config, best = state.starts, search.config, state.best
    is_excess = ~starts.has_moves & (jnp.arange(len(starts.is_unused)) >= config.num_starts)
    models = jax.vmap(search.constraints.apply)(starts.models)
    iterates = jax.vmap(initialize_squarem)(models, starts.is_unused | is_excess)
    if search.is_subsampled:
        loop = search.make_screening_loop(state)
        screened = run_loop(loop, loop.initialize(iterates, -np.inf), search.executor).iterate
        selected = _select_distinct_optima(search, screened, starts.has_moves)
        if (num_selected := len(selected.score)) > 1:
            is_birth = starts.has_significant_birth & (np.arange(num_selected) == 1)
            selected = tree_where(is_birth, tree_index(iterates, np.s_[1:2]), selected)
        iterates = selected
    best_score = jnp.where(best.num_spurious == 0, best.score, -jnp.inf)
    loop = search.make_refinement_loop(state)
    return loop.initialize(iterates, jnp.maximum(config.min_score, best_score))


def _select_distinct_optima(
    search: MultistartProblem, screened: SquaremIterate, has_moves: Array
) -> SquaremIterate:
    """Restart the best distinct optima that are within sampling error of the best.

    Among moves, only the best is restarted, and only if it beats start 0, from which they derive.
    """
    subsample, ranked = search.subsample, tree_index(screened, rank_starts(screened))
    num_rows, total_weight = subsample.effective_num_rows, subsample.total_weight
    margin = MIN_GAIN * total_weight / num_rows
    is_improved = is_better(tree_index(ranked, 0), tree_index(screened, 0), margin)
    num_selected = jnp.where(has_moves, is_improved, search.config.num_refined_starts)
    scores = ranked.score * num_rows / total_weight
    is_duplicate = jnp.abs(jnp.diff(scores, prepend=jnp.inf)) < 10 * SCREENING_TOLERANCE
    is_rejected = (is_duplicate | ~(scores > scores[0] - jnp.sqrt(num_rows))).at[0].set(False)
    indices = jnp.argsort(is_rejected)[:MAX_REFINED_STARTS]
    models = jax.vmap(reset_degenerate_components, (0, None, None))(
        tree_index(ranked.model, indices), subsample, search.constraints
    )
    is_stopped = is_rejected[indices] | (jnp.arange(len(indices)) >= num_selected)
    return jax.vmap(initialize_squarem)(models, is_stopped)


@jax.jit
def select_best_start(
    search: MultistartProblem, state: SearchState, refined: MultistartState
) -> SearchState:
    """Keep the best refined start if it is an improvement, and find its removable components."""
    iterates, dataset, config = refined.iterate, search.dataset, search.config
    row_weight = dataset.total_weight / dataset.effective_num_rows
    tolerance = search.make_refinement_loop(state).problem.get_tolerance() * row_weight
    # Starts at the same optimum differ by rounding error. Prefer one that has converged.
    rounding = 8 * jnp.finfo(iterates.score.dtype).eps * jnp.abs(jnp.nan_to_num(iterates.score))
    scores = iterates.score + iterates.has_converged * 2 * (tolerance + rounding)
    index = rank_starts(replace(iterates, score=scores))[0]
    candidate, margin = tree_index(iterates, index), MIN_GAIN * row_weight + 2 * rounding[index]
    is_improved = ~state.starts.has_moves | is_better(candidate, state.best, margin)
    best, objectives = tree_where(
        is_improved, (candidate, refined.objectives[index]), (state.best, state.objectives)
    )
    # Moves would only continue a fit that a low `max_steps` from the user has interrupted. A search
    # with a `min_score` has short rounds on purpose.
    is_complete = best.has_converged | (config.max_steps >= DEFAULT_MAX_STEPS)  # type: ignore[operator]
    is_complete |= config.min_score > -jnp.inf  # type: ignore[operator]
    is_removable = find_removable_components(best.model, best.is_spurious, search.subsample)
    is_removable &= is_improved & is_complete & jnp.isfinite(best.score)
    return SearchState(best, objectives, is_removable, state.starts)


def refine_best(search: MultistartProblem, state: SearchState) -> SearchState:
    """Continue only `state.best`, to the limits of `search.config`."""
    loop = search.make_refinement_loop(state)
    refined = run_loop(loop, _restart_best(loop, state, search.config), search.executor)
    # Unlike a move's result, this one is kept whatever it gains.
    state = replace(state, starts=replace(state.starts, has_moves=jnp.asarray(False)))
    return select_best_start(search, state, refined)


@jax.jit
def _restart_best(
    loop: MultistartLoop, state: SearchState, config: MultistartConfig
) -> MultistartState:
    """All other starts are stopped copies, so `loop` is not compiled for another shape."""
    is_stopped = jnp.arange(loop.num_starts) > 0
    iterates = jax.vmap(initialize_squarem, (None, 0))(state.best.model, is_stopped)
    return loop.initialize(iterates, config.min_score)
