"""`mixture.fit` on small data. Most cases share the shape (500, 3), and so their programs."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxstat as js
from jaxstat.mixture import Prior, fit
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.validation import validate_input
from tests import support
from tests.mixture.em_support import (
    assert_parameters_close,
    assert_reference_optimum,
    assert_reports_model_likelihood,
    compute_log_likelihood,
    pad_rows,
)
from tests.support import BLOB_LABELS, COVARIANCE_TYPES, get_parameters, make_blobs

NOISE = np.random.default_rng(0).normal(size=(500, 3))
X = NOISE + 5 * BLOB_LABELS[:, None]
# Two columns and a constant, a copy or a linear combination, as the first or the last column.
REDUNDANT_DATASETS = [
    np.insert(make_blobs(), index, offset + make_blobs() @ coefficients, 1)
    for offset, coefficients in [(7, [0, 0]), (0, [1, 0]), (100, [3, -1])]
    for index in (0, 2)
]


def fit_two_components(x, seed=0, sample_weight=None, **options):
    """Always pass weights, so that weighted and unweighted cases share their programs."""
    sample_weight = np.ones(len(x)) if sample_weight is None else sample_weight
    return fit(key(seed), x, np.int64(2), sample_weight=sample_weight, **options)


def assert_same_fit(actual, expected):
    assert_parameters_close(actual.model, get_parameters(expected.model), rtol=2e-4, atol=2e-4)


def assert_finite(result):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


def assert_blob_responsibilities(model, x):
    """Compare with float64 EM on the two informative columns."""
    expected = np.array([0.6, 0.4]), np.array([[0, 0], [5, 5]]), np.array([np.eye(2)] * 2)
    for _ in range(10):
        expected = support.run_em_step(make_blobs(), *expected)
    order = np.argsort(-np.asarray(model.weights))
    assert_allclose(
        np.asarray(model.responsibilities(x))[:, order],
        special.softmax(support.compute_log_joint(make_blobs(), *expected), 1),
        atol=1e-3,
    )


@pytest.mark.parametrize("seed", range(5))
def test_old_faithful_reaches_the_reference_optimum(seed):
    x = js.datasets.faithful()
    assert_reference_optimum(fit(key(seed), num_components=3, **pad_rows(x)), "faithful", x)


def test_one_component_has_the_sample_moments():
    x = js.datasets.iris()
    _, means, covariances = get_parameters(fit(key(0), x, 1).model)
    assert_allclose(means[0], x.mean(0), rtol=1e-6)
    assert_allclose(covariances[0], np.cov(x.T, bias=True), rtol=1e-4)


@settings(max_examples=4)
@given(seed=st.integers(0, 2**31), is_rounded=st.booleans())
def test_result_reports_the_likelihood_of_its_model(seed, is_rounded):
    rng = np.random.default_rng(seed)
    x = support.draw_rows(rng, *support.make_random_mixture(rng, 3, 3), 500)
    x = np.round(x) if is_rounded else x
    with support.ignore_convergence_warnings():
        result = fit_two_components(x, seed)
    assert_reports_model_likelihood(result, x, 2, "full")


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
def test_distant_clusters_keep_their_variances(covariance):
    x = (NOISE + np.where(BLOB_LABELS, 2e4, -2e4)[:, None]).astype(np.float32).astype(float)
    counts, _, scatter = support.compute_moments(x, np.eye(2)[BLOB_LABELS])
    expected = support.restrict_covariances(scatter / counts[:, None, None], counts, covariance)
    actual = get_parameters(fit_two_components(x, covariance=covariance).model)[2]
    assert_allclose(np.diagonal(actual, 0, 1, 2), np.diagonal(expected, 0, 1, 2), rtol=1e-3)


@pytest.mark.parametrize(
    ("shift", "transform"),
    [
        ([4e4, 0, 0], np.eye(3)),
        ([1e9, 1e9, 1e9], np.eye(3)),
        ([1e3, 0, 0], 1e-5 * np.eye(3)),
        ([0, 0, 0], 1e-3 * np.eye(3)),
        ([20, 0, 0], [[1, 1, 0], [1e-4, -1e-4, 0], [0, 0, 1]]),
    ],
    ids=["distant in one column", "distant in all", "narrow", "nested", "ill-conditioned"],
)
def test_cluster_covariance_is_recovered(shift, transform):
    cluster = NOISE[300:] @ transform
    model = fit_two_components(np.r_[NOISE[:300], cluster + shift]).model
    weights, _, covariances = get_parameters(model)
    whitening = np.linalg.inv(np.linalg.cholesky(np.cov(cluster.T, bias=True)))
    assert_allclose(whitening @ covariances[weights.argmin()] @ whitening.T, np.eye(3), atol=0.01)


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
@pytest.mark.parametrize("scale", [1e-5, 1e-25, 1e20, [1e-6, 1e6, 1]], ids=str)
def test_fit_is_scale_equivariant(scale, covariance):
    if covariance == "spherical" and np.ndim(scale):
        scale = -1e6
    scale = np.broadcast_to(scale, 3)
    expected = get_parameters(fit_two_components(X, covariance=covariance).model)
    model = fit_two_components(X * scale, covariance=covariance).model
    order = slice(None, None, int(np.sign(scale[0])))
    weights, means, covariances = (parameter[order] for parameter in get_parameters(model))
    assert_array_equal(np.arange(2)[order][model.predict(X * scale)], BLOB_LABELS)
    assert_allclose(weights, expected[0], atol=1e-5)
    assert_allclose(means / scale, expected[1], atol=1e-4)
    assert_allclose(covariances / np.outer(scale, scale), expected[2], atol=1e-4)


def test_timestamps_keep_their_precision():
    offsets = 10 * NOISE + 100 * BLOB_LABELS[:, None]
    result = fit_two_components(1.7e9 + offsets)
    expected = [offsets[:300].mean(0), offsets[300:].mean(0)]
    for copy in (result, pickle.loads(pickle.dumps(result)), jax.jit(lambda value: value)(result)):
        assert_allclose(copy.model.means - 1.7e9, expected, atol=0.001)
        assert_array_equal(copy.model.predict(1.7e9 + offsets), BLOB_LABELS)


@pytest.mark.parametrize(
    ("x", "first_weight"), [(np.round(X), 1), (X, 151)], ids=["rounded", "repeated"]
)
def test_nondegenerate_fit_is_preferred(x, first_weight):
    for seed in range(5):
        result = fit_two_components(x, seed, np.r_[first_weight, np.ones(499)])
        assert not np.any(result.collapsed)
        assert np.linalg.eigvalsh(result.model.covariances).min() > 0.3


def test_unavoidable_collapse_warns():
    x = np.random.default_rng(0).integers(2, size=(500, 2)).astype(float)
    with pytest.warns(js.ConvergenceWarning, match="collapsed"):
        result = fit(key(0), num_components=3, **pad_rows(x))
    assert np.any(result.collapsed)
    assert_finite(result)


@pytest.mark.parametrize("x", REDUNDANT_DATASETS)
def test_redundant_column_does_not_change_responsibilities(x):
    assert_blob_responsibilities(fit_two_components(x).model, x)


def test_float32_batch_under_vmap_and_a_small_memory_budget():
    datasets = np.stack([X, X * np.nan, *REDUNDANT_DATASETS]).astype(np.float32)
    fit_batch = jax.jit(jax.vmap(lambda x: fit(key(0), x, 2, memory_budget=400_000)))
    batch = jax.device_get(fit_batch(datasets))
    results = [jax.tree.map(lambda leaf, i=i: leaf[i], batch) for i in range(len(datasets))]
    assert batch.converged.tolist() == [True, False] + [True] * len(REDUNDANT_DATASETS)
    assert_same_fit(results[0], fit_two_components(X))
    for result, x in zip(results[2:], datasets[2:], strict=True):
        assert_blob_responsibilities(result.model, x)


@pytest.mark.parametrize("covariance", ["tied", "diag", "spherical"])
def test_constant_column_is_supported(covariance):
    x = np.c_[np.full(500, 1.7e9), make_blobs()]
    model = fit_two_components(x, covariance=covariance).model
    assert_array_equal(np.argsort(-np.asarray(model.weights))[model.predict(x)], BLOB_LABELS)


@pytest.mark.parametrize("distance", [1e2, 1e6, 1e12])
def test_outlier_is_flagged_and_clusters_are_recovered(distance):
    x = np.r_[make_blobs()[1:], [[distance, distance]]]
    with pytest.warns(js.ConvergenceWarning, match=r"Components \[2\] collapsed"):
        result = fit(key(0), num_components=3, **pad_rows(x))
    assert_array_equal(result.model.predict(x), np.r_[BLOB_LABELS[1:], 2])
    expected = np.cov(make_blobs()[300:].T, bias=True)
    assert_allclose(get_parameters(result.model)[2][1], expected, atol=0.01)
    assert result.converged
    assert_finite(result)


def test_integer_weights_equal_repeated_rows():
    weights = np.random.default_rng(1).multinomial(500, np.full(500, 1 / 500))
    x = np.where(weights[:, None] > 0, X, [np.nan, 1e300, 0])
    weighted = fit_two_components(x, 0, weights.astype(float))
    repeated = fit_two_components(np.repeat(x, weights, 0), 1)
    assert_same_fit(weighted, repeated)
    assert_allclose(weighted.bic, repeated.bic, rtol=1e-6)


def test_starts_follow_the_weights_at_any_scale():
    rng = np.random.default_rng(0)
    x = np.r_[X[::5], rng.normal(0, 30, (400, 3))]
    weights = np.r_[10 ** rng.uniform(5.5, 6, 100), 10 ** rng.uniform(-6, -5, 400)]
    unscaled, scaled = (fit_two_components(x, 0, weights * scale) for scale in (1, 1e-8))
    assert_array_equal(np.asarray(unscaled.model.predict(x))[:100], BLOB_LABELS[::5])
    assert_same_fit(scaled, unscaled)
    assert_allclose(scaled.log_likelihood, 1e-8 * float(unscaled.log_likelihood), rtol=1e-5)


def test_cluster_of_many_rows_with_small_weights_is_not_degenerate():
    x = X + 15 * BLOB_LABELS[:, None]
    result = fit_two_components(x, 0, np.where(BLOB_LABELS, 1e-3, 1))
    assert_allclose(get_parameters(result.model)[1][1], x[300:].mean(0), atol=1e-4)


def test_prior_gives_the_posterior_mode():
    model = fit_two_components(X, prior=Prior([3, 3], [2, 2, 2], 0.5, 20, 30)).model
    responsibilities = special.softmax(support.compute_log_joint(X, *get_parameters(model)), 1)
    counts, means, scatter = support.compute_moments(X, responsibilities)
    shrinkage = (0.5 / (counts + 0.5))[:, None]
    scales = 30 * np.eye(3) + scatter
    scales += np.einsum("kd,ke->kde", counts[:, None] * shrinkage * (means - 2), means - 2)
    expected = (
        (counts + 2) / 504,
        means - shrinkage * (means - 2),
        scales / (20 + counts + 5)[:, None, None],
    )
    assert_allclose(counts, [300, 200], atol=1)
    assert_parameters_close(model, expected, rtol=2e-4, atol=2e-4)


def test_components_with_different_priors_keep_their_order():
    result = fit_two_components(X, prior=Prior([1, 60], [2, 2, 2], 0.5, 20, 30))
    assert_allclose(result.model.weights, np.array([200, 359]) / 559, atol=0.002)
    trace = np.asarray(result.trace)
    assert trace[-1] > trace.max() - 0.01


def test_second_call_compiles_nothing(compilations):
    fit_two_components(X).model.predict(X)
    compilations.clear()
    fit_two_components(X[::-1] + 1, 1).model.predict(X + 1)
    assert not compilations


def test_reaching_max_steps_warns():
    with pytest.warns(js.ConvergenceWarning, match="did not converge in 3 steps"):
        assert not fit_two_components(NOISE, max_steps=3).converged


def test_fewer_rows_than_columns_are_flagged_and_stop_early():
    x = np.random.default_rng(2).normal(size=(20, 30)) + 3 * (np.arange(20) % 2)[:, None]
    with pytest.warns(js.ConvergenceWarning, match="collapsed"):
        result = fit(key(0), x, 2)
    assert np.all(result.collapsed)
    assert result.converged
    assert result.num_steps <= 12
    weights, means, _ = get_parameters(result.model)
    factors = np.asarray(result.model.cholesky_factors, float)
    expected = compute_log_likelihood(x, weights, means, factors @ factors.mT)
    assert_allclose(result.log_likelihood, expected, atol=0.05)


@given(step=st.floats(1e-3, 1e3), offset=st.floats(-1e6, 1e6), column=st.integers(0, 2))
def test_discrete_column_bounds_only_its_variance(step, offset, column):
    continuous = make_blobs() + 10 * BLOB_LABELS[:, None]
    x = np.insert(continuous, column, offset + step * BLOB_LABELS, 1)
    result = fit_two_components(x)
    assert not np.any(result.collapsed)
    scales = np.insert([1.0, 1.0], column, step)
    for label, covariance in enumerate(get_parameters(result.model)[2] / np.outer(scales, scales)):
        expected = np.cov((x / scales)[label == BLOB_LABELS].T, bias=True)
        expected[column], expected[:, column], expected[column, column] = 0, 0, 1 / 12
        assert_allclose(covariance, expected, atol=1e-4)


def test_grid_step_is_that_of_all_rows_or_of_the_heaped_values():
    noise = np.random.default_rng(0).normal(size=20_000)
    sparse, off_grid = np.zeros_like(noise), np.round(noise)
    sparse[[7, 901, 3333]], off_grid[11] = [2, 5, 15], 1 / np.pi
    cases = [(np.round(noise, 1), 0.1), (np.round(3 * noise) / 7 + 100, 1 / 7), (sparse, 1)]
    heaped = np.where(np.arange(len(noise)) % 10, np.round(noise), np.round(noise, 2))
    cases += [(noise, 0), (np.maximum(noise, 0), 0), (off_grid, 1), (heaped, 1)]
    for values, expected in cases:
        assert_allclose(
            build_dataset(validate_input(values.astype(np.float32))).grid_step, expected, rtol=1e-3
        )


def make_blobs_with_value(value):
    x = make_blobs()
    x[7, 1] = value
    return x


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.tile([[0, 1], [1, 2]], (300, 1)), {"num_components": 3}, "only 2 distinct rows"),
        (make_blobs(), {"sample_weight": np.arange(500) == 3}, "only 1 distinct rows"),
        (np.empty((0, 2)), {}, "no rows"),
        (np.empty((5, 0)), {}, "no columns"),
        (make_blobs_with_value(np.inf), {}, r"x\[7, 1\] is inf"),
        (make_blobs_with_value(np.nan), {"missing": False}, r"x\[7, 1\] is nan"),
        (make_blobs_with_value(1e60), {}, r"x\[7, 1\] is 1e\+60, but must be finite in float32"),
        (
            np.ma.masked_greater(make_blobs_with_value(99), 50),
            {"missing": False},
            r"x\[7, 1\] is nan",
        ),
        (make_blobs() * 1e-60, {}, "Column 0 .* rescale"),
        (
            pd.DataFrame({"a": [1, 2], "label": ["u", "v"]}),
            {},
            "'label' of x .* the text 'u' in row 0",
        ),
        ([[1, 2], [3]], {}, "rows of one length"),
        (np.zeros((3, 3, 3)), {}, r"shape \(3, 3, 3\)"),
        (make_blobs() * 1j, {}, "complex"),
        (make_blobs(), {"num_components": 0}, "num_components must be an integer"),
        (make_blobs(), {"num_components": 2.5}, "num_components must be an integer"),
        (make_blobs(), {"covariance": "diagonal"}, "covariance must be one of"),
        (make_blobs(), {"sample_weight": np.ones(3)}, "x has 500 rows"),
        (make_blobs(), {"sample_weight": -np.ones(500)}, r"sample_weight\[0\] is -1"),
        (make_blobs(), {"sample_weight": np.zeros(500)}, "zero everywhere"),
        (make_blobs(), {"prior": Prior(1, 0, 1, 3, 1)}, "2 columns, but the prior"),
        (make_blobs(), {"tolerance": -1}, "tolerance is -1"),
        (make_blobs(), {"num_starts": 10**10}, "GiB"),
        (make_blobs(), {"key": 0}, "jax.random.key"),
    ],
)
def test_invalid_input_raises(x, options, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"key": key(0), "x": x, "num_components": 2} | options)
