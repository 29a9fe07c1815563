"""Plain EM: its step function, its stopping rule and its loop.

In float32, changes of the log-likelihood fall below its rounding error long before EM converges.
So the stopping rule uses the norm of each parameter step, in the complete-data Fisher metric.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.execution import RowLoop
from jaxstat._core.numerics.batch_sizes import compute_batch_sizes
from jaxstat._core.pytree import pytree, tree_where
from jaxstat.mixture._em.iteration import (
    EMProblem,
    Expectation,
    compute_objective,
    run_e_step,
    run_m_step,
)
from jaxstat.mixture._em.loop import EMLoop, EMState, Iterate
from jaxstat.mixture._model.expectation import sum_statistics
from jaxstat.mixture._protocol import Mixture, get_family

# The steps between convergence tests. On a GPU, the host waits for each test.
CPU_STRIDE, GPU_STRIDE = 2, 4
# The limit on a GPU's stride if the number of steps is fixed.
MAX_FIXED_STRIDE = 10
# The first steps are a transient, from which the convergence rate cannot be estimated.
MIN_STEPS = 6


@pytree
class PlainIterate(Iterate):
    step_norms: Array
    """The squared norm of each step so far, in nats per row."""


def run_em_step(problem: EMProblem, iterate: PlainIterate) -> tuple[PlainIterate, Array]:
    """Take one EM step, and return the objective before it."""
    resolution = _get_step_resolution(problem, iterate)
    expectation = run_e_step(iterate.model, problem.dataset, resolution, is_unbatched=True)
    return _complete_step(problem, iterate, expectation)


def _complete_step(
    problem: EMProblem, iterate: PlainIterate, expectation: Expectation
) -> tuple[PlainIterate, Array]:
    """Run the M-step and record its norm. A step beyond `max_steps` is discarded."""
    model, num_steps, constraints = iterate.model, iterate.num_steps, problem.constraints
    new_model = run_m_step(model, expectation.statistics, problem.dataset, constraints)
    objective = compute_objective(model, expectation.log_likelihood, constraints)
    step_norm = get_family(model).make_coordinates(model).compute_distance(new_model)
    step_norms = iterate.step_norms.at[num_steps].set(lax.stop_gradient(step_norm), mode="drop")
    new_model, num_steps = tree_where(
        num_steps < problem.max_steps, (new_model, num_steps + 1), (model, num_steps)
    )
    objective = objective if problem.has_fixed_num_steps else lax.stop_gradient(objective)
    return PlainIterate(new_model, num_steps, step_norms), objective


def _get_step_resolution(problem: EMProblem, iterate: PlainIterate) -> Array:
    """Return the last step's norm, which the stopping rule compares the next one with."""
    is_needed = (iterate.num_steps > 0) & (not problem.has_fixed_num_steps)
    return jnp.where(is_needed, iterate.step_norms[iterate.num_steps - 1], jnp.inf)


def estimate_remaining_gain(step_norms: Array, num_steps: Array) -> Array:
    """Return the gap to the maximum in nats per row, assuming linear convergence."""
    # A long lag averages out rounding error. A short one detects the exit from a plateau.
    lags = jnp.stack([jnp.maximum(num_steps // 8, 1), 1])
    last_norm = step_norms[num_steps - 1]
    earlier_norms = step_norms[jnp.maximum(num_steps - 1 - lags, 0)]
    decay_rate = -jnp.expm1(jnp.log(last_norm / earlier_norms) / (2 * lags)).max()
    # Steps of a few ulps can enter a limit cycle, in which their norms never decrease.
    num_ulps = jnp.where((num_steps > 3 * MIN_STEPS) & ~(decay_rate > 0), 32, 2)
    is_stalled = last_norm <= (num_ulps * jnp.finfo(last_norm.dtype).eps) ** 2
    is_decaying = (decay_rate > 0) & (num_steps >= MIN_STEPS)
    return jnp.where(is_stalled, 0, jnp.where(is_decaying, last_norm / decay_rate, jnp.inf))


type PlainState = EMState[PlainIterate]


@pytree
class PlainLoop(EMLoop[PlainIterate], RowLoop[PlainState]):
    """Plain EM from one start, for at most `trace_length` steps."""

    step_function, steps_per_call = run_em_step, 1

    @property
    def stride(self) -> int:
        is_cpu = self.problem.dataset.platform == "cpu"
        if not self.problem.has_fixed_num_steps:
            return CPU_STRIDE if is_cpu else GPU_STRIDE
        return 1 if is_cpu else compute_batch_sizes(self.trace_length, MAX_FIXED_STRIDE)[1]

    @property
    def total_steps(self) -> int | None:
        return self.trace_length if self.problem.has_fixed_num_steps else None

    def initialize(self, start: Mixture) -> PlainState:
        zeros = jnp.zeros(self.trace_length, self.problem.dataset.total_weight.dtype)
        num_steps = jnp.zeros((), int)
        iterate = PlainIterate(self.problem.constraints.apply(start), num_steps, zeros)
        return EMState(iterate, zeros, num_steps)

    def has_converged(self, state: PlainState) -> Array:
        remaining_gain = estimate_remaining_gain(state.iterate.step_norms, state.iterate.num_steps)
        return remaining_gain <= self.problem.get_tolerance_per_row()

    def is_finished(self, state: PlainState) -> Array:
        num_steps = state.iterate.num_steps
        if self.problem.has_fixed_num_steps:
            return num_steps >= self.trace_length
        has_stopped = self.has_converged(state) | jnp.isnan(state.objectives[num_steps - 1])
        return (num_steps >= self.trace_length) | (num_steps > 0) & has_stopped

    def accumulate(self, state: PlainState) -> Expectation:
        resolution = _get_step_resolution(self.problem, state.iterate)
        return run_e_step(state.iterate.model, self.problem.dataset, resolution, is_unbatched=True)

    def update(self, state: PlainState, partial_sums: list[Expectation]) -> PlainState:
        statistics, log_likelihoods = zip(*partial_sums, strict=True)
        expectation = Expectation(
            sum_statistics(state.iterate.model, statistics), jnp.stack(log_likelihoods).sum()
        )
        return state.record(*_complete_step(self.problem, state.iterate, expectation))
