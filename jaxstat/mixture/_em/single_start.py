"""Plain EM from one start, with implicit or unrolled gradients."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxstat._core.execution import Executor, run_loop
from jaxstat._core.execution.loop import is_host_driven
from jaxstat._core.pytree import tree_where
from jaxstat.mixture._em.implicit_gradient import attach_implicit_gradient
from jaxstat.mixture._em.iteration import EMProblem
from jaxstat.mixture._em.plain import PlainLoop, PlainState
from jaxstat.mixture._em.result import Fit, build_fit
from jaxstat.mixture._protocol import Mixture

type GradientMode = Literal["implicit", "unrolled", "implicit_if_converged"]


def run_single_start(
    start: Mixture, problem: EMProblem, gradient: GradientMode, executor: Executor
) -> Fit:
    """Run plain EM from `start`. `problem.max_steps` must be a Python integer."""
    loop = PlainLoop(problem, 1, start.num_components, int(problem.max_steps), executor)  # type: ignore[arg-type]
    if not is_host_driven(loop, executor, start):
        return executor.run(_run_compiled, loop, start, gradient=gradient)
    loop = executor.replicate(loop)
    state = run_loop(loop, executor.run(_initialize, loop, start), executor)
    return executor.run(_build_fit, loop, state, state.iterate.model)


_initialize = jax.jit(PlainLoop.initialize)


@jax.jit
def _build_fit(loop: PlainLoop, state: PlainState, model: Mixture) -> Fit:
    return build_fit(
        model,
        loop.problem.dataset,
        loop.problem.constraints,
        objectives=state.objectives,
        num_steps=state.iterate.num_steps,
        has_converged=loop.has_converged(state),
    )


@functools.partial(jax.jit, static_argnames="gradient")
def _run_compiled(loop: PlainLoop, start: Mixture, gradient: GradientMode) -> Fit:
    if gradient == "implicit":
        constant_loop, start = lax.stop_gradient((loop, start))
        state = run_loop(constant_loop, constant_loop.initialize(start), loop.executor)
    else:
        state = _run_unrolled(loop, loop.initialize(start))
    model, has_converged = state.iterate.model, loop.has_converged(state)
    if gradient != "unrolled":
        scale = jnp.where(has_converged, 1, jnp.nan if gradient == "implicit" else 0.0)
        optimum = attach_implicit_gradient(
            lax.stop_gradient(model), loop.problem.dataset, loop.problem.constraints, scale
        )
        model = optimum if gradient == "implicit" else tree_where(has_converged, optimum, model)
    return _build_fit(loop, state, model)


def _run_unrolled(loop: PlainLoop, state: PlainState) -> PlainState:
    """Run `loop` as a `scan`, which unlike a `while_loop` has a reverse-mode derivative."""
    step = functools.partial(loop.step, speculative_problem=loop.prepare(state))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step_unless_finished(state: PlainState) -> PlainState:
        return lax.cond(loop.is_finished(state), lambda state: state, step, state)

    advance = step if loop.problem.has_fixed_num_steps else step_unless_finished
    num_strides = -(-loop.trace_length // loop.stride)
    return lax.scan(lambda state, _: (advance(state), None), state, length=num_strides)[0]
