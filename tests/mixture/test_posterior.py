"""The default sampler and its `Posterior`. All the data has the shape of Old Faithful."""

import pickle
import shutil

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxstat as js
from jaxstat._core.pytree import replace
from jaxstat.mixture import GaussianMixture, Prior, gibbs
from tests import support
from tests.mixture.posterior_references import compute_log_joints, make_three_clusters
from tests.serialization import supplementary_values
from tests.support import get_parameters

pytestmark = pytest.mark.optimized

X = js.datasets.faithful()
CLUSTER_SIZE = len(X) // 2


@pytest.fixture(scope="module")
def first_call():
    """The default posterior, and the names of the programs that it compiled."""
    program_names = []

    def record_compilation(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            program_names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        return supplementary_values.run_mixture(), program_names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.fixture(scope="module")
def posterior(first_call):
    return first_call[0]


def append_noise_column(column):
    return np.c_[np.ravel(column), np.random.default_rng(1).normal(size=len(X))]


def test_precompiled_programs_are_not_compiled_again(first_call):
    program_names = first_call[1]
    for name in ("initialize_chains", "_call_on_mesh", "relabel_draws"):
        assert program_names.count(f"jit({name})") == 1, program_names


def test_second_call_compiles_nothing(posterior, compilations):
    posterior.summary()
    compilations.clear()
    gibbs(key(1), X + 0.1, 2, num_warmup=150, thin=2).summary()
    assert not compilations


def test_predictions_average_over_the_draws(posterior):
    draws = jax.tree.map(lambda leaf: np.asarray(leaf)[:4, :20], posterior.draws)
    subset, rows = replace(posterior, draws=jax.device_put(draws)), X[::30] + 0.1
    weights, means, covariances = (
        values.reshape(80, *values.shape[2:]) for values in get_parameters(subset.draws)
    )
    log_joints = compute_log_joints(rows, weights, means, covariances)
    densities, responsibilities = np.exp(log_joints).sum(2), special.softmax(log_joints, 2)
    assert_allclose(subset.log_prob(rows), np.log(densities.mean(0)), rtol=1e-5)
    assert_allclose(posterior.log_prob(rows, num_draws=80), subset.log_prob(rows), atol=0.2)
    assert_allclose(subset.responsibilities(rows), responsibilities.mean(0), atol=1e-5)
    assert_array_equal(subset.predict(rows), rows[:, 0] > 3)
    interval = np.quantile(densities, [0.05, 0.95], 0)
    assert_allclose(subset.density_interval(rows, 0.9), interval, rtol=1e-4)
    coclustering = np.maximum((responsibilities @ responsibilities.mT).mean(0), np.eye(len(rows)))
    assert_allclose(subset.coclustering(rows), coclustering, atol=1e-5)

    mean = (weights[..., None] * means).sum(1).mean(0)
    assert_allclose(subset.impute([[np.nan, np.nan], rows[0]]), [mean, rows[0]], rtol=2e-6)
    samples = np.asarray(subset.sample(key(0), 20_000), float)
    assert (np.abs(samples.mean(0) - mean) < 4 * samples.std(0) / 20_000**0.5).all()
    second_moment = (weights * (means[..., 0] ** 2 + covariances[..., 0, 0])).sum(1).mean()
    assert_allclose(samples[:, 0].var(), second_moment - mean[0] ** 2, rtol=0.04)


def test_summary_matches_arviz(posterior):
    exported = posterior.to_arviz()
    assert exported.posterior["means"].dims == ("chain", "draw", "component", "column")
    assert_allclose(exported.observed_data["x"], X, rtol=1e-12)
    expected, actual = az.summary(exported, round_to="none"), posterior.summary()
    for name in ("mean", "sd", "ess_bulk", "r_hat"):
        assert_allclose(actual[name], expected.loc[list(actual.rows), name], rtol=2e-3)


def test_arviz_computes_loo_and_plots_traces(posterior):
    exported = posterior.to_arviz(log_likelihood=True, thin=50)
    parameters = [values[:, ::50] for values in get_parameters(posterior.draws)]
    inverse_densities = 1 / np.exp(compute_log_joints(X, *parameters)).sum(-1)
    assert_allclose(az.loo(exported).elpd, -np.log(inverse_densities.mean((0, 1))).sum(), atol=0.5)
    az.plot_trace(posterior.to_arviz(thin=10), var_names=["weights"])
    assert sum(len(axes.lines) for axes in plt.gcf().axes) >= 64
    plt.close("all")


def test_resumed_run_equals_an_uninterrupted_run_after_pickling(posterior):
    resumed = pickle.loads(pickle.dumps(posterior)).resume(2000)
    assert repr(resumed).startswith("Posterior(num_chains=32, num_draws=4000, converged=True")
    thinned = gibbs(key(0), X, 2, thin=2)
    assert_array_equal(np.asarray(resumed.draws.means)[:, 1::2], thinned.draws.means)


def test_format_1_checkpoint_resumes_with_its_stored_draws(tmp_path, posterior):
    archive = supplementary_values.DATA_DIRECTORY / "checkpoints_version_1.zip"
    shutil.unpack_archive(archive, tmp_path)
    resumed = supplementary_values.run_mixture(checkpoint=tmp_path / "mixture")
    means = np.asarray(resumed.draws.means)
    assert_array_equal(means[:4, :20], support.load_reference("checkpoints_version_1")["mixture"])
    assert resumed.converged
    assert_allclose(means.mean((0, 1)), np.mean(posterior.draws.means, (0, 1)), rtol=1e-3)


@pytest.mark.parametrize(
    ("means", "stds"), [([-1.2, 1.2], [1, 1]), ([0, 0], [1, 4])], ids=["overlapping", "equal means"]
)
def test_components_stay_distinct_under_label_switching(means, stds):
    # Exact quantiles leave no sampling error between the data's optimum and `means` and `stds`.
    quantiles = special.ndtri((np.arange(CLUSTER_SIZE) + 0.5) / CLUSTER_SIZE)
    posterior = gibbs(key(0), append_noise_column(np.outer(quantiles, stds) + means), 2)
    _, sampled_means, covariances = get_parameters(posterior.draws)
    if means[0] == means[1]:
        assert_allclose(np.sort(np.sqrt(covariances[..., 0, 0]).mean((0, 1))), stds, rtol=0.2)
    else:
        assert_allclose(sampled_means[..., 0].mean((0, 1)), means, atol=0.5)
    table = posterior.summary()
    assert table["r_hat"].max() <= 1.01
    assert min(table["ess_bulk"].min(), table["ess_tail"].min()) >= 400


def test_redundant_columns_do_not_change_the_posterior(posterior):
    slopes, intercepts = np.array([[0, 1, 2, 0], [0, 0, 0, 1]]), np.array([7, 0, 1, 0])
    x = X @ slopes + intercepts
    actual = gibbs(key(0), x, 2)
    weights, means, covariances = get_parameters(posterior.draws)
    assert_array_equal(actual.draws.weights, weights)
    assert_allclose(actual.draws.means, means @ slopes + intercepts, atol=1e-5)
    assert_allclose(actual.draws.covariances, slopes.T @ covariances @ slopes, 1e-5, 3e-3)
    differences = np.subtract(actual.log_prob(x), posterior.log_prob(X))
    assert np.ptp(differences) < 1e-3
    assert np.isfinite(actual.summary()["r_hat"]).all()
    assert_allclose(actual.to_arviz().observed_data["x"], x, atol=1e-5)
    repeated = gibbs(key(0), x, 2, prior=actual.prior)
    assert_allclose(np.asarray(repeated.draws.weights).mean((0, 1)), weights.mean((0, 1)), 0.02)


def test_default_prior_does_not_inflate_the_variances_of_distant_clusters():
    clusters = np.random.default_rng(0).normal(size=(2, CLUSTER_SIZE)) + np.c_[[-2e4, 2e4]]
    covariances = np.asarray(gibbs(key(0), append_noise_column(clusters), 2).draws.covariances)
    # The prior may add the sum of squares of 10 rows.
    assert_allclose(covariances[..., 0, 0].mean((0, 1)), clusters.var(1), rtol=10 / CLUSTER_SIZE)


def test_timestamps_with_a_narrow_cluster_keep_their_precision():
    offsets = np.random.default_rng(0).normal([[0], [100]], [[10], [0.01]], (2, CLUSTER_SIZE))
    table = gibbs(key(0), append_noise_column(1.7e9 + offsets), 2).summary("means")
    standard_errors = offsets.std(1) / np.sqrt(CLUSTER_SIZE)
    assert np.abs((table["mean"][::2] - 1.7e9 - offsets.mean(1)) / standard_errors).max() < 0.2
    assert_allclose(table["sd"][::2], standard_errors, rtol=0.05)


def make_starts(means, variances, num_repeats):
    """Return a batch of mixtures, from the means and variances of their first column."""
    means, variances = np.tile(means, (num_repeats, 1)), np.tile(variances, (num_repeats, 1))
    covariances = np.stack([variances, np.ones_like(variances)], -1)[..., None] * np.eye(2)
    return GaussianMixture(np.full(means.shape, 0.5), means[..., None] * [1, 0], covariances)


def test_chains_in_different_modes_warn():
    start = make_starts([[-6.0, 12], [-12, 6]], [[37.0, 1], [1, 37]], 16)
    x, prior = append_noise_column(make_three_clusters(len(X))), Prior(1, [0, 0], 0.01, 4, 4)
    with pytest.warns(js.ConvergenceWarning, match="chains disagree.*omit start"):
        assert not gibbs(key(0), x, 2, prior=prior, start=start, max_draws=4000).converged


def test_one_draw_of_many_batched_chains_matches_fewer_chains_and_uses_nested_rhat():
    x = append_noise_column(np.random.default_rng(0).normal([0, 8], 1, (CLUSTER_SIZE, 2)))
    options = {"prior": Prior(1, [4, 0], 0.1, 5, 1), "num_warmup": 10}
    expected = gibbs(key(0), x, 2, start=make_starts([[1.0, 7]], [[1.0, 1]], 32), **options)
    options |= {"num_chains": 2048, "num_superchains": 16, "num_draws": 1, "memory_budget": 2**22}
    actual = gibbs(key(0), x, 2, start=make_starts([[1.0, 7]], [[1.0, 1]], 16), **options)
    expected_means = np.asarray(expected.draws.means)[:, :1]
    assert_allclose(np.asarray(actual.draws.means)[:32], expected_means, atol=1e-5)
    assert actual.converged
    assert actual.summary()["nested_r_hat"].max() < 1.02
