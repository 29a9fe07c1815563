"""Derivatives of an optimum, by the implicit function theorem at EM's fixed point.

If θ = F(θ, data), then (I - ∂F/∂θ) dθ = ∂F/∂data · d data, which needs no record of the iterations.
Each product with the matrix is one pass over the rows.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.pytree import tree_where
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._em.iteration import run_e_step, run_m_step
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._protocol import Mixture, get_family

NUM_DIRECTIONS, MAX_ITERATIONS = 48, 1000
# A component with fewer expected rows is becoming empty, and is treated as constant.
MIN_COMPONENT_ROWS = 0.01


@jax.custom_jvp
def attach_implicit_gradient(
    model: Mixture, dataset: Dataset, constraints: ModelConstraints, scale: Array
) -> Mixture:
    """Return `model`, with the derivatives of the optimum at `model` multiplied by `scale`."""
    return model


@attach_implicit_gradient.defjvp
@jax.default_matmul_precision("highest")
def _compute_jvp(primals: tuple, tangents: tuple) -> tuple[Mixture, Mixture]:
    model, (_, dataset, constraints, scale) = attach_implicit_gradient(*primals), primals
    coordinates = get_family(model).make_coordinates(model)
    weights, origin = coordinates.reference.weights, coordinates.encode(model)
    is_active = weights * dataset.effective_num_rows > MIN_COMPONENT_ROWS
    # In these units, the Euclidean norm is that of the complete-data Fisher metric.
    units = jnp.sqrt(jnp.where(is_active, weights, 1)).reshape(-1, *[1] * (origin.ndim - 1))

    def mask_inactive(point: Array) -> Array:
        return tree_where(is_active, point, jnp.zeros_like(point))

    def decode(point: Array) -> Mixture:
        return coordinates.decode(mask_inactive(point / units))

    def keep_inactive(new_leaf: Array, leaf: Array) -> Array:
        is_shared = len(leaf) < len(is_active)
        return new_leaf if is_shared else tree_where(is_active, new_leaf, leaf)

    def apply_em_map(point: Array, dataset: Dataset, constraints: ModelConstraints) -> Array:
        current = decode(point)
        statistics, _ = run_e_step(current, dataset, jnp.full((), jnp.inf, point.dtype))
        new_model = run_m_step(current, statistics, dataset, constraints)
        new_model = jax.tree.map(keep_inactive, new_model, model)
        return mask_inactive(units * coordinates.encode(new_model))

    fixed_point = mask_inactive(units * origin)
    _, data_tangent = jax.jvp(
        functools.partial(apply_em_map, fixed_point), (dataset, constraints), tangents[1:3]
    )
    _, apply_jacobian = jax.linearize(
        lambda point: apply_em_map(point, dataset, constraints), fixed_point
    )
    synchronize = dataset.source.average_over_shards  # type: ignore[union-attr]
    tangent = lax.custom_linear_solve(
        lambda vector: vector - apply_jacobian(synchronize(vector)), data_tangent, _solve, _solve
    )
    return model, jax.jvp(decode, (fixed_point,), (scale * synchronize(tangent),))[1]


class _SolverState(NamedTuple):
    solution: Array
    residual: Array
    directions: Array
    """The latest search directions, in a ring buffer."""
    images: Array
    """Their products with the matrix, which are orthonormal."""
    num_iterations: Array


def _solve(matvec: Callable[[Array], Array], right_hand_side: Array) -> Array:
    """Solve a linear system by generalized conjugate residuals, or return NaN on failure.

    This compiles `matvec` once. With `jax.scipy.sparse.linalg.gmres` and a residual check it is
    compiled four times, and a gradient takes 40 to 90% longer to compile.
    """
    shape, magnitude = right_hand_side.shape, jnp.abs(right_hand_side).max()
    target = (right_hand_side / jnp.where(magnitude > 0, magnitude, 1)).ravel()
    tolerance = jnp.finfo(target.dtype).eps ** 0.6 * jnp.linalg.norm(target)

    def should_continue(state: _SolverState) -> Array:
        is_inaccurate = jnp.linalg.norm(state.residual) > tolerance
        return is_inaccurate & (state.num_iterations < MAX_ITERATIONS)

    def iterate(state: _SolverState) -> _SolverState:
        image = matvec(state.residual.reshape(shape)).ravel()
        projections = state.images @ image
        direction = state.residual - projections @ state.directions
        image -= projections @ state.images
        direction, image = direction / jnp.linalg.norm(image), image / jnp.linalg.norm(image)
        step_length, index = state.residual @ image, state.num_iterations % NUM_DIRECTIONS
        return _SolverState(
            solution=state.solution + step_length * direction,
            residual=state.residual - step_length * image,
            directions=state.directions.at[index].set(direction),
            images=state.images.at[index].set(image),
            num_iterations=state.num_iterations + 1,
        )

    zeros = jnp.zeros((NUM_DIRECTIONS, len(target)), target.dtype)
    state = _SolverState(zeros[0], target, zeros, zeros, jnp.zeros((), int))
    state = lax.while_loop(should_continue, iterate, state)
    has_converged = jnp.linalg.norm(state.residual) <= tolerance
    return jnp.where(has_converged, magnitude * state.solution, jnp.nan).reshape(shape)
