"""Zellner's g-prior on the subsets of a regression's standardized columns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import betaln

from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.execution import RowPartition, reduce_rows
from jaxstat._core.numerics import lapack
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree
from jaxstat.learners._whitening import ROUNDING_ERROR_FACTOR, compute_column_moments

BLOCK_SIZE = 4096


@pytree
class CorrelationFactor:
    """A square root of the correlation matrix, for columns that are nearly collinear."""

    triangular: Array
    """R, where RᵀR is the correlation matrix."""
    rounding_errors: Array
    """`(P + 1,)`: of each standardized column."""
    rotation: Array
    """`(P, P)`: the principal axes of the columns, as rows."""


@pytree
class GPriorProblem:
    """The sufficient statistics and priors of the posterior over subsets.

    In the methods, `rss` is a subset's residual sum of squares divided by that of y, or 1 - R².
    """

    correlations: Array
    """`(P + 1, P + 1)`: of the P columns and then y, as are `means` and `stds`."""
    means: Array
    stds: Array
    total_weight: Array
    max_subset_size: Array
    """The maximum rank of the centered rows."""
    g: Array
    log_priors: Array
    """The log prior probability of one subset, indexed by its size."""
    factor: CorrelationFactor | None

    @property
    def num_columns(self) -> int:
        return len(self.correlations) - 1

    @property
    def shrinkage(self) -> Array:
        """The posterior mean of a subset's coefficients divided by their least-squares values."""
        return self.g / (1 + self.g)

    @property
    def min_pivot(self) -> float:
        """A column is linearly dependent on others that leave less of its variance than this."""
        eps = float(jnp.finfo(self.correlations.dtype).eps)
        return eps ** (2 / 3) if self.factor is None else 0.0

    def compute_log_weight(self, subset_size: Array, rss: Array) -> Array:
        """Return the log prior plus the log Bayes factor against the empty subset."""
        fit_term = (self.total_weight - 1) * jnp.log(self._compute_penalized_rss(rss))
        return self.log_priors[subset_size] - (subset_size * jnp.log1p(self.g) + fit_term) / 2

    def compute_noise_variance(self, rss: Array) -> Array:
        """Return the posterior mean of the noise variance divided by the sum of squares of y."""
        return self._compute_penalized_rss(rss) / (self.total_weight - 3)

    def _compute_penalized_rss(self, rss: Array) -> Array:
        return (1 + self.g * jnp.maximum(rss, 0)) / (1 + self.g)


class PosteriorMoments(NamedTuple):
    """Posterior means over subsets, where b is a subset's least-squares coefficients."""

    inclusion: Array
    first_moment: Array
    """Of b."""
    second_moment: Array
    """Of shrinkage b bᵀ + σ² (XᵀX)⁻¹; in the basis `CorrelationFactor.rotation` if there is one."""
    second_moment_diagonal: Array
    """Its diagonal in the basis of the columns."""
    noise_variance: Array


class SubsetPosterior(NamedTuple):
    """The result of enumeration or sampling."""

    moments: PosteriorMoments
    inclusion_error: Array
    top_masks: Array
    """The most probable subsets, in descending order."""
    top_probabilities: Array


@jax.jit(static_argnames="is_collinear")
@jax.default_matmul_precision("highest")
def build_problem(
    x: Array, y: Array, weights: Array, g: Array | None, model_prior: Array, is_collinear: bool
) -> GPriorProblem:
    """Reduce `(N, P)` rows and `(1, N)` responses to their sufficient statistics.

    Args:
        model_prior: the inclusion probability, or the two parameters of its beta prior.
    """
    columns = DoubleWord(jnp.concatenate([x.T, y]), None)
    total_weight, num_columns, dtype = weights.sum(), x.shape[1], columns.high.dtype
    means, stds, _ = compute_column_moments(columns, weights)
    divisors = jnp.where(stds > 0, stds, jnp.inf)
    masked_columns, _, _ = compute_origin_and_range(columns, weights)
    standardized, fractions = (
        (masked_columns - means[:, None]) / divisors[:, None],
        weights / total_weight,
    )

    def compute_gram(_: Array, block: Array, block_weights: Array) -> Array:
        return (block * block_weights[None]) @ block.T

    source = RowPartition(standardized, weights=fractions)
    correlations = reduce_rows(compute_gram, source, min(BLOCK_SIZE, len(weights))).rounded()
    factor = None
    if is_collinear:
        weighted_rows = (standardized * jnp.sqrt(fractions)[None]).T
        triangular = lapack.compute_qr_factor(
            jnp.pad(weighted_rows, ((0, num_columns + 1), (0, 0)))
        )
        errors = jnp.finfo(dtype).eps * (ROUNDING_ERROR_FACTOR + jnp.abs(means.high) / divisors)
        _, _, rotation = lapack.svd(triangular[:, :-1])
        factor = CorrelationFactor(triangular, errors, rotation)
    return GPriorProblem(
        correlations=correlations,
        means=means.rounded(),
        stds=stds,
        total_weight=total_weight,
        max_subset_size=lax.stop_gradient((weights > 0).sum() - 1),
        g=total_weight if g is None else g,
        log_priors=_compute_log_priors(model_prior, jnp.arange(num_columns + 1, dtype=dtype)),
        factor=factor,
    )


def _compute_log_priors(model_prior: Array, subset_sizes: Array) -> Array:
    num_columns = len(subset_sizes) - 1
    if model_prior.ndim:
        a, b = model_prior
        return betaln(a + subset_sizes, b + num_columns - subset_sizes) - betaln(a, b)
    num_excluded = num_columns - subset_sizes
    return subset_sizes * jnp.log(model_prior) + num_excluded * jnp.log1p(-model_prior)
