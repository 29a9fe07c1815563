"""The combination of columns with minimum norm among those whose weights sum to one.

Stacking by squared error is one such problem, and stacking by log score is a sequence of them. The
method is Lawson and Hanson's active set, which terminates at the optimum, with exact zeros.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxstat._core.numerics import lapack
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.pytree import pytree, replace
from jaxstat.conjugate._least_squares import keep_tangent_only

# The assumed relative error of a column, in machine epsilons. A ridge of this size resolves ties.
ROUNDING_ERROR_FACTOR = 16
# A column enters only if its orthogonal component exceeds this fraction of the minimum free norm.
MIN_ORTHOGONAL_NORM = 3e-5
# Most distinct columns already differ within this many rows.
NUM_SCREENING_ROWS = 64


@pytree
class ActiveSet:
    """The least-squares problem in which only the free columns have weight."""

    is_free: Array
    directions: Array
    """As columns: each moves weight from the free column of minimum norm to another free one."""
    triangular_factor: Array
    """R in the QR factorization of the columns times `directions`."""
    weights: Array
    """The solution, ignoring bounds."""
    orthogonal_components: Array
    """The component of each column that the free columns do not span."""

    def attach_implicit_gradient(
        self, optimum: Array, compute_gradient: Callable[[Array, Array], Array]
    ) -> Array:
        """Return `optimum` with its first two derivatives, by the implicit function theorem.

        Args:
            compute_gradient: `(weights, directions) ->` the objective's directional derivatives.
                Its Hessian along `directions` must be RᵀR.
        """
        weights, factor = optimum, self.triangular_factor
        for _ in range(2):  # Each Newton step makes one more order exact.
            gradient = compute_gradient(weights, self.directions)
            step = lapack.solve_triangular(
                factor, lapack.solve_triangular(factor, gradient, trans="T")
            )
            weights = optimum + keep_tangent_only(weights - self.directions @ step)
        return weights


def solve_active_set(
    columns: Float[Array, "rows columns"], is_free: Bool[Array, " columns"]
) -> ActiveSet:
    """Minimize the norm over the weights of the free columns, subject only to their sum."""
    norms, identity = jnp.linalg.norm(columns, axis=0), jnp.eye(len(is_free), dtype=columns.dtype)
    pivot = jnp.where(is_free, norms, jnp.inf).argmin()
    has_direction = is_free.at[pivot].set(False)
    directions = jnp.where(has_direction[None], identity - identity[pivot][:, None], 0)
    finfo = jnp.finfo(columns.dtype)
    ridge = jnp.where(has_direction, ROUNDING_ERROR_FACTOR * finfo.eps * norms + finfo.tiny**0.5, 1)
    orthonormal, factor = lapack.qr(jnp.concatenate([columns @ directions, jnp.diag(ridge)]))
    basis, differences = orthonormal[: len(columns)], columns - columns[:, pivot, None]
    coordinates = lapack.solve_triangular(factor, columns[:, pivot] @ basis)
    weights = identity[pivot] - directions @ coordinates
    orthogonal_components = differences - basis @ (basis.T @ differences)
    return ActiveSet(is_free, directions, factor, weights, orthogonal_components)


class _SolverState(NamedTuple):
    weights: Array
    is_free: Array
    active_set: ActiveSet
    has_changed: Array
    iteration: Array | int


def solve_simplex_least_squares(
    columns: Float[Array, "rows columns"],
    is_nonnegative: Bool[Array, " columns"],
    is_allowed: Bool[Array, " columns"],
) -> ActiveSet:
    """Return the active set of the optimum, with the optimal `weights` and no derivatives.

    Args:
        is_nonnegative: the weights that have the lower bound 0.
        is_allowed: the weights that may be nonzero.
    """
    columns = lapack.compute_qr_factor(lax.stop_gradient(columns))
    num_columns, tolerance = len(is_allowed), ROUNDING_ERROR_FACTOR * jnp.finfo(columns.dtype).eps
    norms, indices = jnp.linalg.norm(columns, axis=0), jnp.arange(num_columns)

    def run_iteration(state: _SolverState) -> _SolverState:
        # Move toward the solution for the free columns, until a weight reaches its bound.
        weights, is_free = state.weights, state.is_free
        active_set = solve_active_set(columns, is_free)
        target = active_set.weights
        is_blocking = is_free & is_nonnegative & (target <= 0)
        max_steps = jnp.where(is_blocking, jnp.nan_to_num(weights / (weights - target)), jnp.inf)
        step = jnp.minimum(max_steps.min(), 1)
        weights = jnp.where(max_steps <= step, 0, weights + step * (target - weights))

        # If none does, free the column whose gradient is largest relative to its rounding error.
        residuals, components = columns @ weights, active_set.orthogonal_components
        component_norms = jnp.linalg.norm(components, axis=0)
        min_norms = (
            MIN_ORTHOGONAL_NORM * norms.min(where=is_free, initial=jnp.inf) + tolerance * norms
        )
        gains = -(residuals @ components) / (
            tolerance * component_norms * (jnp.abs(weights) @ norms)
        )
        gains = jnp.where(is_nonnegative, gains, jnp.abs(gains))
        is_candidate = is_allowed & ~is_free & (component_norms > min_norms)
        gains = jnp.where(is_candidate, jnp.nan_to_num(gains), 0)
        adds_column = ~is_blocking.any() & (gains.max() > 1)
        is_free = jnp.where(
            adds_column,
            is_free | (indices == gains.argmax()),
            is_free & (~is_nonnegative | (weights > 0)),
        )
        has_changed = adds_column | is_blocking.any()
        return _SolverState(weights, is_free, active_set, has_changed, state.iteration + 1)

    is_free = indices == jnp.where(is_allowed, norms, jnp.inf).argmin()
    zeros = jnp.zeros((num_columns, num_columns), columns.dtype)
    placeholder = ActiveSet(is_free, zeros, zeros, zeros[0], jnp.zeros_like(columns))
    initial = _SolverState(is_free.astype(columns.dtype), is_free, placeholder, jnp.array(True), 0)
    # At the optimum, rounding error can make a column enter and leave indefinitely.
    max_iterations = 8 * num_columns + 16
    final = lax.while_loop(
        lambda state: state.has_changed & (state.iteration < max_iterations), run_iteration, initial
    )
    return replace(final.active_set, weights=final.weights)


class DuplicateColumns(NamedTuple):
    is_first: Array
    """Whether each column differs from all earlier ones."""
    averaging_matrix: Array
    """It divides the weight of each such column equally among its duplicates."""


def find_duplicate_columns(values: Float[Array, "rows columns"]) -> DuplicateColumns:
    """Find the columns that are exactly equal."""
    values, identity = lax.stop_gradient(values), jnp.eye(values.shape[1], dtype=bool)

    def compare_columns(rows: Array) -> Array:
        # A sequential map keeps the memory linear in the number of columns.
        return lax.map(lambda column: (rows == column[:, None]).all(0), rows.T) | identity

    are_distinct = reduce_all_over_vmap(compare_columns(values[:NUM_SCREENING_ROWS]) == identity)
    is_equal = lax.cond(are_distinct, lambda _: identity, compare_columns, values)
    return DuplicateColumns(
        is_equal.argmax(0) == jnp.arange(len(is_equal)),
        is_equal / is_equal.sum(0, keepdims=True, dtype=values.dtype),
    )
