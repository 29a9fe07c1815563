"""Every kernel of the pass over the data, for every covariance type, against float64 NumPy.

A GPU's kernels are ordinary XLA programs, so they run on any device.
"""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxstat._core.execution import Executor, RowPartition
from jaxstat._core.numerics import philox
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat.mixture import GaussianMixture
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian import kernels, kernels_gpu
from jaxstat.mixture._gaussian.conversion import convert_covariance
from jaxstat.mixture._model.capabilities import PassOptions
from jaxstat.mixture._model.expectation import (
    compute_expected_statistics,
    compute_log_likelihood,
    sample_statistics,
)
from jaxstat.mixture._model.speculation import prepare_speculation, specialize_dataset
from jaxstat.mixture._protocol import get_family
from tests import support

NUM_COMPONENTS, NUM_SAMPLES = 3, 400


@dataclasses.dataclass(frozen=True)
class Case:
    """Sizes for which `select_kernel` chooses `kernel`."""

    kernel: object
    platform: str
    dim: int
    # A CPU adds up one block of a GPU kernel row by row, where a GPU adds in a tree.
    num_rows: int = 401
    max_cancellation: float | None = None


CASES = {
    "centered": Case(kernels.run_centered, "cpu", 2, num_rows=9001),
    "centered-wide": Case(kernels.run_centered, "gpu", 21),
    "product": Case(kernels.run_product, "cpu", 7, num_rows=9001, max_cancellation=1e4),
    "gpu-fused": Case(kernels_gpu.run_fused, "gpu", 2),
    "gpu-two-stage": Case(kernels_gpu.run_two_stage, "gpu", 7),
    "gpu-product": Case(kernels_gpu.run_product, "gpu", 21, num_rows=4201, max_cancellation=1e4),
}
parametrize_kernels = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
parametrize_covariances = pytest.mark.parametrize("covariance", support.COVARIANCE_TYPES)
# Each is traced once for a case, whatever the values.
run_e_step = jax.jit(compute_expected_statistics)
prepare_gpu_product = jax.jit(prepare_speculation, static_argnames=("executor", "is_sampling"))


@jax.jit
def sample_statistics_batch(model, dataset, max_cancellation=None):
    keys = jax.random.split(jax.random.key(0), NUM_SAMPLES)
    keys = keys if dataset.platform == "cpu" else jax.vmap(philox.derive_key)(keys)
    sample = functools.partial(sample_statistics, max_cancellation=max_cancellation)
    return jax.vmap(sample, (0, None, None))(keys, model, dataset)


def make_problem(case, covariance, separation=1.0):
    """Return a mixture, rows from it, and the component that each row came from."""
    rng = np.random.default_rng(0)
    scale = separation / np.sqrt(case.dim)
    weights, means, covariances = support.make_random_mixture(
        rng, NUM_COMPONENTS, case.dim, covariance, scale
    )
    labels = rng.choice(NUM_COMPONENTS, case.num_rows, p=weights)
    noise = np.linalg.cholesky(covariances)[labels] @ rng.normal(size=(case.num_rows, case.dim, 1))
    return (weights, means, covariances), means[labels] + noise[..., 0], labels


def make_dataset(x, weights, labels, platform):
    """Build a dataset in NumPy, with only the column statistics that a pass reads."""
    num_missing = np.isnan(x).sum(1)
    order, median = np.argsort(num_missing, stable=True), np.nanmedian(x, 0)
    rows = DoubleWord.split(np.where(np.isnan(x), median, x)[order].T)
    observed_mask = ~np.isnan(x[order]).T if num_missing.any() else None
    labels = None if labels is None else np.int32(labels[order])
    weights = None if weights is None else np.float32(weights[order])
    fields = {field.name: None for field in dataclasses.fields(Dataset)} | {
        "source": RowPartition((rows, labels, observed_mask), weights=weights),
        "median": DoubleWord.split(median),
        "iqr": np.float32(stats.iqr(x, 0, nan_policy="omit")),
        "max_abs_deviation": np.float32(np.nanmax(np.abs(x - median), 0)),
        "max_missing_per_row": int(num_missing.max()),
        "platform": platform,
    }
    return jax.device_put(Dataset(**fields))


def build_inputs(case, covariance, mixture, x, weights=None, labels=None, is_sampling=False):
    model = convert_covariance(GaussianMixture(*mixture), covariance)
    dataset = make_dataset(x, weights, labels, case.platform)
    dataset = specialize_dataset(dataset, get_family(model), is_sampling=is_sampling)
    if case.kernel is kernels_gpu.run_product:
        dataset = prepare_gpu_product(model, dataset, Executor(2**30), is_sampling=is_sampling)
    return model, dataset


def compute_reference(x, mixture, labels):
    """Return the `(N, K)` responsibilities and the rows' log densities, given any known labels."""
    log_joint = support.compute_log_joint(x, *mixture)
    is_excluded = (labels[:, None] >= 0) & (labels[:, None] != np.arange(NUM_COMPONENTS))
    log_joint = np.where(is_excluded, -np.inf, log_joint)
    return special.softmax(log_joint, 1), special.logsumexp(log_joint, 1)


@jax.jit
def read_moments(statistics):
    whitened_means, _ = statistics.compute_mean_and_scatter()
    return statistics.transform.unwhiten_points(whitened_means), statistics.scatter


def assert_statistics(actual, counts, means, scatter, tolerance=2e-5):
    actual_means, actual_scatter = read_moments(actual)
    if actual.covariance in ("diag", "spherical"):
        scatter = scatter * np.eye(means.shape[1])
    assert_allclose(actual.counts, counts, rtol=tolerance)
    assert_allclose(actual_means.to_numpy() - means, 0, atol=tolerance)
    assert_allclose(actual_scatter, scatter, atol=tolerance * np.abs(scatter).max())


def assert_mean(samples, expected):
    """The tolerance is 4.5 standard errors, for up to hundreds of entries, plus rounding."""
    samples = np.asarray(samples, float)
    tolerance = 4.5 * samples.std(0) / np.sqrt(len(samples)) + 2e-5 * np.abs(expected).max()
    assert (np.abs(samples.mean(0) - expected) <= tolerance).all()


@parametrize_kernels
def test_each_case_selects_its_kernel(case):
    mixture, x, labels = make_problem(case, "full")
    inputs = build_inputs(case, "full", mixture, x, np.ones(case.num_rows), labels)
    choice = kernels.select_kernel(*inputs, PassOptions(is_batched=False))
    kernel = choice.product if case.max_cancellation else choice.centered
    assert getattr(kernel, "func", kernel) is case.kernel


@parametrize_covariances
@parametrize_kernels
def test_expected_statistics_match_float64(case, covariance):
    weights = np.random.default_rng(1).exponential(size=case.num_rows)
    # Clusters 10^7 standard deviations apart leave float32 no digits within a cluster.
    for separation in (1.0,) if case.max_cancellation else (1.0, 1e7):
        mixture, x, labels = make_problem(case, covariance, separation)
        labels[np.arange(case.num_rows) % 5 > 0] = -1
        model, dataset = build_inputs(case, covariance, mixture, x, weights, labels)
        actual, log_likelihood = run_e_step(model, dataset, max_cancellation=case.max_cancellation)
        responsibilities, log_densities = compute_reference(x, mixture, labels)
        assert_statistics(actual, *support.compute_moments(x, responsibilities * weights[:, None]))
        assert_allclose(log_likelihood.to_numpy(), weights @ log_densities, rtol=1e-6)
        has_common_transform = np.ptp(actual.transform.locations.high, axis=0).max() == 0
        assert has_common_transform == bool(case.max_cancellation)


@parametrize_covariances
def test_gpu_product_without_labels_matches_float64_or_returns_nan(covariance):
    case = CASES["gpu-product"]
    weights, no_labels = np.random.default_rng(1).exponential(size=case.num_rows), np.full(1, -1)
    mixture, x, _ = make_problem(case, covariance)
    model, dataset = build_inputs(case, covariance, mixture, x, weights)
    actual, log_likelihood = run_e_step(model, dataset, max_cancellation=1e4)
    responsibilities, log_densities = compute_reference(x, mixture, no_labels)
    assert_statistics(actual, *support.compute_moments(x, responsibilities * weights[:, None]))
    assert_allclose(log_likelihood.to_numpy(), weights @ log_densities, rtol=1e-6)

    mixture, x, _ = make_problem(case, covariance, separation=1e3)
    actual, log_likelihood = run_e_step(
        *build_inputs(case, covariance, mixture, x, weights), max_cancellation=1e4
    )
    assert np.isnan(actual.counts).all()
    assert np.isnan(log_likelihood.high)


def test_gpu_product_is_accurate_with_outliers_and_wide_components():
    case, no_labels = CASES["gpu-product"], np.full(1, -1)
    (weights, means, covariances), x, labels = make_problem(case, "full")
    rows_with_outlier, scaled_rows = (
        x.copy(),
        np.where(labels[:, None] == 0, 1e5 * (x - means[0]) + means[0], x),
    )
    rows_with_outlier[5, 7] = 1e6
    wide_covariances = covariances * np.array([1e10, 1, 1])[:, None, None]
    for rows, matrices in [(rows_with_outlier, covariances), (scaled_rows, wide_covariances)]:
        mixture = weights, means, matrices
        model, dataset = build_inputs(case, "full", mixture, rows, np.ones(case.num_rows))
        actual, log_likelihood = run_e_step(model, dataset, max_cancellation=1e4)
        responsibilities, log_densities = compute_reference(rows, mixture, no_labels)
        assert_allclose(actual.counts, responsibilities.sum(0), rtol=2e-5)
        assert_allclose(log_likelihood.to_numpy(), log_densities.sum(), rtol=1e-6)


@pytest.mark.parametrize("dim", [2, 7, 13, 33])
def test_gpu_log_likelihood_matches_float64_on_distant_clusters(dim):
    case = Case(None, "gpu", dim)
    mixture, x, _ = make_problem(case, "full", separation=1e7)
    actual = jax.jit(compute_log_likelihood)(*build_inputs(case, "full", mixture, x))
    assert_allclose(actual.to_numpy(), compute_reference(x, mixture, np.full(1, -1))[1].sum(), 1e-6)


# Sampling changes only the assignment, which does not depend on the covariance type.
@pytest.mark.parametrize(
    ("name", "covariance"),
    [
        ("centered", "tied"),
        ("centered-wide", "spherical"),
        ("product", "full"),
        ("gpu-fused", "full"),
        ("gpu-fused", "spherical"),
        ("gpu-two-stage", "tied"),
        ("gpu-two-stage", "diag"),
        ("gpu-product", "full"),
        ("gpu-product", "diag"),
    ],
)
def test_sampled_statistics_match_float64(name, covariance):
    case = dataclasses.replace(CASES[name], num_rows=min(CASES[name].num_rows, 4201))

    def sample(mixture, x, labels):
        model, dataset = build_inputs(case, covariance, mixture, x, None, labels, is_sampling=True)
        return sample_statistics_batch(model, dataset, case.max_cancellation)

    # With every label known, each sample has the same statistics.
    mixture, x, labels = make_problem(case, covariance, 1.0 if case.max_cancellation else 1e7)
    first_sample = jax.tree.map(lambda leaf: np.asarray(leaf)[0], sample(mixture, x, labels))
    assert_statistics(first_sample, *support.compute_moments(x, np.eye(NUM_COMPONENTS)[labels]))

    # Otherwise the counts are sums of independent categorical variables.
    mixture, x, labels = make_problem(case, covariance)
    labels[np.arange(case.num_rows) % 5 > 0] = -1
    counts = np.asarray(sample(mixture, x, labels).counts)
    probabilities, _ = compute_reference(x, mixture, labels)
    variances = (probabilities * (1 - probabilities)).sum(0)
    assert (counts.sum(1) == case.num_rows).all()
    assert_mean(counts, probabilities.sum(0))
    assert_allclose(counts.var(0), variances, rtol=4 * np.sqrt(2 / NUM_SAMPLES))


@pytest.mark.parametrize("max_weight", [1, 5, 1000])
def test_gpu_samples_a_label_for_each_copy_of_a_row(max_weight):
    case = CASES["gpu-fused"]
    mixture, x, _ = make_problem(case, "full")
    weights = np.random.default_rng(1).integers(max_weight + 1, size=case.num_rows)
    model, dataset = build_inputs(case, "full", mixture, x, weights, is_sampling=True)
    assert dataset.max_weight == 2 ** int(np.ceil(np.log2(max_weight)))
    counts = np.asarray(sample_statistics_batch(model, dataset).counts)
    probabilities, _ = compute_reference(x, mixture, np.full(1, -1))
    assert (counts.sum(1) == weights.sum()).all()
    assert_mean(counts, weights @ probabilities)
    variances = weights @ (probabilities * (1 - probabilities))
    assert_allclose(counts.var(0), variances, rtol=4 * np.sqrt(2 / NUM_SAMPLES))


def compute_incomplete_reference(x, weights, mixture):
    """Return the expected statistics and the log-likelihood, by conditioning row by row."""
    log_joint = np.empty((len(x), NUM_COMPONENTS))
    imputed = np.empty((*log_joint.shape, x.shape[1]))
    residuals = np.zeros((*imputed.shape, x.shape[1]))
    for k, (weight, mean, covariance) in enumerate(zip(*mixture, strict=True)):
        for pattern in np.unique(np.isnan(x), axis=0):
            rows, is_observed = (np.isnan(x) == pattern).all(1), ~pattern
            observed, marginal = (
                x[np.ix_(rows, is_observed)],
                covariance[np.ix_(is_observed, is_observed)],
            )
            gain = np.linalg.solve(marginal, covariance[is_observed])
            log_joint[rows, k] = np.log(weight) + stats.multivariate_normal(
                mean[is_observed], marginal
            ).logpdf(observed)
            imputed[rows, k] = mean + (observed - mean[is_observed]) @ gain
            residuals[rows, k] = covariance - covariance[:, is_observed] @ gain
    responsibilities = special.softmax(log_joint, 1) * weights[:, None]
    counts = responsibilities.sum(0)
    means = np.einsum("nk,nkd->kd", responsibilities, imputed) / counts[:, None]
    offsets = imputed - means
    scatter = np.einsum(
        "nk,nkde->kde", responsibilities, offsets[..., None] * offsets[..., None, :] + residuals
    )
    return (counts, means, scatter), weights @ special.logsumexp(log_joint, 1)


def remove_values(x):
    """Remove up to two values from each row; its first column is always observed."""
    is_missing = np.random.default_rng(2).random(x.shape) < 0.3
    return np.where(is_missing & (np.arange(x.shape[1]) > 0), np.nan, x)


@parametrize_covariances
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_expected_statistics_of_incomplete_rows_match_float64(platform, covariance):
    case, weights = Case(None, platform, 3), np.random.default_rng(1).exponential(size=401)
    for separation in (1.0, 1e7):
        mixture, x, _ = make_problem(case, covariance, separation)
        x = remove_values(x)
        model, dataset = build_inputs(case, covariance, mixture, x, weights)
        assert platform == "cpu" or len(dataset.missing_ranges) > 1
        actual, log_likelihood = run_e_step(model, dataset)
        expected, expected_log_likelihood = compute_incomplete_reference(x, weights, mixture)
        assert_statistics(actual, *expected)
        assert_allclose(log_likelihood.to_numpy(), expected_log_likelihood, rtol=1e-6)


@parametrize_covariances
def test_gpu_samples_of_incomplete_rows_have_the_expected_statistics(covariance):
    case = Case(None, "gpu", 3)
    mixture, x, _ = make_problem(case, covariance)
    x = remove_values(x)
    model, dataset = build_inputs(case, covariance, mixture, x, is_sampling=True)
    samples, (expected, _) = sample_statistics_batch(model, dataset), run_e_step(model, dataset)
    # All of these are in each component's whitened coordinates, so their means are comparable.
    for name in ("counts", "first_moment", "second_moment"):
        assert_mean(getattr(samples, name), np.asarray(getattr(expected, name)))


@pytest.mark.parametrize("name", ["centered", "product", "gpu-fused", "gpu-two-stage"])
def test_gradient_with_respect_to_means_matches_closed_form(name):
    case = dataclasses.replace(CASES[name], num_rows=401)
    mixture, x, _ = make_problem(case, "full")
    model, dataset = build_inputs(case, "full", mixture, x)

    def compute_total_log_likelihood(model):
        return compute_expected_statistics(model, dataset, max_cancellation=case.max_cancellation)[
            1
        ].rounded()

    responsibilities, _ = compute_reference(x, mixture, np.full(1, -1))
    offsets = np.einsum("nk,nkd->kd", responsibilities, x[:, None] - mixture[1])
    expected = np.linalg.solve(mixture[2], offsets[..., None])[..., 0]
    assert_allclose(
        jax.jit(jax.grad(compute_total_log_likelihood))(model).locations.high, expected, 1e-3, 1e-2
    )
