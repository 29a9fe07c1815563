"""The running means and variances of each chain's two halves, for runs with `num_stored`."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxstat._core.pytree import pytree
from jaxstat._core.tracing import get_array_namespace, get_float_dtype
from jaxstat._core.types import HostOrDeviceArray


@pytree
class OnlineMoments:
    """The moments of one variable, in float64 on the host."""

    counts: HostOrDeviceArray
    """`(2,)`: the number of draws so far in each half."""
    means: HostOrDeviceArray
    """`(2, chain, ...)`."""
    sums_of_squares: HostOrDeviceArray
    """About `means`."""
    num_finite: HostOrDeviceArray
    """`(chain,)`: the number of draws before the first that is NaN or infinite."""

    @classmethod
    def empty_like(cls, draws: HostOrDeviceArray) -> "OnlineMoments":
        """Return the moments of no draws, for a variable shaped like `draws`."""
        shape = 2, len(draws), *draws.shape[2:]
        return cls(np.zeros(2), np.zeros(shape), np.zeros(shape), np.zeros(len(draws)))

    def update(self, draws: HostOrDeviceArray, split_index: int) -> "OnlineMoments":
        """Add `draws[:, :split_index]` to the first half, and the other draws to the second."""
        moments = self._update_half(0, draws[:, :split_index]) if split_index > 0 else self
        if split_index < draws.shape[1]:
            moments = moments._update_half(1, draws[:, split_index:])
        return moments

    @np.errstate(invalid="ignore", over="ignore")
    def _update_half(self, half: int, draws: HostOrDeviceArray) -> "OnlineMoments":
        """Apply the pairwise update of Chan, Golub and LeVeque (1979)."""
        is_on_device = isinstance(draws, jax.Array)
        scaled = _compute_on_device(draws) if is_on_device else _compute_scaled_moments(draws)
        origin, scale, mean, variance = (np.asarray(array, np.float64) for array in scaled)
        counts, means, sums_of_squares, num_finite = map(np.array, jax.tree.leaves(self))
        num_new, num_previous = draws.shape[1], counts[half]
        num_new_finite = (
            num_new if np.isfinite(mean).all() else count_finite_draws(np.asarray(draws))
        )
        num_finite += np.where(num_finite == counts.sum(), num_new_finite, 0)
        difference = origin + scale * mean - means[half]
        counts[half] += num_new
        means[half] += difference * (num_new / counts[half])
        sums_of_squares[half] += num_new * (
            scale**2 * variance + difference**2 * (num_previous / counts[half])
        )
        return OnlineMoments(counts, means, sums_of_squares, num_finite)

    @np.errstate(all="ignore")
    def compute_columns(self, num_superchains: int | None) -> dict[str, np.ndarray]:
        """Return the columns of the summary table, with one entry per scalar."""
        counts, num_chains = np.asarray(self.counts)[:, None, None], len(self.num_finite)
        means = np.reshape(self.means, (2, num_chains, -1))
        sums_of_squares = np.reshape(self.sums_of_squares, means.shape)
        num_scalars, total_draws = means.shape[2], counts.sum() * num_chains
        # Relative to one chain's mean, a constant has a variance of exactly 0.
        origin = means[0, 0]
        means = means - origin
        chain_means = (counts * means).sum(0) / counts.sum()
        mean = chain_means.mean(0)
        total_sum_of_squares = (sums_of_squares + counts * (means - mean) ** 2).sum((0, 1))
        std = np.sqrt(total_sum_of_squares / (total_draws - 1))
        # Chains with different starts are independent, whatever their autocorrelation.
        start_means = chain_means.reshape(num_superchains or num_chains, -1, num_scalars).mean(1)
        standard_error = start_means.std(0, ddof=1) / np.sqrt(len(start_means))
        within = (sums_of_squares / (counts - 1)).mean((0, 1))
        between = means.reshape(-1, num_scalars).var(0, ddof=1)
        columns = {
            "mean": origin + mean,
            "sd": std,
            "mcse_mean": standard_error,
            "ess_mean": np.where(std == 0, total_draws, (std / standard_error) ** 2),
            "r_hat": np.where(std == 0, 1, np.sqrt(between / within + 1 - 1 / counts.mean())),
        }
        if num_superchains is not None:
            groups = means.reshape(2 * num_superchains, -1, num_scalars)
            within += groups.var(1, ddof=1).mean(0) if groups.shape[1] > 1 else 0
            nested_rhat = np.sqrt(1 + groups.mean(1).var(0, ddof=1) / within)
            columns["nested_r_hat"] = np.where(std == 0, 1, nested_rhat)
        return columns


class OnlineSummary(NamedTuple):
    """All that a run retains of the draws that it does not store."""

    reference: PyTree
    """The result of `Run._compute_reference` on the first segment."""
    moments: dict[str, OnlineMoments]


def compute_online_columns(
    moments: Mapping[str, OnlineMoments], names: Iterable[str], num_superchains: int | None
) -> dict[str, np.ndarray]:
    """Return the columns of the summary table for all scalars of the variables `names`."""
    tables = [moments[name].compute_columns(num_superchains) for name in names]
    return {column: np.concatenate([table[column] for table in tables]) for column in tables[0]}


def count_finite_draws(draws: np.ndarray) -> np.ndarray:
    """Return the number of each chain's draws before its first that is NaN or infinite."""
    is_finite = np.isfinite(draws).all(tuple(range(2, draws.ndim)))
    return np.where(is_finite.all(1), draws.shape[1], is_finite.argmin(1))


class _ScaledMoments(NamedTuple):
    """Each chain's moments of `(draws - origin) / scale`, which float32 represents accurately."""

    origin: HostOrDeviceArray
    scale: HostOrDeviceArray
    mean: HostOrDeviceArray
    variance: HostOrDeviceArray


def _compute_scaled_moments(draws: HostOrDeviceArray) -> _ScaledMoments:
    xp, centered = get_array_namespace(draws), draws - draws[:, :1]
    scale = xp.abs(centered).max(1, keepdims=True)
    scaled = centered / xp.where(scale > 0, scale, 1)
    return _ScaledMoments(draws[:, 0], scale[:, 0], scaled.mean(1), scaled.var(1))


@jax.jit
def _compute_on_device(draws: jax.Array) -> _ScaledMoments:
    return _compute_scaled_moments(draws.astype(get_float_dtype()))
