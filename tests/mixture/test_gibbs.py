"""The sampler on small data: exact posteriors, saved runs, transformations and invalid input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxstat as js
from jaxstat.mixture import GaussianMixture, Prior, gibbs, sweep
from tests import support
from tests.mixture import posterior_references as references
from tests.serialization import supplementary_values
from tests.support import compute_mean_and_error, get_parameters, make_blobs

ENUMERABLE_CASE = support.load_reference("exact")["tiny_1d"]


def test_one_component_has_the_conjugate_posterior_under_an_explicit_mesh():
    x, prior = (
        np.ravel(ENUMERABLE_CASE["x"]),
        Prior(*references.get_exact_hyperparameters(ENUMERABLE_CASE)),
    )
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        start = GaussianMixture([1], [0], [1])
        posterior = gibbs(key(0), x, 1, prior=prior, start=start, num_warmup=0)
    parameters = get_parameters(posterior.draws)
    references.assert_matches_enumeration(ENUMERABLE_CASE, 1, parameters, posterior.num_occupied)
    variance, error = compute_mean_and_error(parameters[2])
    scale = 2 + 10 * x.var() + 0.1 * 10 / 10.1 * (x.mean() - 2.5) ** 2
    assert abs(variance - scale / (4 + 10 - 2)) < 4 * error


@pytest.mark.parametrize("free_parameter", ["means", "covariances"])
def test_one_free_parameter_matches_quadrature(free_parameter):
    x = np.ravel(ENUMERABLE_CASE["x"])
    start, prior = GaussianMixture([0.5, 0.5], [1.0, 4.5], [0.8, 0.8]), Prior(1, 2.5, 0.5, 8, 6)
    fixed = {"weights", "means", "covariances"} - {free_parameter}
    draws = gibbs(key(0), x, 2, prior=prior, start=start, fixed=fixed).draws

    axis = np.linspace(-4, 9, 300) if free_parameter == "means" else np.linspace(0.02, 15, 600)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    if free_parameter == "means":
        grid = np.sort(grid)
        means, variances = grid, np.array([[0.8, 0.8]])
    else:
        means, variances = np.array([[1, 4.5]]), grid
    log_priors = stats.norm.logpdf(means, 2.5, np.sqrt(2 * variances))
    log_priors += stats.invgamma.logpdf(variances, 4, scale=3)
    densities = stats.norm.pdf(x[:, None, None], means, np.sqrt(variances)) @ [0.5, 0.5]
    expected = special.softmax(log_priors.sum(1) + np.log(densities).sum(0)) @ grid
    values = np.asarray(getattr(draws, free_parameter)).reshape(32, -1, 2)
    actual, error = compute_mean_and_error(values)
    assert (np.abs(actual - expected) < 4 * error).all()
    assert_allclose(draws.weights, 0.5, rtol=1e-6)


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_each_copy_of_a_row_samples_its_own_missing_values(covariance):
    x = np.array([[1, np.nan, np.nan], [np.nan, 2, 0], [np.nan, np.nan, 1], [0, 1, 1]])
    counts, prior = [6, 2, 3, 1], Prior(1, [0, 0, 0], 1, 300, 1)
    model = GaussianMixture([1], [[0, 0, 0]], [0.6 + np.eye(3)])

    def sample_sweeps(x, weights):
        def sample_parameters(key):
            draw = sweep(key, model, x, prior, covariance=covariance, sample_weight=weights)
            return jnp.append(draw.means, draw.covariances[0][np.tril_indices(3)])

        return support.map_over_keys(sample_parameters, 20_000)

    weighted, repeated = sample_sweeps(x, counts), sample_sweeps(x.repeat(counts, 0), None)
    assert stats.ks_2samp(weighted, repeated).pvalue.min() > 1e-3


@pytest.mark.parametrize("name", ["posterior", "spread posterior"])
def test_format_1_posterior_resumes(name):
    path = supplementary_values.DATA_DIRECTORY / "version_1.npz"
    saved = js.load(path, code={"apply": supplementary_values.apply})[name]
    with support.ignore_convergence_warnings():
        resumed = saved.resume(8)
    assert resumed.to_arviz().posterior.sizes["draw"] == 16
    means = np.asarray(resumed.draws.means)
    assert_array_equal(np.sort(means[:, :8], 2), np.sort(saved.draws.means, 2))
    assert (np.diff(means, axis=1) != 0).all()
    assert np.abs(means - [1.7e9 + 3.5, 70]).max() < 30


def test_converged_is_false_for_invalid_input_under_jit_and_vmap():
    def run_gibbs(x, weights):
        options = {"num_chains": 16, "num_warmup": 100, "num_draws": 300}
        return gibbs(key(0), x, 2, sample_weight=weights, **options)

    # At this separation the labels are certain, so the posterior means are the sample means.
    x, ones = (make_blobs()[:, 0] + 5 * support.BLOB_LABELS)[::5], np.ones(100)
    datasets, weights = np.stack([x, x * np.nan, x]), np.stack([ones, ones, ones / 2])
    posteriors = jax.jit(jax.vmap(run_gibbs))(datasets, weights)
    assert posteriors.converged.tolist() == [True, False, False]
    means = np.asarray(posteriors.draws.means)[0].mean((0, 1)).ravel()
    assert_allclose(means, [x[:60].mean(), x[60:].mean()], atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": np.full(500, 0.5)}, r"sample_weight\[0\] is 0.5, but must be an int"),
        ({"num_chains": 10**6, "num_draws": 10**6}, "GiB.*num_chains"),
        ({"num_superchains": 7}, "must divide"),
        ({"thin": 0}, "thin must be an integer"),
        ({"prior": Prior(1, [0, 0], 1, 0.5, 1)}, "dof is 0.5, but must be .* D - 1"),
        ({"prior": Prior([1, 1, 1], [0, 0], 1, 4, 1)}, "3 concentrations for 2"),
        ({"start": GaussianMixture([1], [[0, 0]], [np.eye(2)])}, "1 components, not 2"),
        ({"x": np.ones((500, 2)), "num_components": 1}, "Every column of x is constant"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        gibbs(**{"key": key(0), "x": make_blobs(), "num_components": 2} | options)
