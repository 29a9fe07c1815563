"""EM with the GPU's chunks and kernels, on any device."""

import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose

import jaxstat as js
from bench.gpu_program.compiler import simulate_gpu
from jaxstat.mixture import GaussianMixture
from tests import support

# The fewest columns for which a GPU takes speculative steps.
WIDE_DIM = 10


@pytest.fixture(autouse=True, scope="module")
def _simulate_gpu():
    with simulate_gpu():
        yield


def make_wide_problem(separation):
    rng = np.random.default_rng(0)
    mixture = support.make_random_mixture(rng, 2, WIDE_DIM, separation=separation)
    return mixture, support.draw_rows(rng, *mixture, 600)


@pytest.mark.parametrize("separation", [0.3, 1e5], ids=["speculative", "repeated"])
def test_em_steps_match_float64_em(separation):
    expected, x = make_wide_problem(separation)
    # Two chunks of seven steps, of which the last is discarded.
    fit = js.mixture.em(x, GaussianMixture(*expected), max_steps=13, tolerance=0)
    trace = []
    for _ in range(13):
        expected = support.run_em_step(x, *expected)
        trace.append(np.logaddexp(*support.compute_log_joint(x, *expected).T).sum())
    for actual, value in zip(support.get_parameters(fit.model), expected, strict=True):
        assert_allclose(actual - value, 0, atol=2e-4)
    assert_allclose(fit.trace, trace, rtol=1e-5)


def test_fit_reaches_the_old_faithful_optimum():
    x = js.datasets.faithful()
    fit = js.mixture.fit(key(0), x, 2)
    parameters = support.get_parameters(fit.model)
    assert fit.converged
    assert_allclose(fit.log_likelihood, -1130.264, atol=2e-3)
    for actual, expected in zip(parameters, support.run_em_step(x, *parameters), strict=True):
        assert_allclose(actual, expected, rtol=1e-3)
