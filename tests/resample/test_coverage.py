"""Simulation studies of bootstrap intervals, whose cost is arithmetic rather than compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose
from scipy import signal, stats

from jaxstat import resample as rs

pytestmark = pytest.mark.optimized


def test_bca_interval_covers_a_skewed_mean_and_balances_its_tails():
    num_samples, num_rows = 2000, 60
    samples = np.random.default_rng(0).exponential(size=(num_samples, num_rows))
    run_all = jax.jit(jax.vmap(lambda key, x: rs.bootstrap(key, jnp.mean, x, num_resamples=600)))
    result = run_all(jax.random.split(key(0), num_samples), samples)
    (lower, upper), (_, basic_upper) = (
        jax.device_get(result.interval(0.9, method)) for method in ("bca", "basic")
    )
    # Four standard errors, plus the undercoverage of order 1 / N of every bootstrap interval.
    tolerance = 4 * np.sqrt(0.09 / num_samples) + 1 / num_rows
    assert abs(np.mean((lower < 1) & (upper > 1)) - 0.9) < tolerance
    assert np.mean(upper < 1) < np.mean(basic_upper < 1) - 0.015


def test_only_the_block_bootstrap_covers_an_autoregression():
    num_series, num_rows, coefficient, block_length = 400, 2000, 0.6, 50
    noise = np.random.default_rng(0).normal(size=(num_series, num_rows + 100))
    series = signal.lfilter([1], [1, -coefficient], noise)[:, 100:]

    def compute_mean_and_autocorrelation(x):
        centered = x - x.mean()
        return jnp.stack([x.mean(), (centered[1:] * centered[:-1]).sum() / (centered**2).sum()])

    def run_study(scheme):
        def evaluate_series(key_and_series):
            key, x = key_and_series
            result = rs.bootstrap(
                key, compute_mean_and_autocorrelation, x, num_resamples=200, scheme=scheme
            )
            lower, upper = result.interval(0.9, "percentile")
            return (lower[0] < 0) & (upper[0] > 0), result.standard_error[1], result.bias[1]

        keys = jax.random.split(key(0), num_series)
        return np.mean(jax.lax.map(evaluate_series, (keys, series)), 1)

    coverage, standard_error, bias = run_study(rs.Block(block_length))
    assert_allclose(coverage, 0.9, atol=4 * np.sqrt(0.09 / num_series))
    assert run_study(rs.Bootstrap())[0] < 0.7
    # Bartlett's formula; and Kendall's bias, plus that of one broken pair per block.
    assert_allclose(standard_error, np.sqrt((1 - coefficient**2) / num_rows), rtol=0.05)
    assert_allclose(bias, -(1 + 4 * coefficient) / num_rows - coefficient / block_length, rtol=0.1)


@pytest.mark.parametrize("weighted", [False, True])
def test_jackknife_of_many_sorted_rows_deletes_random_groups(weighted):
    # R2.
    x, batch_sizes = np.sort(np.random.default_rng(0).lognormal(0, 2.5, 100_000)), []

    def compute_mean(x, weights=None):
        mean = jnp.average(x, weights=weights)
        jax.debug.callback(lambda value: batch_sizes.append(value.size), mean)
        return mean

    result = rs.bootstrap(key(0), compute_mean, x, num_resamples=800, weighted=weighted)
    jax.effects_barrier()
    assert sum(batch_sizes) < 1.5 * 800
    assert_allclose(result.acceleration, stats.skew(x) / (6 * np.sqrt(len(x))), atol=4 * 0.4 / 80)
