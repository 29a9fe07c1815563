"""The regression on one subset of the columns, and its update when one column enters or leaves.

The state is the correlation matrix after the sweep operator (Goodnight, 1979) has been applied to
the included columns. Only the entries that the next update uses are stored.
"""

import jax.numpy as jnp
from jax import Array

from jaxstat._core.numerics import lapack
from jaxstat._core.pytree import pytree
from jaxstat.ensemble._g_prior import CorrelationFactor, GPriorProblem


def _take_or_zero(values: Array, slots: Array, axis: int = 0) -> Array:
    return jnp.take(values, slots, axis, mode="fill", fill_value=0)


@pytree
class SweptSubset:
    """A subset of the P columns, with its entries of the swept `(P + 1, P + 1)` matrix."""

    slots: Array
    """The indices of the included columns. An empty slot contains P + 1."""
    rows: Array
    """Their rows: minus (XᵀX)⁻¹, and the other columns' regression coefficients on them."""
    diagonal: Array
    response_row: Array

    @property
    def is_included(self) -> Array:
        # An included column has minus its variance inflation factor, which is at least 1.
        return self.diagonal[:-1] < -0.5

    @property
    def rss(self) -> Array:
        return self.diagonal[-1]

    @property
    def coefficients(self) -> Array:
        """The least-squares coefficients, with zeros for the excluded columns."""
        return jnp.where(self.is_included, self.response_row[:-1], 0)

    def compute_log_odds(self, problem: GPriorProblem) -> tuple[Array, Array]:
        """Return this subset's log weight, and the log odds of flipping each column."""
        is_included, pivots = self.is_included, self.diagonal[:-1]
        subset_size = is_included.sum()
        has_capacity = subset_size < jnp.minimum(len(self.slots), problem.max_subset_size)
        can_flip = is_included | has_capacity & (pivots > problem.min_pivot)
        flipped_rss = self.rss - self.response_row[:-1] ** 2 / jnp.where(can_flip, pivots, 1)
        log_weight = problem.compute_log_weight(subset_size, self.rss)
        flipped_sizes = subset_size + jnp.where(is_included, -1, can_flip)
        flipped_log_weights = problem.compute_log_weight(flipped_sizes, flipped_rss)
        return log_weight, jnp.where(can_flip, flipped_log_weights - log_weight, -jnp.inf)

    def add_second_moment(self, problem: GPriorProblem, total: Array, weight: Array) -> Array:
        """Add this subset's weighted term of `PosteriorMoments.second_moment` to `total`."""
        coefficients, inverse_gram = self.rows[:, -1], -_take_or_zero(self.rows, self.slots, axis=1)
        covariance = problem.compute_noise_variance(self.rss) * inverse_gram
        term = weight * (problem.shrinkage * jnp.outer(coefficients, coefficients) + covariance)
        return total.at[self.slots[:, None], self.slots[None]].add(term, mode="drop")

    def flip_column(self, problem: GPriorProblem, j: Array) -> "SweptSubset":
        """Include column `j` if it is excluded, and vice versa."""
        pivot, (slot, slots) = self.diagonal[j], self._update_slots(j)
        is_removal, correlations = pivot < 0, problem.correlations[j]
        partial = correlations - _take_or_zero(correlations, self.slots) @ self.rows
        partial = partial.at[self.slots].set(self.rows[:, j], mode="drop")
        column = jnp.where(is_removal, self.rows[slot], partial)
        is_pivot = jnp.arange(len(column)) == j
        # Except for the pivot's own entry, the sweep is a rank-one update with this vector.
        column = jnp.where(is_pivot, pivot - jnp.sign(pivot), column)
        ratios = column / pivot
        rows = self.rows - jnp.outer(_take_or_zero(column, self.slots), ratios)
        return SweptSubset(
            slots=slots,
            rows=rows.at[slot].set(jnp.where(is_removal, 0, ratios)),
            diagonal=jnp.where(is_pivot, -1 / pivot, self.diagonal - column * ratios),
            response_row=jnp.where(
                is_pivot, column[-1] / jnp.abs(pivot), self.response_row - column[-1] * ratios
            ),
        )

    def _update_slots(self, j: Array) -> tuple[Array, Array]:
        """Return the slot that column `j` leaves or enters, and all the slots after that."""
        is_removal, empty = self.diagonal[j] < 0, len(self.diagonal)
        slot = (self.slots == jnp.where(is_removal, j, empty)).argmax()
        return slot, self.slots.at[slot].set(jnp.where(is_removal, empty, j))


@pytree
class _CollinearSubset(SweptSubset):
    """A subset that is solved again at each flip. Its `rows` are a square root of (XᵀX)⁻¹."""

    def add_second_moment(self, problem: GPriorProblem, total: Array, weight: Array) -> Array:
        assert problem.factor is not None
        rotation = problem.factor.rotation
        coefficients = rotation @ self.coefficients
        inverse_factor = _take_or_zero(rotation, self.slots, axis=1) @ self.rows
        covariance = problem.compute_noise_variance(self.rss) * inverse_factor @ inverse_factor.T
        return total + weight * (
            problem.shrinkage * jnp.outer(coefficients, coefficients) + covariance
        )

    def flip_column(self, problem: GPriorProblem, j: Array) -> SweptSubset:
        _, slots = self._update_slots(j)
        return solve_subset(problem, slots)


def solve_subset(problem: GPriorProblem, slots: Array) -> SweptSubset:
    """Sweep on the columns in `slots` directly, without the rounding errors of many updates."""
    if problem.factor is not None:
        return _solve_collinear_subset(problem.factor, slots)
    correlations, is_empty = problem.correlations, slots > problem.num_columns
    included_rows = _take_or_zero(correlations, slots)
    inverse_gram = lapack.inv(_take_or_zero(included_rows, slots, axis=1) + jnp.diag(is_empty))
    rows = inverse_gram @ included_rows
    diagonal = jnp.diagonal(correlations) - (included_rows * rows).sum(0)
    response_row = correlations[-1] - included_rows[:, -1] @ rows
    return SweptSubset(
        slots=slots,
        rows=rows.at[:, slots].set(jnp.where(is_empty[:, None], 0, -inverse_gram), mode="drop"),
        diagonal=diagonal.at[slots].set(-jnp.diagonal(inverse_gram), mode="drop"),
        response_row=response_row.at[slots].set(rows[:, -1], mode="drop"),
    )


def _solve_collinear_subset(factor: CorrelationFactor, slots: Array) -> _CollinearSubset:
    """Use a QR factorization. The diagonal is zero for a column that depends on the subset."""
    columns, errors = factor.triangular, factor.rounding_errors
    dim, is_empty = len(columns), slots >= len(columns)
    included_columns = _take_or_zero(columns, slots, axis=1)
    basis, triangular = lapack.qr(jnp.concatenate([included_columns, jnp.diag(is_empty)]))
    inverse_factor = lapack.solve_triangular(triangular, jnp.eye(len(slots))) * ~is_empty[:, None]
    projections = basis[:dim].T @ columns
    coefficients, residuals = inverse_factor @ projections, columns - basis[:dim] @ projections
    squared_norms = (residuals**2).sum(0)
    squared_errors = errors**2 + _take_or_zero(errors, slots) ** 2 @ coefficients**2
    diagonal = jnp.where(squared_norms > squared_errors, squared_norms, 0)
    return _CollinearSubset(
        slots=slots,
        rows=inverse_factor,
        diagonal=diagonal.at[slots].set(-(inverse_factor**2).sum(1), mode="drop"),
        response_row=(residuals[:, -1] @ residuals).at[slots].set(coefficients[:, -1], mode="drop"),
    )
