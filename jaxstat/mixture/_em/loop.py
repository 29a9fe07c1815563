"""The EM loop. Its step function is plain EM (`plain.py`) or a SQUAREM cycle (`squarem.py`)."""

import functools
from collections.abc import Callable
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxstat._core.execution import Executor, Loop
from jaxstat._core.execution.steps import run_speculative_steps
from jaxstat._core.pytree import pytree, replace, static
from jaxstat.mixture._em.iteration import EMProblem
from jaxstat.mixture._model.speculation import prepare_speculation
from jaxstat.mixture._protocol import Mixture

# On a CPU, datasets under `vmap` are batched up to about this many values.
MAX_BATCH_VALUES = 2**12


@pytree
class Iterate:
    """The state of one start. Each step function adds its own fields."""

    model: Mixture
    num_steps: Array


@pytree
class EMState[IterateType: Iterate]:
    """The state of an `EMLoop`. With several starts, they are on a leading axis."""

    iterate: IterateType
    objectives: Array
    """The objective before each step."""
    num_loop_steps: Array
    """The steps that the loop has run, including those after a start has stopped."""

    def record(self, iterate: IterateType, objectives: Array) -> Self:
        """Return the state after some steps, given the objective before each."""
        objectives = objectives.reshape(*self.objectives.shape[:-1], -1)
        indices = self.num_loop_steps + jnp.arange(objectives.shape[-1])
        return replace(
            self,
            iterate=iterate,
            objectives=self.objectives.at[..., indices].set(objectives, mode="drop"),
            num_loop_steps=self.num_loop_steps + len(indices),
        )


@pytree
class EMLoop[IterateType: Iterate](Loop[EMState[IterateType]]):
    """Applies `step_function` in strides. A subclass defines `stride` and `is_finished`."""

    problem: EMProblem
    num_starts: int = static()
    num_components: int = static()
    trace_length: int = static()
    """The number of objectives that the state has capacity for."""
    executor: Executor = static()

    step_function: ClassVar[Callable]
    """`(problem, iterate) -> (iterate, objectives)`."""
    steps_per_call: ClassVar[int]
    """The number of EM steps in one call of `step_function`."""

    def prepare(self, state: EMState[IterateType]) -> EMProblem | None:
        """Return the problem for speculative steps. In a batch, some start would always fail."""
        problem = self.problem
        if not problem.is_unbatched:
            return None
        dataset = prepare_speculation(
            state.iterate.model, problem.dataset, self.executor, is_sampling=False
        )
        return None if dataset is None else replace(problem, dataset=dataset)

    def step(
        self, state: EMState[IterateType], speculative_problem: EMProblem | None
    ) -> EMState[IterateType]:
        return state.record(*self.bind_stride(speculative_problem, state.iterate)())

    def bind_stride(
        self, speculative_problem: EMProblem | None, iterate: IterateType
    ) -> Callable[[], tuple[IterateType, Array]]:
        """Return a function that advances one start by `stride` steps."""
        return functools.partial(
            run_speculative_steps,
            type(self).step_function,
            iterate,
            self.stride // self.steps_per_call,
            speculative_problem,
            self.problem,
        )

    @property
    def is_long_running(self) -> bool:
        num_passes = self.num_starts * self.num_components * self.trace_length
        return self.problem.dataset.is_long_running(num_passes)

    @property
    def max_vmap_batch_size(self) -> int | None:
        dataset = self.problem.dataset
        if dataset.platform != "cpu":
            return None
        return MAX_BATCH_VALUES // (self.num_starts * dataset.num_rows * dataset.dim)
