"""Tests that compare a sampler's draws with reference draws, both `(chain, draw, quantity)`."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from jaxstat._core.numerics.sorting import compute_doubled_ranks

# The family-wise probability that two correct samplers are reported to disagree.
FALSE_POSITIVE_RATE = 0.001
# The probability with which the test detects the shift that it reports as detectable.
TEST_POWER = 0.9
# Standard errors come from the variance of chain means. Fewer chains are split into batches.
MIN_BATCHES = 16
# The change in a normal variable's mean relative rank, per standard deviation of shift.
RANK_SLOPE = 1 / math.sqrt(4 * math.pi)
# Under Cauchy tails, k chains exceed all other draws by a factor r with probability r**-k. These
# are the minimum factors for one chain and for several.
MIN_SINGLE_CHAIN_RATIO, MIN_MULTIPLE_CHAIN_RATIO = 1e4, 1e2

Draws = Float[np.ndarray, "chains draws quantities"]
ReferenceDraws = Float[np.ndarray, "reference_chains reference_draws quantities"]


class RankTest(NamedTuple):
    """The fields of `CrossCheck` with the same names."""

    scores: np.ndarray
    limit: float
    detectable_shift: float

    @property
    def is_significant(self) -> bool:
        return bool((np.abs(self.scores) > self.limit).any())


class _BatchMeansEstimate(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    """Of `mean`."""
    dof: int


def compare_ranks(draws: Draws, reference: ReferenceDraws) -> RankTest:
    """Compute Welch's statistic on the pooled ranks, and on their distance from the median rank.

    Ranks are bounded, so heavy tails and rare modes cannot dominate the standard errors.
    """
    pooled = np.concatenate([array.reshape(-1, array.shape[-1]) for array in (draws, reference)])
    doubled_ranks = np.stack([compute_doubled_ranks(column) for column in pooled.T], 1)
    ranks = (doubled_ranks - 1) / (2 * len(pooled))
    statistics, reference_statistics = np.split(
        np.stack([ranks, np.abs(2 * ranks - 1)], 1), [math.prod(draws.shape[:2])]
    )
    first = _estimate_by_batch_means(statistics, len(draws))
    second = _estimate_by_batch_means(reference_statistics, len(reference))
    # A mode with less mass than 1 / num_chains may have no reference chain, which shifts a mean
    # rank by up to half that mass without raising its variance. That counts as 3 standard errors.
    variance = first.variance + second.variance + (1 / (6 * len(reference))) ** 2
    inverse_dof = (first.variance**2 / first.dof + second.variance**2 / second.dof) / variance**2
    dof = 1 / max(np.nan_to_num(inverse_dof).max(), 1e-6)
    scores = (first.mean - second.mean) / np.sqrt(variance)
    scores[:, np.isnan(pooled).any(0)] = np.nan
    limit = -float(special.stdtrit(dof, FALSE_POSITIVE_RATE / (2 * scores.size)))
    shift = (limit + special.ndtri(TEST_POWER)) * np.sqrt(variance[0].max()) / RANK_SLOPE
    return RankTest(scores, limit, float(shift))


def _estimate_by_batch_means(values: np.ndarray, num_chains: int) -> _BatchMeansEstimate:
    """`values` has the draws of all chains on its first axis, chain after chain."""
    num_batches = num_chains * -(-MIN_BATCHES // num_chains)
    means = np.stack([batch.mean(0) for batch in np.array_split(values, num_batches)])
    return _BatchMeansEstimate(means.mean(0), means.var(0, ddof=1) / num_batches, num_batches - 1)


def find_extreme_chains(
    draws: Draws, reference: ReferenceDraws
) -> Bool[np.ndarray, "chains quantities"]:
    """Return whether a chain has a draw far beyond those of the other chains and of `reference`.

    A few such draws hardly change the ranks, but dominate the mean.
    """
    median = np.median(reference, (0, 1))
    distances = np.abs(draws - median).max(1)
    reference_distance = np.abs(reference - median).max((0, 1))
    sorted_distances = np.sort(distances, 0)
    next_smaller = np.concatenate([reference_distance[None], sorted_distances[:-1]])
    min_ratios = np.append(
        np.full(len(draws) - 1, MIN_MULTIPLE_CHAIN_RATIO), MIN_SINGLE_CHAIN_RATIO
    )
    thresholds = min_ratios[:, None] * np.maximum(next_smaller, reference_distance)
    is_separated = (sorted_distances > thresholds) & (reference_distance > 0)
    return distances >= np.where(is_separated, sorted_distances, np.inf).min(0)
