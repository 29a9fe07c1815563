"""Cross-checks of draws whose relation to a NumPyro model is known."""

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from jax.random import key
from numpy.testing import assert_allclose
from numpyro import distributions
from scipy import signal

import jaxstat as js
from jaxstat import mcmc
from jaxstat.mcmc import _cross_check
from jaxstat.mcmc._nuts import NutsOutput
from jaxstat.mcmc._rank_test import compare_ranks

MEAN = np.zeros(1)


def bivariate_model(rho):
    a = numpyro.sample("a", distributions.Normal(MEAN.sum(), 1))
    numpyro.sample("b", distributions.Normal(rho * a, np.sqrt(1 - rho**2)))


def sample_bivariate(seed=0, shape=(64, 500), rho=0.8):
    """Return stationary draws of the two-block Gibbs sampler of `bivariate_model`."""
    noise = np.random.default_rng(seed).normal(size=(shape[0], 2 * shape[1]))
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    path = signal.lfilter([1], [1, -rho], noise, axis=1)
    return {"a": path[:, ::2], "b": path[:, 1::2]}


def check_bivariate(draws, seed=1, **options):
    return mcmc.cross_check(key(seed), draws, bivariate_model, 0.8, **options)


@pytest.fixture
def mock_nuts(monkeypatch):
    """Replace NUTS by exact draws, where the test's site names would compile it again."""
    output = NutsOutput(sample_bivariate(1, (32, 200)), np.zeros((32, 200), bool))
    monkeypatch.setattr(_cross_check, "run_nuts", lambda *arguments: output)


def test_correct_draws_agree_and_incorrect_draws_do_not():
    def multiply_sites(draw):
        return {"product": draw["a"] * draw["b"], "constant": 0 * draw["a"]}

    draws = sample_bivariate()
    assert check_bivariate(draws).agrees
    assert check_bivariate(draws, quantities=multiply_sites).agrees
    assert check_bivariate(sample_bivariate(shape=(2048, 1))).agrees
    assert check_bivariate(sample_bivariate(shape=(2048, 5)), num_superchains=16).agrees
    assert not check_bivariate(draws | {"a": 1.15 * draws["a"]}).agrees
    assert not check_bivariate(sample_bivariate(rho=0.6), quantities=multiply_sites).agrees


def test_no_false_positives_across_seeds():
    for seed in range(40):
        assert check_bivariate(sample_bivariate(seed, (4, 4000)), 100 + seed).agrees


def test_outlying_chains_or_draws_disagree_and_are_named():
    for affected, offset in [(np.s_[:], 1e6), (np.s_[:], 30), (np.s_[6:7], 1e6)]:
        draws = sample_bivariate(shape=(1000, 200))
        draws["b"][[3, 500, 999], affected] += offset
        report = check_bivariate(draws)
        assert not report.agrees
        assert "DISAGREE" in str(report)
        assert "in b: chain 3, 500, 999." in str(report)


def test_stuck_chains_are_inconclusive():
    stuck = np.random.default_rng(0).normal(1, 2, (32, 1)).repeat(100, 1)
    with pytest.warns(
        js.ConvergenceWarning, match="inconclusive: the chains in draws have not mixed"
    ):
        assert not check_bivariate({"a": stuck, "b": stuck}).agrees


def test_names_that_the_model_lacks_are_reported(mock_nuts):
    draws = sample_bivariate()
    report = check_bivariate(draws | {"B": draws["b"]})
    assert "no such sites: ['B']" in str(report)


def test_few_draws_are_inconclusive():
    with pytest.warns(js.ConvergenceWarning, match="insufficient power"):
        report = check_bivariate(sample_bivariate(shape=(64, 1)))
    assert not report.agrees
    assert f"shift of {report.detectable_shift:.2g} posterior" in str(report)


def test_detectable_shift_is_detected_with_the_stated_power():
    rng, num_trials = np.random.default_rng(0), 200
    shift = np.mean(
        [compare_ranks(*rng.normal(size=(2, 32, 50, 1))).detectable_shift for _ in range(20)]
    )
    tests = [
        compare_ranks(draws + shift, reference)
        for draws, reference in rng.normal(size=(num_trials, 2, 32, 50, 1))
    ]
    power = np.mean([np.abs(test.scores).max() > test.limit for test in tests])
    assert_allclose(power, 0.9, atol=4 * np.sqrt(0.9 * 0.1 / num_trials))


def test_label_switching_is_inconclusive_unless_the_quantities_ignore_it():
    def symmetric_model():
        components = distributions.Normal(jnp.array([-10.0, 10.0]), 1)
        labels = distributions.Categorical(jnp.full(2, 0.5))
        numpyro.sample("a", distributions.MixtureSameFamily(labels, components))
        numpyro.sample("cauchy", distributions.Cauchy(0, 1))

    def drop_sign(draw):
        return draw | {"a": abs(draw["a"])}

    rng = np.random.default_rng(0)
    magnitudes, cauchy = rng.normal(10, 1, (64, 500)), rng.standard_cauchy((64, 500))
    for sign_shape, expected_sampler in [((64, 1), "chains in draws"), ((64, 500), "NUTS chains")]:
        draws = {"a": rng.choice([-1, 1], sign_shape) * magnitudes, "cauchy": cauchy}
        with pytest.warns(js.ConvergenceWarning, match=f"the {expected_sampler} have not mixed"):
            assert not mcmc.cross_check(key(1), draws, symmetric_model).agrees
    report = mcmc.cross_check(key(1), draws, symmetric_model, quantities=drop_sign)
    assert report.agrees, report
    biased = draws | {"a": 1.05 * draws["a"]}
    assert not mcmc.cross_check(key(1), biased, symmetric_model, quantities=drop_sign).agrees


def test_model_and_quantities_are_read_at_each_call(compilations):
    def shift_a(draw):
        return {"a": draw["a"] + offset}

    draws, offset = sample_bivariate(), 0
    check_bivariate(draws, quantities=shift_a)
    compilations.clear()
    check_bivariate(draws, quantities=shift_a)
    assert not compilations
    offset = 2
    MEAN[0] = 5
    try:
        report = check_bivariate(draws, quantities=shift_a)
    finally:
        MEAN[0] = 0
    assert not report.agrees
    assert_allclose(report.means[:, 0], [2, 7], atol=0.1)


def test_draws_without_a_site_of_the_model_raise(mock_nuts):
    draws = sample_bivariate()
    with pytest.raises(ValueError, match="does not match"):
        check_bivariate({"c": draws["a"]})
