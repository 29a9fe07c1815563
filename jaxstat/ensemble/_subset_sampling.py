"""Sampling of subsets on many chains, by weighted tempered Gibbs (Zanella and Roberts, 2019).

Each step flips one column, chosen by its conditional odds, and importance weights correct for the
choice. So even an essential column is sometimes removed, and a near duplicate can replace it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.execution import Executor, derive_item_keys, map_items
from jaxstat._core.numerics import variates
from jaxstat.ensemble._g_prior import GPriorProblem, PosteriorMoments, SubsetPosterior
from jaxstat.ensemble._sweep_operator import SweptSubset, solve_subset

# The steps between direct solutions. It is odd, as each step changes the parity of the subset size.
STEPS_PER_ROUND = 31
# The total flip rate of the improbable columns, relative to that of one probable column.
EXPLORATION_RATE = 5


class SamplerConfig(NamedTuple):
    num_chains: int
    num_steps: int
    capacity: int
    """The maximum number of columns in a subset."""
    num_top: int


class _Trace(NamedTuple):
    """The subset before each step, and the column that the step flips."""

    flipped_columns: Array
    log_weights: Array
    importance_weights: Array
    hashes: Array
    subset_sizes: Array


class _StepSums(NamedTuple):
    """Importance-weighted sums of the `PosteriorMoments` that every step estimates."""

    inclusion: Array
    first_moment: Array
    second_moment_diagonal: Array
    noise_variance: Array


class _ChainState(NamedTuple):
    slots: Array
    step_sums: _StepSums
    second_moment_sum: Array
    """Over the first step of each round, as one term costs more than a step."""
    second_moment_weight: Array


def sample_subsets(
    key: Array, problem: GPriorProblem, config: SamplerConfig, executor: Executor
) -> tuple[SubsetPosterior, Array]:
    """Return the posterior, and whether `config.capacity` restricted any chain."""
    num_chains, capacity, num_columns = config.num_chains, config.capacity, problem.num_columns
    chain_values = (num_columns + 8 * capacity + 4 * STEPS_PER_ROUND) * num_columns
    # Half of the chains start from a large subset, as some columns matter only jointly.
    chain_moments, traces = map_items(
        lambda chain: _run_chain(problem, config, *chain),
        (derive_item_keys(key, num_chains), jnp.arange(num_chains) % 2 > 0),
        executor,
        item_bytes=chain_values * problem.correlations.dtype.itemsize,
    )
    top_masks, top_probabilities = _find_top_subsets(traces, num_columns, config.num_top)
    posterior = SubsetPosterior(
        moments=jax.tree.map(lambda values: values.mean(0), chain_moments),
        inclusion_error=chain_moments.inclusion.std(0, ddof=1) / num_chains**0.5,
        top_masks=top_masks,
        top_probabilities=top_probabilities,
    )
    can_grow = capacity < jnp.minimum(num_columns, problem.max_subset_size)
    return posterior, (traces.subset_sizes.max() == capacity) & can_grow


def _run_chain(
    problem: GPriorProblem, config: SamplerConfig, key: Array, has_large_initial_subset: Array
) -> tuple[PosteriorMoments, _Trace]:
    """Return the moments and the trace, in which only the flips include the warmup.

    The importance weights of the trace are normalized, and its sizes reduced to their maximum.
    """
    num_columns, dtype = problem.num_columns, problem.correlations.dtype
    num_rounds = -(-config.num_steps // STEPS_PER_ROUND)
    num_warmup_rounds = num_rounds // 5 + 4 * config.capacity // STEPS_PER_ROUND

    def run_round(state: _ChainState, round_index: Array) -> tuple[_ChainState, _Trace]:
        uniforms = jax.random.uniform(
            jax.random.fold_in(key, round_index), (STEPS_PER_ROUND,), dtype
        )
        step_indices = round_index * STEPS_PER_ROUND + jnp.arange(STEPS_PER_ROUND)
        must_add = has_large_initial_subset & (step_indices < config.capacity)
        subset = solve_subset(problem, state.slots)
        final_subset, outputs = lax.scan(
            lambda subset, inputs: _run_step(problem, subset, *inputs), subset, (uniforms, must_add)
        )
        terms, trace = outputs
        is_retained = round_index >= num_warmup_rounds
        sums = jax.tree.map(lambda old, new: old + is_retained * new.sum(0), state.step_sums, terms)
        weight = is_retained * trace.importance_weights[0]
        second_moment = subset.add_second_moment(problem, state.second_moment_sum, weight)
        total_weight = state.second_moment_weight + weight
        return _ChainState(final_subset.slots, sums, second_moment, total_weight), trace

    zeros, zero = jnp.zeros(num_columns, dtype), jnp.zeros((), dtype)
    empty_slots = jnp.full(config.capacity, num_columns + 1)
    initial = _ChainState(
        empty_slots, _StepSums(zeros, zeros, zeros, zero), jnp.outer(zeros, zeros), zero
    )
    final, trace = lax.scan(run_round, initial, jnp.arange(num_warmup_rounds + num_rounds))
    retained = jax.tree.map(lambda values: values[num_warmup_rounds:].ravel(), trace)
    total_weight = retained.importance_weights.sum()
    moments = PosteriorMoments(
        second_moment=final.second_moment_sum / final.second_moment_weight,
        **{name: sums / total_weight for name, sums in final.step_sums._asdict().items()},
    )
    return moments, retained._replace(
        flipped_columns=trace.flipped_columns.ravel(),
        importance_weights=retained.importance_weights / total_weight,
        subset_sizes=retained.subset_sizes.max(),
    )


def _run_step(
    problem: GPriorProblem, subset: SweptSubset, uniform: Array, must_add: Array
) -> tuple[SweptSubset, tuple[_StepSums, _Trace]]:
    (log_weight, log_odds), is_included = subset.compute_log_odds(problem), subset.is_included
    can_flip, odds = log_odds > -jnp.inf, jnp.exp(jnp.minimum(log_odds, 60))
    conditional_inclusion = jnp.where(is_included, 1, odds) / (1 + odds)
    rates = (conditional_inclusion + EXPLORATION_RATE / problem.num_columns) * (1 + odds)
    rates, can_add = jnp.where(can_flip, rates, 0), can_flip & ~is_included
    column = _sample_column(jnp.where(must_add & can_add.any(), can_add, rates), uniform)

    importance_weight, noise = 1 / rates.sum(), problem.compute_noise_variance(subset.rss)
    coefficients = subset.coefficients
    variances = jnp.where(is_included, -noise * subset.diagonal[:-1], 0)
    squares = problem.shrinkage * coefficients**2 + variances
    terms = _StepSums(conditional_inclusion, coefficients, squares, noise)
    terms = jax.tree.map(lambda values: importance_weight * values, terms)
    column_hashes = np.random.default_rng(0).integers(2**32, size=len(rates), dtype=np.uint32)
    subset_hash = (jnp.asarray(column_hashes) * is_included).sum(dtype=np.uint32)
    trace = _Trace(column, log_weight, importance_weight, subset_hash, is_included.sum())
    return subset.flip_column(problem, column), (terms, trace)


def _sample_column(rates: Array, uniform: Array) -> Array:
    # Rounding error in the prefix sums must not select a column of rate zero.
    column = variates.sample_categorical(rates, uniform)
    return jnp.where(rates[column] > 0, column, rates.argmax())


def _find_top_subsets(traces: _Trace, num_columns: int, num_top: int) -> tuple[Array, Array]:
    """Return the masks and probabilities of the most probable subsets that were visited.

    Their total probability is estimated from the visits, and divided by their exact weights.
    """
    flips, visit_weights = traces.flipped_columns, traces.importance_weights / len(traces.hashes)
    num_warmup_steps = flips.shape[1] - traces.log_weights.shape[1]

    def pop_maximum(log_weights: Array, _: None) -> tuple[Array, tuple[Array, Array, Array]]:
        chain, step = jnp.unravel_index(log_weights.argmax(), log_weights.shape)
        log_weight = log_weights[chain, step]
        is_same_subset = (traces.hashes == traces.hashes[chain, step]) & (log_weight > -jnp.inf)
        is_earlier = jnp.arange(flips.shape[1]) < num_warmup_steps + step
        mask = jnp.zeros(num_columns, int).at[flips[chain]].add(is_earlier) % 2 > 0
        frequency = jnp.where(is_same_subset, visit_weights, 0).sum()
        return jnp.where(is_same_subset, -jnp.inf, log_weights), (mask, log_weight, frequency)

    _, (masks, log_weights, frequencies) = lax.scan(pop_maximum, traces.log_weights, length=num_top)
    return masks, frequencies.sum() * jax.nn.softmax(log_weights)
