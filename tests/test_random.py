import jax
import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxstat import random
from jaxstat._core.numerics import variates

pytestmark = pytest.mark.optimized

NUM_DRAWS = 200_000
SHAPES = [0.001, 0.01, 0.1, 0.5, 0.999, 1, 1.5, 4, 30, 1e3, 1e4, 1e5, 1e6, 1e7]
# With Bonferroni's correction, the file's tests together have a level of 0.01.
SIGNIFICANCE_LEVEL = 1e-4


@pytest.mark.parametrize("a", SHAPES)
def test_gamma_has_its_distribution(a):
    log_draws = np.asarray(random.log_gamma(key(0), a, NUM_DRAWS), float)
    assert np.isfinite(log_draws).all()
    assert abs(log_draws.mean() - special.digamma(a)) < 4 * np.sqrt(
        special.polygamma(1, a) / NUM_DRAWS
    )
    if a < 1e6:
        assert stats.kstest(log_draws, stats.loggamma(a).cdf).pvalue > SIGNIFICANCE_LEVEL
    if a >= 0.1:
        draws = np.asarray(random.gamma(key(1), a, NUM_DRAWS), float)
        assert stats.kstest(draws, stats.gamma(a).cdf).pvalue > SIGNIFICANCE_LEVEL
        assert abs(draws.var() / a - 1) < 4 * np.sqrt((2 + 6 / a) / NUM_DRAWS)


@pytest.mark.parametrize("a", [0.01, 1.5])
def test_gamma_gradients_are_unbiased(a):
    derivatives = np.asarray(
        jax.jvp(lambda a: random.log_gamma(key(0), a, NUM_DRAWS), (a,), (1.0,))[1]
    )
    assert abs(derivatives.mean() - special.polygamma(1, a)) < 4 * derivatives.std() / np.sqrt(
        NUM_DRAWS
    )


def test_dirichlet_has_beta_marginals_and_is_normalized_for_tiny_concentrations():
    draws = np.asarray(random.dirichlet(key(0), [0.5, 2, 7], NUM_DRAWS))
    assert stats.kstest(draws[:, 1], stats.beta(2, 7.5).cdf).pvalue > SIGNIFICANCE_LEVEL
    assert_allclose(random.dirichlet(key(0), np.full((1000, 3), 1e-4)).sum(1), 1, rtol=1e-6)


@pytest.mark.parametrize("num_categories", [1, 5, 100])
def test_categorical_has_its_probabilities(num_categories):
    probabilities = np.r_[0, np.random.default_rng(0).dirichlet(np.full(num_categories, 5)), 0]
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities) + 1e9
    counts = np.bincount(
        random.categorical(key(0), logits, shape=NUM_DRAWS), minlength=num_categories + 2
    )
    assert (
        np.abs(counts - NUM_DRAWS * probabilities)
        <= 4.5 * np.sqrt(NUM_DRAWS * probabilities * (1 - probabilities))
    ).all()


def test_categorical_follows_its_axis():
    assert random.categorical(key(0), 100 * np.eye(3)[:, [2, 0]], axis=0).tolist() == [2, 0]


@pytest.mark.parametrize("dim", [1, 3, 6])
def test_inverse_wishart_matches_scipy(dim):
    rng = np.random.default_rng(0)
    scale = np.atleast_2d(np.cov(rng.normal(size=(dim, 2 * dim + 2))))
    actual = np.asarray(random.inverse_wishart(key(0), dim + 1.5, scale, 20_000), float)
    expected = (
        stats.invwishart(dim + 1.5, scale).rvs(20_000, random_state=rng).reshape(actual.shape)
    )
    for feature in (
        lambda m: m[:, 0, 0],
        lambda m: m[:, -1, -1],
        lambda m: m[:, 0, -1],
        np.linalg.det,
    ):
        assert stats.ks_2samp(feature(actual), feature(expected)).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("trials", [0, 1, 6, 1000, 10**7])
def test_multinomial_has_binomial_marginals(trials):
    probabilities = np.float32([0, 0.25, 0.5, 0.25, 0])
    masses = np.tile(probabilities[:, None], (1, 50_000))
    counts = np.asarray(
        jax.jit(variates.multinomial)(key(0), np.full(50_000, trials, np.float32), masses), float
    )
    assert (counts.sum(0) == trials).all()
    assert not counts[[0, -1]].any()
    # A uniform within each step of the distribution function makes the test a continuous one.
    marginal, jitter = stats.binom(trials, 0.5), np.random.default_rng(0).random(50_000)
    assert (
        stats.kstest(marginal.cdf(counts[2]) - jitter * marginal.pmf(counts[2]), "uniform").pvalue
        > SIGNIFICANCE_LEVEL
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.gamma(key(0), [1, 0]), r"a\[1\] is 0.0"),
        (lambda: random.gamma(key(0), [1, 2], (3,)), "batch shape"),
        (lambda: random.gamma(0, 1), "jax.random.key"),
        (lambda: random.dirichlet(key(0), 1), "one entry per category"),
        (lambda: random.categorical(key(0), [0, np.nan]), r"logits\[1\] is nan"),
        (lambda: random.categorical(key(0), [-np.inf, -np.inf]), "at least one category"),
        (lambda: random.inverse_wishart(key(0), 1, np.eye(3)), "above D - 1 = 2"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_gamma_blocks_use_their_shapes_and_distinct_keys():
    a = np.linspace(0.5, 50, 30_001)
    draws = np.asarray(random.gamma(key(0), a), float)
    levels = stats.gamma.cdf(draws, a)
    assert stats.kstest(levels, "uniform").pvalue > SIGNIFICANCE_LEVEL
    spectrum = np.abs(np.fft.rfft(levels - 0.5)) ** 2
    correlations = np.fft.irfft(spectrum, len(a))
    assert np.abs(correlations[1:] / correlations[0]).max() < 0.05
