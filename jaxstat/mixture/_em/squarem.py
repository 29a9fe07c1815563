"""SQUAREM (Varadhan and Roland, 2008), the accelerated step function.

A cycle takes two EM steps, extrapolates along the parabola through them, and takes a third step
from there. It returns the second step's result instead if the extrapolation lowered the objective.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.execution.steps import run_steps
from jaxstat._core.pytree import pytree, tree_index, tree_where
from jaxstat.mixture._em.iteration import EMProblem, compute_objective, run_e_step, run_m_step
from jaxstat.mixture._em.loop import Iterate
from jaxstat.mixture._model.degeneracy import detect_degeneracy
from jaxstat.mixture._protocol import LocalCoordinates, Mixture, get_family

STEPS_PER_CYCLE = 3
# The limit on the step length starts at this value, and grows or shrinks by this factor.
STEP_LENGTH_FACTOR = 4
# Coordinates with a larger rounding error are not extrapolated.
MAX_ROUNDING_ERROR = 1e-4


@pytree
class SquaremIterate(Iterate):
    """Step lengths are in units of plain EM steps."""

    objective: Array
    score: Array
    """The objective, minus what components gain from lying at a variance floor."""
    is_spurious: Array
    """`(K,)`."""
    num_spurious: Array
    """K + 1 if the objective is not finite."""
    step_norm: Array
    """The squared norm of the last plain step, in nats per row."""
    peak_step_length: Array
    """The largest step length so far, which measures how slowly EM converges."""
    step_length_limit: Array
    has_converged: Array
    is_stopped: Array


class Extrapolation(NamedTuple):
    model: Mixture
    step_length: Array


def initialize_squarem(model: Mixture, is_stopped: Array) -> SquaremIterate:
    """Return the state of a start before its first cycle."""
    unit = jnp.ones((), model.dtype)
    return SquaremIterate(
        model=model,
        num_steps=jnp.zeros((), int),
        objective=-jnp.inf * unit,
        score=-jnp.inf * unit,
        is_spurious=jnp.zeros(model.num_components, bool),
        num_spurious=jnp.full((), model.num_components + 1, int),
        step_norm=jnp.inf * unit,
        peak_step_length=unit,
        step_length_limit=STEP_LENGTH_FACTOR * unit,
        has_converged=jnp.zeros((), bool),
        is_stopped=is_stopped,
    )


def run_squarem_cycle(problem: EMProblem, iterate: SquaremIterate) -> tuple[SquaremIterate, Array]:
    """Take three EM steps unless `iterate` has stopped, and return the objective before each."""
    dataset, constraints, limit = problem.dataset, problem.constraints, iterate.step_length_limit
    coordinates = get_family(iterate.model).make_coordinates(iterate.model)
    # Extrapolation magnifies rounding errors by the step length.
    resolution = iterate.step_norm / iterate.peak_step_length**2
    resolution = jnp.where(iterate.is_stopped, jnp.inf, resolution)

    # The three steps are a loop, so that the E-step is compiled once.
    def run_step(start: Extrapolation, index: Array) -> tuple[Extrapolation, tuple[Mixture, Array]]:
        model = start.model
        expectation = run_e_step(model, dataset, resolution, is_unbatched=problem.is_unbatched)
        new_model = run_m_step(model, expectation.statistics, dataset, constraints)
        objective = compute_objective(model, expectation.log_likelihood, constraints)
        extrapolate = functools.partial(_extrapolate, coordinates, model, new_model, limit)
        plain = Extrapolation(new_model, start.step_length)
        if dataset.platform == "cpu":
            return lax.cond(index == 1, extrapolate, lambda: plain), (new_model, objective)
        return tree_where(index == 1, extrapolate(), plain), (new_model, objective)

    (_, step_length), (models, objectives) = run_steps(
        run_step, Extrapolation(iterate.model, limit), STEPS_PER_CYCLE
    )
    first, second, third = (tree_index(models, index) for index in range(STEPS_PER_CYCLE))
    # A strict comparison would reject good extrapolations because of rounding error.
    magnitude = jnp.abs(objectives[1]) + dataset.total_weight
    is_accepted = objectives[2] >= objectives[1] - 8 * jnp.finfo(objectives.dtype).eps * magnitude
    is_accepted &= jnp.isfinite(coordinates.encode(third)).all()
    model = tree_where(is_accepted, third, second)
    objective = jnp.where(is_accepted, objectives[2], objectives[1])
    limit = jnp.where(step_length >= limit, STEP_LENGTH_FACTOR * limit, limit)
    limit = jnp.where(is_accepted, limit, jnp.maximum(step_length / STEP_LENGTH_FACTOR, 1))

    step_norm = coordinates.compute_distance(first)
    peak_step_length = jnp.maximum(iterate.peak_step_length, step_length)
    has_converged = step_norm * peak_step_length <= problem.get_tolerance_per_row()
    has_failed, num_steps = ~jnp.isfinite(objective), iterate.num_steps + STEPS_PER_CYCLE
    degeneracy = detect_degeneracy(model, dataset, constraints)
    score = objective - dataset.total_weight * degeneracy.variance_floor_gain
    new_iterate = SquaremIterate(
        model=model,
        num_steps=num_steps,
        objective=objective,
        score=jnp.where(has_failed, -jnp.inf, score),
        is_spurious=degeneracy.is_spurious,
        num_spurious=jnp.where(has_failed, model.num_components + 1, degeneracy.is_spurious.sum()),
        step_norm=step_norm,
        peak_step_length=peak_step_length,
        step_length_limit=limit,
        has_converged=has_converged,
        is_stopped=has_converged | has_failed | (num_steps + STEPS_PER_CYCLE > problem.max_steps),
    )
    return tree_where(iterate.is_stopped, iterate, new_iterate), objectives.at[2].set(objective)


def _extrapolate(
    coordinates: LocalCoordinates, first: Mixture, second: Mixture, max_step_length: Array
) -> Extrapolation:
    """Apply the paper's scheme S3 to the origin of `coordinates` and two EM steps from it."""
    is_accurate = coordinates.estimate_rounding_error() < MAX_ROUNDING_ERROR
    first_point, second_point = coordinates.encode(first), coordinates.encode(second)
    velocity = jnp.where(is_accurate, first_point, 0)
    acceleration = jnp.where(is_accurate, second_point - 2 * first_point, 0)
    ratio = coordinates.compute_squared_norm(velocity) / coordinates.compute_squared_norm(
        acceleration
    )
    step_length = jnp.clip(jnp.sqrt(jnp.nan_to_num(ratio)), 1, max_step_length)
    point = 2 * step_length * velocity + step_length**2 * acceleration
    return Extrapolation(
        coordinates.decode(jnp.where(is_accurate, point, second_point)), step_length
    )
