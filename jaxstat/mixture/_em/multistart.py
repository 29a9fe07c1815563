"""The multistart search: random starts, then rounds of moves until none improves the fit."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstat._core.execution import Executor, run_loop
from jaxstat._core.execution.compilation import open_precompiler
from jaxstat._core.execution.loop import precompile_loop
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.pytree import replace
from jaxstat._core.tracing import get_float_dtype, is_eager
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._em.implicit_gradient import attach_implicit_gradient
from jaxstat.mixture._em.result import Fit, build_fit
from jaxstat.mixture._em.rounds import (
    DEFAULT_MAX_STEPS,
    MAX_SCREENING_STEPS,
    MultistartConfig,
    MultistartProblem,
    SearchState,
    initialize_search,
    screen_starts,
    select_best_start,
)
from jaxstat.mixture._em.split_merge import NUM_MOVES, propose_moves
from jaxstat.mixture._model.capabilities import SplitMergeMoves
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._model.initialization import (
    align_to_fixed_parameters,
    draw_starts,
    draw_weighted_subsample,
    get_seeding_scales,
    get_subsample_size,
)
from jaxstat.mixture._model.ordering import compute_component_order, permute_components
from jaxstat.mixture._model.speculation import specialize_dataset
from jaxstat.mixture._protocol import ComponentFamily

# The default number of starts keeps starts * rows * components * (dim + 1) near this value.
TARGET_STEP_COST = 2**21
MIN_DEFAULT_STARTS, MAX_DEFAULT_STARTS = 16, 64
# A bound on the copies of each start's parameters that a cycle stores.
NUM_PARAMETER_COPIES = 16


@dataclasses.dataclass(frozen=True)
class SearchShape:
    """The static sizes of a search."""

    family: ComponentFamily
    num_components: int
    num_starts: int
    trace_length: int = DEFAULT_MAX_STEPS


def get_default_num_starts(dataset: Dataset, num_components: int) -> int:
    """Return more starts where they are cheap."""
    num_rows = min(dataset.num_rows, get_subsample_size(num_components, dataset.dim))
    cost_per_start = num_rows * num_components * (dataset.dim + 1)
    return int(np.clip(TARGET_STEP_COST // cost_per_start, MIN_DEFAULT_STARTS, MAX_DEFAULT_STARTS))


def run_multistart(
    key: Array,
    dataset: Dataset,
    family: ComponentFamily,
    num_components: int,
    constraints: ModelConstraints,
    executor: Executor,
    *,
    num_starts: int | None = None,
    max_steps: int = DEFAULT_MAX_STEPS,
    tolerance: ArrayLike | None = None,
    use_moves: bool = False,
) -> Fit:
    """Return the best nondegenerate optimum of `num_starts` random starts.

    `use_moves` adds rounds of merge, split and birth moves, if `family` supports them.
    """
    num_starts = num_starts or get_default_num_starts(dataset, num_components)
    shape = SearchShape(family, num_components, num_starts, max(max_steps, DEFAULT_MAX_STEPS))
    _check_memory(shape, dataset)
    use_moves &= isinstance(family, SplitMergeMoves) and num_starts >= NUM_MOVES
    use_moves &= num_components > 1
    config = MultistartConfig(num_starts, max_steps, tolerance, min(max_steps, MAX_SCREENING_STEPS))
    dataset = specialize_dataset(dataset, family, is_sampling=False)
    inputs = executor.replicate((key, dataset, constraints, config))
    if not is_eager(inputs):
        return executor.run(
            _run_traced, *inputs, shape=shape, executor=executor, use_moves=use_moves
        )
    key, dataset, constraints, config = inputs
    state, subsample = executor.run(
        draw_initial_state, key, dataset, constraints, shape=shape, executor=executor
    )
    search = MultistartProblem(
        dataset, executor.replicate(subsample), constraints, config, executor
    )
    state = run_rounds(search, state, use_moves=use_moves)
    return executor.run(build_best_fit, state, dataset, constraints)


def run_rounds(search: MultistartProblem, state: SearchState, *, use_moves: bool) -> SearchState:
    """Finish an eager search. The moves are compiled only if the fit has a removable component."""
    executor, loop = search.executor, search.make_refinement_loop(state)
    while True:
        refined = run_loop(loop, executor.run(screen_starts, search, state), executor)
        state = executor.run(select_best_start, search, state, refined)
        if not (use_moves and np.asarray(state.is_removable).any()):
            return state
        state = executor.run(_add_moves, search, state)


@functools.partial(jax.jit, static_argnames=("shape", "executor", "use_moves"))
def _run_traced(
    key: Array,
    dataset: Dataset,
    constraints: ModelConstraints,
    config: MultistartConfig,
    shape: SearchShape,
    executor: Executor,
    use_moves: bool,
) -> Fit:
    """The whole search as one program. Only the final optimum is differentiated."""
    constant_dataset, constant_constraints, config = lax.stop_gradient(
        (dataset, constraints, config)
    )
    state, subsample = draw_initial_state(
        key, constant_dataset, constant_constraints, shape, executor
    )
    search = MultistartProblem(constant_dataset, subsample, constant_constraints, config, executor)

    def run_round(state: SearchState) -> SearchState:
        loop = search.make_refinement_loop(state)
        state = select_best_start(
            search, state, run_loop(loop, screen_starts(search, state), executor)
        )
        if not use_moves:
            return state
        is_finished = reduce_all_over_vmap(~state.is_removable)
        return lax.cond(is_finished, lambda: state, functools.partial(_add_moves, search, state))

    if not use_moves:
        return build_best_fit(run_round(state), dataset, constraints)
    state = replace(state, is_removable=jnp.ones_like(state.is_removable))
    state = lax.while_loop(lambda state: state.is_removable.any(), run_round, state)
    return build_best_fit(state, dataset, constraints)


@functools.partial(jax.jit, static_argnames=("shape", "executor"))
def draw_initial_state(
    key: Array,
    dataset: Dataset,
    constraints: ModelConstraints,
    shape: SearchShape,
    executor: Executor,
) -> tuple[SearchState, Dataset]:
    """Return the state with random starts, and the subsample from which they were drawn."""
    subsample = draw_weighted_subsample(dataset, shape.num_components)
    models = draw_starts(
        key,
        replace(subsample, iqr=get_seeding_scales(subsample)),
        shape.family,
        shape.num_components,
        shape.num_starts,
        executor,
        constraints.num_active,
    )
    models = align_to_fixed_parameters(models, subsample, constraints.fixed)
    return initialize_search(models, shape.trace_length), subsample


@jax.jit
def _add_moves(search: MultistartProblem, state: SearchState) -> SearchState:
    starts = propose_moves(
        state.starts,
        state.best,
        state.is_removable,
        search.subsample,
        search.dataset,
        search.constraints,
    )
    return replace(state, starts=starts)


@jax.jit
def build_best_fit(state: SearchState, dataset: Dataset, constraints: ModelConstraints) -> Fit:
    """Return the fit of `state.best`, with its components sorted and an implicit gradient."""
    best = state.best
    classes = constraints.get_exchangeability_classes(best.model, dataset)
    model = permute_components(best.model, compute_component_order(best.model, classes))
    scale = jnp.where(best.has_converged, 1.0, jnp.nan)
    return build_fit(
        attach_implicit_gradient(model, dataset, constraints, scale),
        dataset,
        constraints,
        objectives=state.objectives,
        num_steps=best.num_steps,
        has_converged=best.has_converged,
    )


def precompile_search(
    key: Array,
    dataset: Dataset,
    constraints: ModelConstraints,
    config: MultistartConfig,
    shape: SearchShape,
    executor: Executor,
) -> None:
    """Compile the programs of an eager search on a single device, concurrently."""
    with open_precompiler() as precompile:
        state, subsample = precompile(
            draw_initial_state, key, dataset, constraints, shape=shape, executor=executor
        )
        search = MultistartProblem(dataset, subsample, constraints, config, executor)
        refined = precompile(screen_starts, search, state)
        precompile_loop(precompile, search.make_refinement_loop(state), refined)
        precompile(select_best_start, search, state, refined)
        precompile(build_best_fit, state, dataset, constraints)


def _check_memory(shape: SearchShape, dataset: Dataset) -> None:
    num_parameters = shape.family.count_stored_values(shape.num_components, dataset.dim)
    values_per_start = NUM_PARAMETER_COPIES * num_parameters + shape.trace_length
    check_device_memory(
        shape.num_starts * values_per_start * get_float_dtype().itemsize,
        f"{shape.num_starts:,} starts",
        "Lower num_starts, or use a covariance type with fewer parameters.",
        dataset.total_weight,
    )
