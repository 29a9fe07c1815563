"""`mixture.em`, against float64 EM, direct optimization and the textbook example."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxstat as js
from jaxstat.mixture import GaussianMixture, Prior, em
from jaxstat.mixture._em.plain import estimate_remaining_gain
from tests import support
from tests.mixture.em_support import assert_parameters_close, compute_log_likelihood
from tests.support import BLOB_LABELS, COVARIANCE_TYPES, get_parameters, make_blobs

ESL = support.load_reference("esl")
IDENTITIES = [np.eye(2)] * 2
START = [0.5, 0.5], [[1, 1], [4, 4]], IDENTITIES


def make_textbook_model(state):
    weights = [1 - state["pi"], state["pi"]]
    return GaussianMixture(weights, [state["mu1"], state["mu2"]], [state["var1"], state["var2"]])


def assert_textbook_state(model, state, tolerance):
    expected = get_parameters(make_textbook_model(state))
    assert_parameters_close(model, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("is_x64", "tolerance"), [(True, 1e-8), (False, 2e-5)])
def test_iterates_match_the_textbook(is_x64, tolerance):
    path = ESL["fixed_path"]
    with jax.enable_x64(is_x64):
        result = em(ESL["x"], make_textbook_model(path["start"]), max_steps=20, tolerance=0)
        assert_textbook_state(result.model, path["state"][-1], tolerance)
        trace = np.asarray(result.trace)[np.array(path["iteration"]) - 1]
        assert_allclose(trace, [state["loglik"] for state in path["state"]], rtol=0, atol=tolerance)


@pytest.mark.usefixtures("x64")
def test_converges_to_the_textbook_maximum():
    result = em(ESL["x"], make_textbook_model(ESL["fixed_path"]["start"]))
    assert abs(result.log_likelihood - ESL["mle"]["loglik"]) < ESL["tolerance"]["mle_loglik_abs"]
    assert_textbook_state(result.model, ESL["mle"], ESL["tolerance"]["mle_parameter_abs"])
    responsibilities = np.asarray(result.model.responsibilities(ESL["x"]))[:, 1]
    assert_allclose(responsibilities, ESL["mle_responsibility_component_2"], atol=1e-4)
    assert len(result.trace) == result.num_steps < 50


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
@given(seed=st.integers(0, 2**31))
def test_steps_match_float64_em_and_are_monotone(covariance, seed):
    rng = np.random.default_rng(seed)
    expected = support.make_random_mixture(rng, 3, 2, covariance)
    x = support.draw_rows(rng, *expected, 500)
    result = em(x, GaussianMixture(*expected), covariance=covariance, max_steps=5, tolerance=0)
    for _ in range(5):
        expected = support.run_em_step(x, *expected, covariance)
    assert_parameters_close(result.model, expected, atol=2e-4)
    log_likelihood = compute_log_likelihood(x, *expected)
    assert_allclose(result.log_likelihood, log_likelihood, rtol=1e-5)
    assert np.diff(result.trace).min() > -1e-5 * abs(log_likelihood)


def test_one_step_on_many_columns_matches_float64_em():
    rng = np.random.default_rng(0)
    start = support.make_random_mixture(rng, 2, 40, separation=0.1)
    x = support.draw_rows(rng, *start, 700)
    model = em(x, GaussianMixture(*start), max_steps=1, tolerance=0).model
    assert_parameters_close(model, support.run_em_step(x, *start), atol=1e-4)


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
@pytest.mark.usefixtures("x64")
def test_prior_gives_a_stationary_point_of_the_posterior(covariance):
    x, prior = make_blobs()[::10], ([2, 5], [1, 2], 0.7, 6, np.array([[3, 1], [1, 2]]))
    result = em(
        x, GaussianMixture(*START), covariance=covariance, prior=Prior(*prior), tolerance=1e-14
    )

    def compute_objective(parameters):
        log_prior = support.compute_log_prior(prior, *parameters, covariance)
        return compute_log_likelihood(x, *parameters) + log_prior

    optimum = get_parameters(result.model)
    assert_allclose(np.asarray(result.trace)[-1], compute_objective(optimum), rtol=1e-10)
    direction = support.make_random_mixture(np.random.default_rng(0), 2, 2, covariance)
    forward, backward = (
        compute_objective([a + step * (b - a) for a, b in zip(optimum, direction, strict=True)])
        for step in (1e-6, -1e-6)
    )
    assert abs(forward - backward) / 2e-6 < 1e-3


def test_slow_convergence_stops_near_the_maximum():
    rng = np.random.default_rng(0)
    x = rng.normal(2 * rng.integers(2, size=200_000)).astype(np.float32)
    values, frequencies = np.unique(np.round(x, 2), return_counts=True)

    def compute_loss(point):
        densities = stats.norm.logpdf(values[:, None], point[1:3], np.exp(point[3:]))
        log_weights = special.log_expit([point[0], -point[0]])
        return -frequencies @ np.logaddexp(*(log_weights + densities).T)

    result = em(values, GaussianMixture([0.3, 0.7], [-1, 1], [1, 1]), sample_weight=frequencies)
    weights, means, variances = get_parameters(result.model)
    point = np.r_[special.logit(weights[0]), means.ravel(), np.log(variances.ravel()) / 2]
    assert compute_loss(point) - optimize.minimize(compute_loss, point).fun < 0.01
    assert result.num_steps < 5000


def test_plateau_is_not_convergence():
    x = np.random.default_rng(0).normal([[0], [6]], 1, (2, 10_000)).ravel()
    result = em(x, GaussianMixture([0.5, 0.5], [2, 4], [100, 100]))
    assert_allclose(np.ravel(result.model.means), [0, 6], atol=0.05)


def test_limit_cycle_at_rounding_level_is_convergence():
    # The step norms of one resample of Old Faithful, on which EM ran for all of max_steps.
    step_norms = np.array([0.057, 6.7e-5, 2.3e-8, 7.3e-12] + [0, 1.5e-16] * 4, np.float32)
    assert jax.jit(estimate_remaining_gain)(step_norms, 12) == 0
    assert jax.jit(estimate_remaining_gain)(1e8 * step_norms, 12) == np.inf


def test_warm_start_at_the_optimum_converges():
    model, prior = GaussianMixture(*START), Prior(1, [0, 0], 0.01, 4, 1)
    for shift in np.linspace(0, -1, 200):
        result = em(make_blobs() + shift * BLOB_LABELS[:, None], model, prior=prior)
        model = result.model
        assert result.num_steps < 100


def test_starts_stop_independently_under_vmap():
    x = make_blobs()
    means = np.array([[[0, 0], [5, 5]], [[2, 2], [2.1, 2.1]]], np.float32)

    def run_em(means):
        result = em(x, GaussianMixture(START[0], means, IDENTITIES), max_steps=1001)
        return result.num_steps, result.converged, result.model.means

    num_steps, converged, means = jax.device_get(jax.jit(jax.vmap(run_em))(means))
    assert num_steps[0] < num_steps[1] < 1001
    assert converged.all()
    assert_allclose(means[0], means[1], atol=1e-3)


def test_max_steps_is_exact_and_warns():
    expected = np.array([0.5, 0.5]), np.array([[2, 2], [2.5, 2.5]]), np.array(IDENTITIES)
    with pytest.warns(js.ConvergenceWarning, match="did not converge in 3 steps"):
        result = em(make_blobs(), GaussianMixture(*expected), max_steps=3)
    for _ in range(3):
        expected = support.run_em_step(make_blobs(), *expected)
    assert_allclose(result.model.means, expected[1], atol=1e-5)


def test_empty_component_keeps_its_mean_and_is_flagged():
    start = GaussianMixture([0.8, 0.2], [[0, 0], [1e4, 0]], IDENTITIES)
    with pytest.warns(js.ConvergenceWarning, match=r"Components \[1\] collapsed"):
        weights, means, _ = get_parameters(em(make_blobs(), start).model)
    assert_allclose(means, [make_blobs().mean(0), [1e4, 0]], rtol=1e-5)
    assert_allclose(weights, [1, 0], atol=1e-3)


def test_distant_start_converges():
    start = GaussianMixture([0.5, 0.5], [[0, 0], [4e4, 4e4]], IDENTITIES)
    x = make_blobs() + 3e4 * BLOB_LABELS[:, None]
    covariances = get_parameters(em(x, start).model)[2]
    assert_allclose(covariances[1], np.cov(x[300:].T, bias=True), atol=1e-4)


def test_all_input_types_give_the_same_result():
    x = np.round(100 * make_blobs())
    start = GaussianMixture([0.5, 0.5], [[0, 0], [500, 500]], 1e4 * np.array(IDENTITIES))
    expected = get_parameters(em(x, start).model)
    frame = pd.DataFrame(x, columns=["a", "b"])
    inputs = [x.tolist(), x.astype(np.int16), np.asfortranarray(x), frame, frame.astype("Int64")]
    for data in [*inputs, jnp.asarray(x), jnp.asarray(x, int)]:
        assert_parameters_close(em(data, start).model, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("peak_rows", "location", "std"), [(100, 2.5, 0.04), (30, 3, 0.02), (100, 0, 0.01)]
)
def test_narrow_peak_is_not_flagged(peak_rows, location, std):
    rng = np.random.default_rng(0)
    peak = rng.normal(location, std, peak_rows)
    start = GaussianMixture([0.95, 0.05], [0, location], [1, std**2])
    result = em(np.r_[rng.normal(size=2000 - peak_rows), peak], start)
    assert not np.any(result.collapsed)
    assert_allclose(np.sqrt(get_parameters(result.model)[2].min()), peak.std(), rtol=0.2)


def test_spurious_cluster_is_flagged():
    x = np.random.default_rng(0).normal(size=2000)
    sorted_x = np.sort(x)
    densest = sorted_x[np.argmin(sorted_x[7:] - sorted_x[:-7]) :][:8]
    start = GaussianMixture([0.996, 0.004], [0, densest.mean()], [1, densest.var()])
    with pytest.warns(js.ConvergenceWarning, match=r"Components \[1\] collapsed"):
        em(x, start)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (np.zeros((2, 2)), "start must be a GaussianMixture"),
        (GaussianMixture([1], [0], [1]), "x has 2 columns, but start has 1"),
        (GaussianMixture(*([parameter] * 3 for parameter in START)), r"batch .*\(3,\)"),
    ],
)
def test_invalid_start_raises(start, message):
    with pytest.raises(ValueError, match=message):
        em(make_blobs(), start)
