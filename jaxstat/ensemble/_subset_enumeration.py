"""The exact posterior over all subsets, at a cost per subset that is independent of their size.

Including a column leaves the partial correlations of the later ones, so the subsets form a binary
tree of shrinking matrices (Furnival, 1971). No coefficients are solved for. The derivative of a
subset's residual sum of squares with respect to the correlations is [b, -1][b, -1]ᵀ, and that of
its log determinant is (XᵀX)⁻¹, so one backward pass through the tree gives their posterior means.

The correlations square the condition number. Nearly collinear columns, such as start and end times,
are therefore orthogonalized instead, at a higher cost per subset.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.execution import Executor, map_items
from jaxstat.ensemble._g_prior import (
    CorrelationFactor,
    GPriorProblem,
    PosteriorMoments,
    SubsetPosterior,
)

# A subtree has all subsets of up to this many last columns, for one choice of the columns before.
MAX_SUBTREE_DEPTH = 9


class _Subtree(NamedTuple):
    rss: Array
    has_full_rank: Array
    sum_moments: Callable[[Array, Array], tuple[Array, Array, Array]]
    """Maps the subsets' weights and noise variances to the sums of the coefficients' moments."""


class _SubtreeSummary(NamedTuple):
    log_scale: Array
    """The log of the factor by which `total_weight` and `moment_sums` have been divided."""
    total_weight: Array
    moment_sums: PosteriorMoments
    top_log_weights: Array
    top_bitmasks: Array


def enumerate_subsets(problem: GPriorProblem, num_top: int, executor: Executor) -> SubsetPosterior:
    """Sum over all subsets, and keep the `num_top` most probable."""
    num_columns, dtype = problem.num_columns, problem.correlations.dtype
    depth = min(MAX_SUBTREE_DEPTH, num_columns)
    prefix_length = num_columns - depth
    suffix_bits = (jnp.arange(2**depth)[None] >> jnp.arange(depth)[:, None]) & 1

    def summarize_subtree(prefix: Array) -> _SubtreeSummary:
        prefix_bits = (prefix >> jnp.arange(prefix_length)) & 1
        if problem.factor is None:
            subtree = _expand_by_elimination(problem, prefix_bits > 0)
        else:
            subtree = _expand_by_orthogonalization(
                problem.factor, prefix_bits > 0, problem.shrinkage
            )
        subset_sizes = prefix_bits.sum() + suffix_bits.sum(0)
        is_valid = subtree.has_full_rank & (subset_sizes <= problem.max_subset_size)
        log_weights = problem.compute_log_weight(subset_sizes, subtree.rss)
        log_weights = jnp.where(is_valid, log_weights, -jnp.inf)
        log_scale = lax.stop_gradient(jnp.maximum(log_weights.max(), jnp.finfo(dtype).min))
        weights, noise = (
            jnp.exp(log_weights - log_scale),
            problem.compute_noise_variance(subtree.rss),
        )
        total_weight = weights.sum()
        inclusion = jnp.concatenate(
            [prefix_bits * total_weight, suffix_bits.astype(dtype) @ weights]
        )
        sums = PosteriorMoments(inclusion, *subtree.sum_moments(weights, noise), weights @ noise)
        top_suffixes = _find_top_indices(log_weights, num_top)
        top_bitmasks = prefix + (top_suffixes << prefix_length)
        return _SubtreeSummary(
            log_scale, total_weight, sums, log_weights[top_suffixes], top_bitmasks
        )

    values_per_subset = 64 if problem.factor is None else 32 * (num_columns + 1)
    subtree_bytes = values_per_subset * 2**depth * dtype.itemsize
    summaries = map_items(
        summarize_subtree, jnp.arange(2**prefix_length), executor, item_bytes=subtree_bytes
    )
    log_scale = summaries.log_scale.max()
    scales = jnp.exp(summaries.log_scale - log_scale)
    normalizer = scales @ summaries.total_weight
    moments = jax.tree.map(
        lambda sums: jnp.tensordot(scales / normalizer, sums, 1), summaries.moment_sums
    )
    log_weights, bitmasks = summaries.top_log_weights.ravel(), summaries.top_bitmasks.ravel()
    top_indices = _find_top_indices(log_weights, num_top)
    return SubsetPosterior(
        moments=moments,
        inclusion_error=jnp.zeros_like(moments.inclusion),
        top_masks=(bitmasks[top_indices, None] >> jnp.arange(num_columns)[None]) & 1 > 0,
        top_probabilities=jnp.exp(log_weights[top_indices] - log_scale) / normalizer,
    )


def _find_top_indices(log_weights: Array, num_top: int) -> Array:
    # On a CPU, top_k is fast only for float32.
    shifted = lax.stop_gradient(log_weights - jnp.nan_to_num(log_weights.max())).astype(np.float32)
    _, indices = lax.top_k(shifted, min(num_top, len(log_weights)))
    return indices


def _expand_by_elimination(problem: GPriorProblem, prefix_mask: Array) -> _Subtree:
    """Run Gaussian elimination for every subset that begins with `prefix_mask`."""
    eliminate = functools.partial(
        _eliminate_columns, prefix_mask=prefix_mask, min_pivot=problem.min_pivot
    )
    outputs, pull_back, has_full_rank = jax.vjp(eliminate, problem.correlations, has_aux=True)
    rss, _ = outputs

    def sum_moments(weights: Array, noise_variances: Array) -> tuple[Array, Array, Array]:
        (moments,) = pull_back((problem.shrinkage * weights, weights * noise_variances))
        moments = (moments + moments.T) / 2
        return -moments[-1, :-1] / problem.shrinkage, moments[:-1, :-1], jnp.diag(moments)[:-1]

    return _Subtree(rss, has_full_rank, sum_moments)


class _EliminationState(NamedTuple):
    matrix: Array
    log_determinants: Array
    has_full_rank: Array


def _eliminate_columns(
    correlations: Array, prefix_mask: Array, min_pivot: float
) -> tuple[tuple[Array, Array], Array]:
    """Return `((rss, log_determinants), has_full_rank)`, with one entry per subset."""

    def eliminate_if_included(
        state: _EliminationState, column: tuple[Array, Array]
    ) -> tuple[_EliminationState, None]:
        matrix, (j, is_included) = state.matrix, column
        is_independent = matrix[j, j] > min_pivot
        is_eliminated = is_included & is_independent
        pivot = jnp.where(is_eliminated, matrix[j, j], 1)
        matrix -= jnp.outer(jnp.where(is_eliminated, matrix[:, j], 0), matrix[j] / pivot)
        has_full_rank = state.has_full_rank & (is_independent | ~is_included)
        return _EliminationState(
            matrix, state.log_determinants + jnp.log(pivot), has_full_rank
        ), None

    prefix_length = len(prefix_mask)
    initial = _EliminationState(correlations, jnp.zeros(1, correlations.dtype), jnp.ones(1, bool))
    (matrix, log_determinants, has_full_rank), _ = lax.scan(
        eliminate_if_included, initial, (jnp.arange(prefix_length), prefix_mask)
    )
    # Each level doubles the last axis: the subsets without the next column, then those with it.
    matrices = matrix[prefix_length:, prefix_length:, None]
    while len(matrices) > 1:
        is_independent = matrices[0, 0] > min_pivot
        excluded, column = matrices[1:, 1:], matrices[1:, 0]
        pivots = jnp.where(is_independent, matrices[0, 0], 1)
        included = excluded - column[:, None] * (column / pivots[None])[None]
        matrices = jnp.concatenate([excluded, included], 2)
        log_determinants = jnp.concatenate([log_determinants, log_determinants + jnp.log(pivots)])
        has_full_rank = jnp.concatenate([has_full_rank, has_full_rank & is_independent])
    return (matrices[0, 0], log_determinants), has_full_rank


def _expand_by_orthogonalization(
    factor: CorrelationFactor, prefix_mask: Array, shrinkage: Array
) -> _Subtree:
    """Run modified Gram-Schmidt for every subset that begins with `prefix_mask`.

    Each vector has `dim` coordinates, followed by its coefficients on the original columns.
    """
    dim, prefix_length = len(factor.triangular), len(prefix_mask)

    def normalize(vectors: Array) -> tuple[Array, Array]:
        squared_norms = (vectors[:dim] ** 2).sum(0)
        squared_errors = ((factor.rounding_errors[:, None] * vectors[dim:]) ** 2).sum(0)
        is_independent = squared_norms > squared_errors
        return vectors * jnp.where(is_independent, lax.rsqrt(squared_norms), 0)[
            None
        ], is_independent

    def project_if_included(vectors: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        unit_vector, is_independent = normalize(vectors[:, j, None])
        unit_vector *= prefix_mask[j]
        residuals = vectors - unit_vector @ (unit_vector[:dim].T @ vectors[:dim])
        return residuals, (unit_vector[dim:-1, 0], is_independent[0] | ~prefix_mask[j])

    vectors = jnp.concatenate([factor.triangular, jnp.eye(dim)])
    prefix_basis, has_full_rank = jnp.zeros((0, dim - 1)), jnp.ones(1, bool)
    if prefix_length:
        vectors, outputs = lax.scan(project_if_included, vectors, jnp.arange(prefix_length))
        prefix_basis, is_valid = outputs
        has_full_rank &= is_valid.all()
    vectors, level_bases = vectors[:, prefix_length:, None], []
    while vectors.shape[1] > 1:
        (unit_vectors, is_independent), excluded = normalize(vectors[:, 0]), vectors[:, 1:]
        projections = (unit_vectors[:dim, None] * excluded[:dim]).sum(0)
        included = excluded - unit_vectors[:, None] * projections[None]
        vectors = jnp.concatenate([excluded, included], 2)
        has_full_rank = jnp.concatenate([has_full_rank, has_full_rank & is_independent])
        level_bases.append(unit_vectors[dim:-1])
    coefficients = -vectors[dim:-1, 0]

    def sum_moments(weights: Array, noise_variances: Array) -> tuple[Array, Array, Array]:
        # (XᵀX)⁻¹ is the sum of the outer products of the unit vectors on the path to a subset.
        variances = weights * noise_variances
        level_weights = [
            variances.reshape(-1, 2, basis.shape[1])[:, 1].sum(0) for basis in level_bases
        ]
        prefix_weights = jnp.full(prefix_length, variances.sum())
        term_weights = jnp.concatenate([shrinkage * weights, prefix_weights, *level_weights])
        terms = jnp.concatenate([coefficients, prefix_basis.T, *level_bases], 1)
        rotated_terms = factor.rotation @ terms
        second_moment = (rotated_terms * term_weights[None]) @ rotated_terms.T
        return coefficients @ weights, second_moment, terms**2 @ term_weights

    return _Subtree((vectors[:dim, 0] ** 2).sum(0), has_full_rank, sum_moments)
