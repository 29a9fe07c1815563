"""The data sets that several benchmarks share."""

from typing import NamedTuple

import numpy as np


class MixtureParameters(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray


def make_clusters(
    num_rows: int, dim: int, num_components: int, separation: float = 1
) -> tuple[np.ndarray, MixtureParameters]:
    """Return rows from unit Gaussians with equal weights, and a start near the true parameters.

    The means are 4 * `separation` apart if `dim` is 1, and otherwise about 11 * `separation`.
    """
    rng = np.random.default_rng(1)
    if dim == 1:
        means = 4 * (np.arange(num_components)[:, None] - (num_components - 1) / 2)
    else:
        means = rng.normal(0, 8 / np.sqrt(dim), (num_components, dim))
    means = separation * means
    x = means[rng.integers(num_components, size=num_rows)] + rng.normal(size=(num_rows, dim))
    start = MixtureParameters(
        weights=np.full(num_components, 1 / num_components, np.float32),
        means=(means + 0.3 * rng.normal(size=means.shape)).astype(np.float32),
        covariances=np.tile(np.eye(dim, dtype=np.float32), (num_components, 1, 1)),
    )
    return x.astype(np.float32), start


def insert_missing_values(x: np.ndarray, fraction: float) -> np.ndarray:
    """Replace `fraction` of the values with NaN, completely at random."""
    return np.where(np.random.default_rng(2).random(x.shape) < fraction, np.float32(np.nan), x)


def make_sine_data(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    """Return uniform columns on the last axis, and a noisy sum of their sines."""
    rng = np.random.default_rng(1)
    x = rng.random(shape)
    signal = np.sin(2 * np.pi * x * np.linspace(1, 2, shape[-1])).sum(-1)
    return x, signal + 0.3 * rng.normal(size=shape[:-1])


def make_friedman_data(num_rows: int, dim: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Friedman's first regression problem, whose mean response is about 14."""
    rng = np.random.default_rng(seed)
    x = rng.random((num_rows, dim), np.float32)
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2
    y += 10 * x[:, 3] + 5 * x[:, 4] + rng.normal(size=num_rows)
    return x, y
