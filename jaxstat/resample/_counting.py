"""Conversions between row indices and counts, and draws from rows that have several copies."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Integer

from jaxstat._core.numerics import variates
from jaxstat._core.numerics.compiler_workarounds import reduce_all_over_vmap
from jaxstat._core.tracing import get_float_dtype


def count_occurrences(
    indices: Int[Array, " draws"], num_rows: int, num_draws: Array | int | None = None
) -> Float[Array, " rows"]:
    """Return how often each row occurs among the first `num_draws` of `indices`."""
    dtype = get_float_dtype()
    increments = 1 if num_draws is None else (jnp.arange(len(indices)) < num_draws).astype(dtype)
    counts = jnp.zeros(num_rows, dtype)
    return counts.at[indices].add(increments, mode="promise_in_bounds", wrap_negative_indices=False)


def find_eligible_rows(copies: Int[Array, " rows"]) -> tuple[Int[Array, " rows"], Array]:
    """Return the indices of the rows that have copies, padded with zeros, and their number."""
    return jnp.flatnonzero(copies, size=len(copies)), (copies > 0).sum()


class _ReplacementState(NamedTuple):
    num_drawn: Array
    counts: Array


def sample_with_replacement(
    key: Array, copies: Int[Array, " rows"], strata_bounds: Array | None = None
) -> Float[Array, " rows"]:
    """Replace every copy of a row by a uniform draw from all copies, and return the row counts.

    Args:
        strata_bounds: if given, each copy is drawn from its own stratum, where stratum `s` is the
            rows `strata_bounds[s]:strata_bounds[s + 1]`.
    """
    num_rows, cumulative_copies = len(copies), jnp.cumsum(copies)

    def sample_batch(state: _ReplacementState) -> _ReplacementState:
        start, stop = jnp.zeros_like(state.num_drawn), cumulative_copies[-1]
        if strata_bounds is not None:
            edges = jnp.pad(cumulative_copies, (1, 0))[strata_bounds]
            strata = jnp.searchsorted(edges[1:-1], state.num_drawn + jnp.arange(num_rows), "right")
            start, stop = edges[strata], edges[strata + 1]
        batch_key = jax.random.fold_in(key, state.num_drawn)
        copy_indices = start + variates.sample_integers(batch_key, num_rows, stop - start)
        indices = jnp.searchsorted(cumulative_copies[:-1], copy_indices, "right")
        num_drawn = state.num_drawn + num_rows
        counts = count_occurrences(indices, num_rows, cumulative_copies[-1] - state.num_drawn)
        return _ReplacementState(num_drawn, state.counts + counts)

    initial = _ReplacementState(
        jnp.zeros((), cumulative_copies.dtype), jnp.zeros(num_rows, get_float_dtype())
    )
    return lax.while_loop(
        lambda state: state.num_drawn < cumulative_copies[-1], sample_batch, initial
    ).counts


class _HalvingState(NamedTuple):
    iteration: Array | int
    selected: Array
    undecided: Array
    num_remaining: Array


def sample_without_replacement(
    key: Array,
    population: Integer[Array, " size"],
    num_draws: Array,
    sample_half: Callable[[Array, Array], Array],
    count_items: Callable[[Array], Array],
) -> Integer[Array, " size"]:
    """Select `num_draws` items uniformly by repeated random halving, which needs no sort.

    Args:
        population: a set of items, as counts or as bit masks. The result has the same encoding.
        sample_half: `(key, items) -> subset` that keeps each item with probability 1/2.
        count_items: the number of items in a set.
    """

    def halve(state: _HalvingState) -> _HalvingState:
        half = sample_half(jax.random.fold_in(key, state.iteration), state.undecided)
        # Either this half is selected entirely, or the other half is rejected entirely.
        is_selected = count_items(half) <= state.num_remaining
        return _HalvingState(
            state.iteration + 1,
            state.selected + is_selected * half,
            jnp.where(is_selected, state.undecided - half, half),
            state.num_remaining - is_selected * count_items(half),
        )

    initial = _HalvingState(0, jnp.zeros_like(population), population, num_draws.astype(int))
    return lax.while_loop(
        lambda state: ~reduce_all_over_vmap(state.num_remaining <= 0), halve, initial
    ).selected
