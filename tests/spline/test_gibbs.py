"""`spline.gibbs` against quadrature, NUTS and the closed form."""

import pickle
import zipfile
from pathlib import Path

import arviz as az
import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import jaxstat as js
from bench.gpu_program.compiler import simulate_gpu
from jaxstat.spline import cross_check, fit, gibbs, numpyro_model
from tests.spline import dense
from tests.support import (
    compute_mean_and_error,
    disable_strict_checks,
    ignore_convergence_warnings,
    load_reference,
)

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
X, Y = js.datasets.motorcycle()
GRID = np.array([2.4, 20, 33, 57.6])
GRID_DESIGN = dense.make_design(X, 20, GRID)
NUTS_SIZES = {"num_chains": 16, "num_warmup": 100, "num_draws": 150}


@pytest.fixture(scope="module")
def posterior():
    return gibbs(key(0), X, Y)


def assert_agrees_with_nuts(x, y, posterior, **options):
    report = cross_check(key(1), x, y, posterior, **NUTS_SIZES | options)
    assert report.agrees, report
    return report


def integrate_posterior(y):
    """Integrate over a grid of tau and the noise variance, under the half-Cauchy priors.

    Returns each node's probability and variances, and the curve's mean and variance at `GRID`.
    """
    model = dense.make_spline_model(X, y, 20)
    scales = y.var() * np.array([20 / np.trace(np.linalg.pinv(model.penalties[0], 1e-10)), 1])
    ratios = np.stack(np.meshgrid(np.logspace(-11, 4, 150), np.logspace(-1.5, 0.5, 60)), -1)
    ratios = ratios.reshape(-1, 2)
    conditionals = [model.compute_posterior([tau], noise) for tau, noise in scales * ratios]
    means, covariances, log_evidence = map(np.array, zip(*conditionals, strict=True))
    log_prior = (stats.halfcauchy.logpdf(np.sqrt(ratios)) + np.log(ratios) / 2).sum(1)
    variances = np.einsum("ni,pij,nj->pn", GRID_DESIGN, covariances, GRID_DESIGN)
    probabilities = special.softmax(log_evidence + log_prior)
    return probabilities, scales * ratios, means @ GRID_DESIGN.T, variances


@pytest.mark.parametrize(
    "y", [Y, X + np.random.default_rng(0).normal(0, 20, len(X))], ids=["nonlinear", "linear"]
)
def test_matches_quadrature_and_nuts(y):
    posterior = gibbs(key(0), X, y)
    probabilities, nodes, means, variances = integrate_posterior(y)
    draws = posterior.draws
    curves = np.asarray(draws.coefficients) @ GRID_DESIGN.T
    log_variances = np.log(np.stack([draws.tau, draws["noise_variance"]], -1))
    actual, error = compute_mean_and_error(np.concatenate([log_variances, curves, curves**2], -1))
    expected = probabilities @ np.c_[np.log(nodes), means, means**2 + variances]
    assert np.abs((actual - expected) / error).max() < 4

    # The methods below use 4,000 draws, so a tail probability has a standard error of 0.0025.
    mean = expected[2:6]
    std = np.sqrt(expected[6:] - mean**2)
    assert_allclose(posterior.predict(GRID), curves.mean((0, 1)), atol=1e-3)
    assert_allclose(posterior.std(GRID), std, rtol=0.05)
    assert_allclose(np.asarray(posterior.sample(key(1), GRID, 10_000)).std(0), std, rtol=0.06)
    marginals = {
        "curve": stats.norm(means, np.sqrt(variances)),
        "observation": stats.norm(means, np.sqrt(variances + nodes[:, 1:])),
    }
    for kind, marginal in marginals.items():
        bounds = np.asarray(posterior.interval(GRID, kind=kind))
        levels = [probabilities @ marginal.cdf(bound) for bound in bounds]
        assert_allclose(levels, [[0.025] * 4, [0.975] * 4], atol=0.01)
    density = probabilities @ marginals["observation"].pdf(mean)
    assert_allclose(posterior.log_prob(GRID, mean), np.log(density), atol=0.02)
    lower, upper = np.asarray(posterior.interval(GRID, kind="simultaneous"))
    assert abs(((curves > lower) & (curves < upper)).all(-1).mean() - 0.95) < 0.015
    assert_agrees_with_nuts(X, y, posterior)


def test_cross_check_detects_different_data(posterior):
    assert not cross_check(key(1), X, 1.03 * Y, posterior, **NUTS_SIZES).agrees


def test_fixed_variances_give_the_closed_form_posterior():
    noise_variance = 100 + 20 * X
    draws = gibbs(key(0), X, Y, prior="identity", tau=1000, noise_variance=noise_variance).draws
    model = dense.PenalizedRegression(dense.make_design(X, 20), Y, [np.eye(20)], 1 / noise_variance)
    mean, covariance, _ = model.compute_posterior([1000], 1)
    deviations = (np.asarray(draws.coefficients).reshape(-1, 20) - mean) @ GRID_DESIGN.T
    scores = deviations / dense.compute_std(GRID_DESIGN, covariance)
    assert stats.kstest(scores, "norm").pvalue.min() > 1e-3


def test_correlated_weighted_columns_with_large_offsets_mix_and_match_nuts():
    rng = np.random.default_rng(0)
    x = rng.random((600, 1)) + 0.1 * rng.random((600, 2))
    y = np.sin(5 * x[:, 0]) + x[:, 1] ** 2 + 0.1 * rng.normal(size=600)
    weights, timestamps = rng.integers(3, size=600), 1.7e9 + 3600 * x
    posterior = gibbs(key(0), timestamps, 1e6 + y, num_basis=10, sample_weight=weights)

    is_used = weights > 0
    additive = dense.make_additive_model(x[is_used], y[is_used], 10)
    model = dense.PenalizedRegression(
        additive.design, additive.y, additive.penalties, weights[is_used]
    )
    mean, covariance, _ = model.compute_posterior(*model.maximize_evidence([0.1, 0.01], 0.01))
    errors = np.asarray(posterior.predict(timestamps[is_used])) - 1e6 - model.design @ mean
    assert np.abs(errors / dense.compute_std(model.design, covariance)).max() < 1
    assert posterior.summary()["ess_bulk"].min() > 3000
    # NUTS needs longer chains for correlated terms.
    sizes = {"num_warmup": 200, "num_draws": 200, "max_rows": 150}
    report = assert_agrees_with_nuts(timestamps, 1e6 + y, posterior, **sizes)
    assert "subsample of 150" in str(report)


def test_noise_free_linear_data_is_reproduced():
    assert_allclose(gibbs(key(0), X, 2 * X + 1).interval(GRID), [2 * GRID + 1] * 2, atol=1e-3)


def test_binary_column_gives_the_two_group_means():
    x, grid = (X > 25).astype(float), np.array([0.0, 1, 0, 1])
    posterior, closed_form = gibbs(key(0), x, Y), fit(x, Y)
    assert_allclose(closed_form.predict(grid), [Y[x == value].mean() for value in grid], atol=1e-3)
    assert_allclose(posterior.interval(grid), closed_form.interval(grid), atol=1)
    assert_agrees_with_nuts(x, Y, posterior)


@pytest.mark.parametrize("level", [100, 1e6])
def test_identity_prior_with_a_large_mean_matches_the_closed_form_and_nuts(level):
    posterior = gibbs(key(0), X, Y + level, prior="identity", num_basis=20)
    model = dense.PenalizedRegression(dense.make_design(X, 20), Y + level, [np.eye(20)])
    mean, covariance, _ = model.compute_posterior(*model.maximize_evidence([level**2], 500))
    errors = np.asarray(posterior.predict(GRID)) - GRID_DESIGN @ mean
    assert np.abs(errors / dense.compute_std(GRID_DESIGN, covariance)).max() < 0.2
    assert_agrees_with_nuts(X, Y + level, posterior)


def test_numpyro_model_runs_in_numpyro(posterior):
    with disable_strict_checks():
        sampler = MCMC(NUTS(numpyro_model), num_warmup=300, num_samples=2000, progress_bar=False)
        sampler.run(key(0), X, Y)
    for name in ("tau", "noise_variance", "coefficients"):
        nuts_draws = np.asarray(sampler.get_samples()[name])[None]
        differences = nuts_draws.mean((0, 1)) - np.asarray(posterior.draws[name]).mean((0, 1))
        assert (np.abs(differences) < 4.5 * np.asarray(js.mcmc.mcse(nuts_draws))).all()


def test_resumed_run_equals_a_longer_warmup_and_exports_to_arviz(posterior):
    resumed = pickle.loads(pickle.dumps(posterior)).resume(1000)
    expected = gibbs(key(0), X, Y, num_warmup=1200).draws.tau
    assert_array_equal(np.asarray(resumed.draws.tau)[:, 1000:], expected)
    arviz_summary = az.summary(resumed.to_arviz(), var_names=["tau"], round_to="none")
    assert_allclose(arviz_summary["ess_bulk"], resumed.summary("tau")["ess_bulk"], rtol=1e-3)


def test_format_1_checkpoint_resumes_with_its_stored_draws(tmp_path):
    with zipfile.ZipFile(DATA_DIRECTORY / "checkpoints_version_1.zip") as archive:
        archive.extractall(tmp_path)
    resumed = gibbs(key(0), X, Y, checkpoint=tmp_path / "spline")
    coefficients = np.asarray(resumed.draws.coefficients)
    assert coefficients.shape == (32, 1000, 20)
    assert resumed.converged
    expected = load_reference("checkpoints_version_1")["spline"]
    assert_allclose(coefficients[:2, :20, :5], expected, rtol=1e-6, atol=1e-5)
    closed_form = fit(X, Y)
    errors = np.asarray(resumed.predict(GRID)) - np.asarray(closed_form.predict(GRID))
    assert np.abs(errors / np.asarray(closed_form.std(GRID))).max() < 0.2


def test_format_1_posterior_resumes_with_its_stored_draws():
    loaded = js.load(DATA_DIRECTORY / "version_1.npz", code={"apply": np.dot})["smooth posterior"]
    with ignore_convergence_warnings():
        resumed = loaded.resume(8)
    stored, coefficients = map(np.asarray, (loaded.draws.coefficients, resumed.draws.coefficients))
    assert coefficients.shape == (2, 16, 6)
    assert_allclose(coefficients[:, :8], stored, atol=1e-6)
    scores = (coefficients[:, 8:].mean((0, 1)) - stored.mean((0, 1))) / stored.std((0, 1))
    assert 0 < np.abs(scores).max() < 2


def test_loaded_posterior_takes_the_platform_of_the_current_device():
    with simulate_gpu():
        loaded = js.load(DATA_DIRECTORY / "version_1.npz", code={"apply": np.dot})
    assert loaded["smooth posterior"].sampler_state.data.problem.platform == "gpu"


def test_invalid_input_raises(posterior):
    with pytest.raises(ValueError, match="one response"):
        gibbs(key(0), X, np.c_[Y, Y])
    with pytest.raises(ValueError, match="drawn from 133 rows"):
        cross_check(key(0), X[:9], Y[:9], posterior)
