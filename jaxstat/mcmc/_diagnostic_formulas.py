"""R-hat, ESS and MCSE of one scalar, on NumPy or JAX arrays.

They follow Vehtari et al. (2021) as ArviZ implements it; nested R-hat follows Margossian et al.
(2024). Here a constant has R-hat 1 and the ESS of independent draws.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
import scipy.special
from jaxtyping import Float, Int, Shaped

from jaxstat._core.numerics.sorting import compute_doubled_ranks, sort, sort_and_rank
from jaxstat._core.tracing import get_array_namespace
from jaxstat._core.types import HostOrDeviceArray

Draws = Float[HostOrDeviceArray, "chains draws"]
Scalar = HostOrDeviceArray | np.floating

MIN_DRAWS = 4
# With fewer chains than this, the method of batch means divides each into several batches.
MIN_BATCHES = 64
# The 95% quantile of the standard normal distribution.
TAIL_NORMAL_SCORE = 1.645


class NormalScores(NamedTuple):
    """The normal scores of the ranks of the draws, and of their distances from the median."""

    bulk: HostOrDeviceArray
    folded: HostOrDeviceArray


def compute_rhat(draws: Draws, num_superchains: int | None = None) -> Scalar:
    """Return the larger of the bulk and the folded split R-hat; with superchains, nested."""
    return _compute_rhat_of_scores(_compute_split_scores(draws), len(draws), num_superchains)


def compute_nested_rhat(draws: Draws, num_superchains: int) -> Scalar:
    """Return the nested R-hat, where consecutive chains form a superchain."""
    xp, (scaled, _) = get_array_namespace(draws), rescale_draws(draws)
    superchains = scaled.reshape(num_superchains, -1, draws.shape[1])
    chain_means = superchains.mean(2)
    within = xp.zeros((), draws.dtype)
    if superchains.shape[1] > 1:
        within += chain_means.var(1, ddof=1).mean()
    if superchains.shape[2] > 1:
        within += superchains.var(2, ddof=1).mean()
    return xp.sqrt(1 + _divide_variances(chain_means.mean(1).var(ddof=1), within))


def compute_bulk_ess(draws: Draws) -> Scalar:
    """Return the effective sample size of the rank-normalized draws."""
    return _compute_ess(_rank_normalize(_split_chains(draws)))


def compute_tail_ess(draws: Draws) -> Scalar:
    """Return the smaller of the effective sample sizes of the 5% and the 95% quantile."""
    sorted_draws = sort(draws)

    def compute_quantile_ess(probability: float) -> Scalar:
        is_below = draws <= sorted_draws[int(probability * (draws.size - 1))]
        return _compute_ess(_split_chains(is_below).astype(draws.dtype))

    xp = get_array_namespace(draws)
    return xp.minimum(compute_quantile_ess(0.05), compute_quantile_ess(0.95))


def compute_min_ess(draws: Draws) -> Scalar:
    """Return the smaller of the bulk and the tail effective sample size."""
    return get_array_namespace(draws).minimum(compute_bulk_ess(draws), compute_tail_ess(draws))


def compute_mean_ess(draws: Draws) -> Scalar:
    """Return the effective sample size of the mean."""
    scaled, _ = rescale_draws(draws)
    return _compute_ess(_split_chains(scaled))


def compute_mcse(draws: Draws) -> Scalar:
    """Return the Monte Carlo standard error of the mean."""
    scaled, scale = rescale_draws(draws)
    return scale * scaled.std(ddof=1) / compute_mean_ess(draws) ** 0.5


def estimate_rhat_and_ess(
    draws: Draws, num_superchains: int | None = None
) -> Float[HostOrDeviceArray, " 2"]:
    """Return `compute_rhat`, and an estimate of `compute_min_ess` by batch means, without FFTs."""
    xp, num_chains = get_array_namespace(draws), len(draws)
    scores = _compute_split_scores(draws)
    unsplit = xp.concatenate(xp.split(scores.bulk, len(scores.bulk) // num_chains), 1)
    series = xp.stack([unsplit, unsplit < -TAIL_NORMAL_SCORE, unsplit > TAIL_NORMAL_SCORE])
    num_draws, batches_per_chain = unsplit.shape[1], -(-MIN_BATCHES // num_chains)
    batch_size = max(num_draws // batches_per_chain, 1)
    batches = series[..., : num_draws // batch_size * batch_size].reshape(3, -1, batch_size)
    variance_ratios = _divide_variances(batches.mean(2).var(1), series.var((1, 2)))
    autocorrelation_time = batch_size * variance_ratios.max()
    rhat = _compute_rhat_of_scores(scores, num_chains, num_superchains)
    return xp.stack([rhat, unsplit.size / xp.maximum(autocorrelation_time, 1)])


def rescale_draws(draws: Draws) -> tuple[Draws, Scalar]:
    """Return the differences from the first draw, divided by the largest one, and that divisor."""
    xp, centered = get_array_namespace(draws), draws - draws.ravel()[0]
    scale = xp.abs(centered).max()
    return centered / xp.where(scale > 0, scale, 1), scale


def interpolate_quantile(
    sorted_values: Float[HostOrDeviceArray, " values"], probability: float
) -> Scalar:
    """Return the linearly interpolated quantile."""
    position = probability * (len(sorted_values) - 1)
    below, above = sorted_values[int(position)], sorted_values[int(np.ceil(position))]
    return below + (above - below) * (position % 1)


@functools.lru_cache(maxsize=1)
def get_normal_score_table(num_values: int, dtype: np.dtype) -> HostOrDeviceArray:
    """Return the normal scores by doubled rank, which all scalars of one call share."""
    return _compute_blom_scores(np.arange(2 * num_values + 1).clip(2), num_values, dtype)


def _compute_blom_scores(
    doubled_ranks: Int[HostOrDeviceArray, "*shape"], num_values: int, dtype: np.dtype
) -> Float[HostOrDeviceArray, "*shape"]:
    """Ranks are counted from the nearer end, so that both tails have full precision."""
    xp, reversed_ranks = get_array_namespace(doubled_ranks), 2 * (num_values + 1) - doubled_ranks
    ranks = xp.minimum(doubled_ranks, reversed_ranks).astype(dtype) / 2
    tail_probabilities = (ranks - 3 / 8) / (num_values + 1 / 4)
    special = scipy.special if xp is np else jax.scipy.special
    return xp.sign(reversed_ranks - doubled_ranks).astype(dtype) * special.ndtri(tail_probabilities)


def _convert_ranks_to_scores(
    doubled_ranks: Int[HostOrDeviceArray, "chains draws"], dtype: np.dtype
) -> Draws:
    if isinstance(doubled_ranks, np.ndarray):
        return get_normal_score_table(doubled_ranks.size, dtype)[doubled_ranks]
    return _compute_blom_scores(doubled_ranks, doubled_ranks.size, dtype)


def _rank_normalize(draws: Draws) -> Draws:
    return _convert_ranks_to_scores(compute_doubled_ranks(draws), draws.dtype)


def _compute_split_scores(draws: Draws) -> NormalScores:
    """Chains with fewer than `MIN_DRAWS` draws are not split."""
    halves = _split_chains(draws) if draws.shape[1] >= MIN_DRAWS else draws
    sorted_draws, doubled_ranks = sort_and_rank(halves)
    low_median, high_median = sorted_draws[(halves.size - 1) // 2], sorted_draws[halves.size // 2]
    # This has the ranks of the distance from the median, and ties the two middle values exactly.
    folded = get_array_namespace(draws).maximum(low_median - halves, halves - high_median)
    return NormalScores(
        _convert_ranks_to_scores(doubled_ranks, draws.dtype), _rank_normalize(folded)
    )


def _split_chains(
    draws: Shaped[HostOrDeviceArray, "chains draws"],
) -> Shaped[HostOrDeviceArray, "2*chains draws//2"]:
    half_length = draws.shape[1] // 2
    return get_array_namespace(draws).concatenate([draws[:, :half_length], draws[:, -half_length:]])


def _divide_variances(between: Scalar, within: Scalar) -> Scalar:
    """Return `between / within`, which is infinite for constant chains that differ."""
    xp = get_array_namespace(within)
    return xp.where(
        within > 0, between / xp.where(within > 0, within, 1), xp.where(between > 0, xp.inf, 0)
    )


def _compute_rhat_of_scores(
    scores: NormalScores, num_chains: int, num_superchains: int | None
) -> Scalar:
    xp, (num_split_chains, num_draws) = get_array_namespace(scores.bulk), scores.bulk.shape

    def compute_plain_rhat(values: HostOrDeviceArray) -> Scalar:
        if num_superchains is not None:
            return compute_nested_rhat(values, num_superchains * num_split_chains // num_chains)
        ratio = _divide_variances(values.mean(1).var(ddof=1), values.var(1, ddof=1).mean())
        return xp.where(xp.ptp(values) > 0, xp.sqrt(ratio + (num_draws - 1) / num_draws), 1)

    return xp.maximum(compute_plain_rhat(scores.bulk), compute_plain_rhat(scores.folded))


def _compute_ess(split_draws: Draws) -> Scalar:
    xp, num_draws = get_array_namespace(split_draws), split_draws.shape[1]
    chain_means = split_draws.mean(1, keepdims=True)
    fft_size = 1 << (2 * num_draws - 1).bit_length()
    spectrum = xp.fft.rfft(split_draws - chain_means, fft_size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(0)
    autocovariances = xp.fft.irfft(power, fft_size)[:num_draws] / num_draws
    pooled = autocovariances[0] + chain_means.var(ddof=1)
    within = autocovariances[0] * num_draws / (num_draws - 1)
    deficits = (within - autocovariances) * (xp.arange(num_draws) > 0)
    autocorrelations = 1 - deficits / xp.where(pooled > 0, pooled, 1)

    # Geyer's initial monotone sequence: sums of pairs of lags, up to the first non-positive one.
    pair_sums = autocorrelations[: num_draws // 2 * 2].reshape(-1, 2).sum(1)
    indices = xp.arange(len(pair_sums))
    cutoff = xp.argmax((pair_sums <= 0) | (2 * indices + 1 >= num_draws - 3))
    has_last_term = (autocorrelations[2 * cutoff] > 0) | (pair_sums[cutoff] >= 0)
    last_term = xp.where(has_last_term, autocorrelations[2 * cutoff], 0)
    monotone_sums = np.minimum.accumulate(pair_sums) if xp is np else jax.lax.cummin(pair_sums)
    autocorrelation_time = 2 * xp.where(indices < cutoff, monotone_sums, 0).sum() + last_term - 1
    autocorrelation_time = xp.maximum(autocorrelation_time, float(1 / np.log10(split_draws.size)))
    return split_draws.size / xp.where(xp.ptp(split_draws) > 0, autocorrelation_time, 1)
