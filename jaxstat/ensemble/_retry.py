"""Repetition of a fit whose learner had too little capacity."""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat.learners._training import LearningProblem, find_larger_learner


class _FitResult(Protocol):
    @property
    def converged(self) -> Array: ...


def fit_with_capacity_retry[Result: _FitResult](
    key: Array, fit: Callable[[Array, LearningProblem], Result], problem: LearningProblem
) -> Result:
    """Return `fit(key, problem)`, repeated with a larger learner if an eager fit requires one.

    It warns if the final fit has not converged.
    """
    result = fit(key, problem)
    data = problem.rows, problem.targets, problem.weights
    if larger_learner := find_larger_learner(problem.learner, result.converged, *data):
        same_key = jax.random.clone(jnp.asarray(key))
        return fit_with_capacity_retry(same_key, fit, problem._replace(learner=larger_learner))
    problem.learner._warn_if_not_converged(result.converged)
    return result
