"""Detection of chains that stay far from the others. Rank R-hat misses a few among many."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxstat._core.tracing import get_array_namespace
from jaxstat._core.types import HostOrDeviceArray

# Each chain is read at up to this many evenly spaced draws, in windows of consecutive ones.
SUBSAMPLE_LENGTH, WINDOW_LENGTH = 32, 4
# The subsample is shortened to at most this many draws over all chains.
MAX_SUBSAMPLE_SIZE = 2**17
# Medians are estimated from at least this many values.
MIN_MEDIAN_SAMPLE_SIZE = 128
# The probability of a false positive for one scalar, if its tails are of Pareto type.
FALSE_POSITIVE_RATE = 1e-4
# Lower bounds on the extreme value index, which is 1 for Cauchy tails: for a complete chain, and
# for one window, which a visit to a rare mode may fill.
MIN_CHAIN_TAIL_INDEX, MIN_WINDOW_TAIL_INDEX = 0.5, 0.75


class OutlierTest(NamedTuple):
    """Both fields are `(chain, scalar)`."""

    separation: HostOrDeviceArray
    """The distance from the median that a chain keeps throughout one window, in units of the
    median chain's maximum distance."""
    is_significant: HostOrDeviceArray


def subsample_draws(draws: HostOrDeviceArray) -> HostOrDeviceArray:
    """Return the evenly spaced draws that `detect_outlying_chains` reads, ending with the last."""
    num_chains, num_draws = draws.shape[:2]
    length = min(num_draws, SUBSAMPLE_LENGTH, max(MAX_SUBSAMPLE_SIZE // num_chains, WINDOW_LENGTH))
    length -= length % min(length, WINDOW_LENGTH)
    stride = num_draws // length
    return draws[:, num_draws - 1 - (length - 1) * stride :: stride]


@np.errstate(all="ignore")
def detect_outlying_chains(draws: Float[HostOrDeviceArray, "chains draws scalars"]) -> OutlierTest:
    """Test whether each chain's separation from the others exceeds what their tails explain."""
    xp, (num_chains, num_draws, num_scalars) = get_array_namespace(draws), draws.shape
    # NumPy reduces quickly only over a leading axis of contiguous memory.
    draws = draws.swapaxes(0, 1).copy()
    distances = xp.abs(draws - _estimate_median(draws)[None, None])
    median_distance = _estimate_median(distances)
    median_maximum, upper_quartile, upper_decile = _select_quantiles(
        distances.max(0), 0.5, 0.75, 0.9
    )
    # A Pareto quantile is proportional to the tail probability to the power of -tail_index.
    tail_index = xp.log(upper_decile / upper_quartile) / math.log(0.25 / 0.1)
    # A discrete scalar that is constant in most chains has no scale.
    scale = xp.where(median_maximum > 0, median_maximum, np.inf)[None]

    def exceeds_threshold(minima: HostOrDeviceArray, min_tail_index: float) -> HostOrDeviceArray:
        # A window of m independent draws stays beyond the median distance with probability 2**-m.
        probability = (minima > median_distance[None, None]).mean((0, 1), dtype=draws.dtype)
        num_independent = xp.maximum(-xp.log2(probability), 1)
        exponent = xp.fmax(tail_index, min_tail_index) / num_independent
        threshold = (len(minima) * num_chains / FALSE_POSITIVE_RATE) ** exponent
        return minima.max(0) / scale > threshold[None]

    windows = distances.reshape(-1, min(num_draws, WINDOW_LENGTH), num_chains, num_scalars)
    window_minima = windows.min(1)
    is_significant = exceeds_threshold(window_minima, MIN_WINDOW_TAIL_INDEX)
    if len(window_minima) > 1:
        is_significant |= exceeds_threshold(
            window_minima.min(0, keepdims=True), MIN_CHAIN_TAIL_INDEX
        )
    return OutlierTest(window_minima.max(0) / scale, is_significant)


def _estimate_median(
    values: Float[HostOrDeviceArray, "draws chains scalars"],
) -> Float[HostOrDeviceArray, " scalars"]:
    """Return each scalar's median over all chains and a subset of the draws."""
    stride = max(1, math.prod(values.shape[:2]) // MIN_MEDIAN_SAMPLE_SIZE)
    return _select_quantiles(values[::-stride].reshape(-1, values.shape[2]), 0.5)[0]


def _select_quantiles(values: HostOrDeviceArray, *probabilities: float) -> list[HostOrDeviceArray]:
    """Return order statistics along the first axis. They round down, to exclude the maximum."""
    sorted_values = get_array_namespace(values).sort(values, axis=0)
    return [sorted_values[int(probability * (len(values) - 1))] for probability in probabilities]
