"""Evaluation of the B-spline functions that are nonzero at each x, by de Boor's recursion."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int


class LocalBasis(NamedTuple):
    """The `degree + 1` consecutive basis functions that are nonzero at each x."""

    first_index: Int[Array, " rows"]
    values: list[Float[Array, " rows"]]


def _find_intervals(knots: Array, x: Array) -> Array:
    """Return the number of knots at or below each x. Unrolled, the search is one GPU kernel."""
    search = functools.partial(jnp.searchsorted, side="right")
    return lax.platform_dependent(
        knots, x, cpu=search, default=functools.partial(search, method="scan_unrolled")
    )


def evaluate_local_basis(
    knots: Float[Array, " knots"], degree: int, x: Float[Array, " rows"], derivative: int
) -> LocalBasis:
    """Return the nonzero functions, or their derivatives. They extrapolate linearly."""
    num_basis = len(knots) - degree - 1
    lower, upper = knots[degree], knots[num_basis]
    # Not jnp.clip, whose gradient at the bounds is 1/2.
    clipped = jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))
    interior_knots = knots[degree + 1 : num_basis]
    first_index = jnp.zeros(len(x), int)
    if len(interior_knots):
        # The upper bound belongs to the last interval of nonzero length.
        first_index = jnp.minimum(
            _find_intervals(interior_knots, clipped), (interior_knots < upper).sum()
        )
    local_knots = [knots[first_index + 1 + j] for j in range(2 * degree)]

    def run_recursion(order: int) -> list[Array]:
        values = [jnp.ones_like(x) * (order <= degree)]
        for level in range(1, degree + 1):
            carry, next_values = jnp.zeros_like(x), []
            for j, value in enumerate(values):
                left, right = local_knots[degree + j - level], local_knots[degree + j]
                # The last `order` levels differentiate instead of interpolating.
                left_weight, right_weight = (
                    (-level, level) if level > degree - order else (right - clipped, clipped - left)
                )
                next_values.append(carry + left_weight * (value / (right - left)))
                carry = right_weight * (value / (right - left))
            values = [*next_values, carry]
        return values

    values, excess = run_recursion(derivative), x - clipped
    if derivative == 0:
        slopes = run_recursion(1)
        values = [value + excess * slope for value, slope in zip(values, slopes, strict=True)]
    elif derivative > 1:
        is_extrapolated = jnp.abs(excess) > 4 * jnp.finfo(x.dtype).eps * (upper - lower)
        values = [jnp.where(is_extrapolated, 0, value) for value in values]
    return LocalBasis(first_index, values)


def densify_design(
    local_bases: Sequence[LocalBasis], sizes: Sequence[int]
) -> Float[Array, "functions rows"]:
    """Return the transposed design matrix of bases that have `sizes` functions, concatenated."""
    blocks = []
    for (first_index, values), num_basis in zip(local_bases, sizes, strict=True):
        offsets = jnp.arange(num_basis)[:, None] - first_index[None]
        diagonals = [jnp.where(offsets == j, value[None], 0) for j, value in enumerate(values)]
        blocks.append(functools.reduce(jnp.add, diagonals))
    return jnp.concatenate(blocks)


def multiply_design(
    local_bases: Sequence[LocalBasis],
    sizes: Sequence[int],
    coefficients: Float[Array, " functions"],
) -> Float[Array, " rows"]:
    """Return `coefficients @ densify_design(local_bases, sizes)`, from the nonzero entries."""
    terms, start = [], 0
    for (first_index, values), num_basis in zip(local_bases, sizes, strict=True):
        terms += [coefficients[start + first_index + j] * value for j, value in enumerate(values)]
        start += num_basis
    return functools.reduce(jnp.add, terms)
