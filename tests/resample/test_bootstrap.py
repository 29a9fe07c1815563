"""The bootstrap against enumeration, SciPy and closed forms."""

import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxstat as js
from jaxstat import resample as rs
from tests.support import load_reference, map_over_keys

# Tests share this sample size and the default number of resamples, and so their programs.
NUM_ROWS, NUM_RESAMPLES = 40, 2000
SKEWED = np.random.default_rng(0).exponential(size=NUM_ROWS)
# Four standard errors of a bootstrap standard error.
STANDARD_ERROR_RTOL = 4 / np.sqrt(2 * NUM_RESAMPLES)


def compute_correlation(pair):
    return jnp.corrcoef(*pair)[0, 1]


def compute_weighted_mean(x, weights):
    return jnp.average(x, weights=weights)


def compute_mean_duration(start, end):
    return (end - start).mean()


def make_scipy_result(result):
    return types.SimpleNamespace(bootstrap_distribution=np.asarray(result.replicates, float))


@pytest.fixture(scope="module")
def resample_indices():
    """The rows of each resample that `bootstrap` draws with key 0."""
    return map_over_keys(lambda key: rs.Bootstrap().indices(key, NUM_ROWS), NUM_RESAMPLES)


def assert_matches_numpy(result, values, resample_indices, reduce=np.mean):
    """Compare with `reduce(values)` on the same resamples."""
    standard_error = reduce(values[resample_indices], axis=1).std(ddof=1)
    assert_allclose(result.standard_error, standard_error, rtol=0.005)
    assert_allclose(result.estimate, reduce(values), rtol=0, atol=0.005 * standard_error)


def test_law_school_correlation_matches_complete_enumeration():
    reference, num_resamples = load_reference("resample")["law"], 200_000
    data = js.datasets.law()
    result = rs.bootstrap(key(0), compute_correlation, data, num_resamples=num_resamples)
    assert_allclose(result.estimate, reference["estimate"], rtol=1e-6)
    assert_allclose(result.acceleration, reference["exact"]["acceleration"], rtol=1e-4)
    actual = {"se": result.standard_error, "bias": result.bias}
    actual |= {method: result.interval(0.95, method) for method in ("percentile", "bca")}
    for name, value in actual.items():
        tolerance = 4 * np.sqrt(10_000 / num_resamples) * np.array(reference["sd_at_B_10000"][name])
        assert (np.abs(np.array(value) - reference["exact"][name]) < tolerance).all(), name


@pytest.mark.parametrize("method", ["percentile", "basic", "bca"])
def test_interval_matches_scipy_on_the_same_replicates(method):
    result = rs.bootstrap(key(0), jnp.std, SKEWED)
    expected = stats.bootstrap(
        (SKEWED,),
        np.std,
        method=method,
        n_resamples=0,
        bootstrap_result=make_scipy_result(result),
        confidence_level=0.9,
    )
    assert_allclose(result.interval(0.9, method), expected.confidence_interval, rtol=1e-4)
    assert_allclose(result.standard_error, expected.standard_error, rtol=1e-5)


def test_replicate_depends_only_on_key_and_index(resample_indices):
    result = rs.bootstrap(key(0), jnp.mean, SKEWED)
    assert_allclose(result.replicates, SKEWED[resample_indices].mean(1), rtol=1e-6)
    weighted = rs.bootstrap(
        key(0), compute_weighted_mean, SKEWED, num_resamples=50, weighted=True, memory_budget=5000
    )
    assert_allclose(weighted.replicates, np.asarray(result.replicates)[:50], rtol=1e-5)
    assert_allclose(weighted.acceleration, result.acceleration, rtol=1e-3)


def test_memory_budget_changes_no_draw_for_any_key_type():
    rbg_key = key(1, impl="rbg")
    for other_key in (jax.random.PRNGKey(1), rbg_key):
        result = rs.bootstrap(other_key, jnp.mean, SKEWED)
        assert_allclose(result.standard_error, SKEWED.std() / NUM_ROWS**0.5, STANDARD_ERROR_RTOL)
    batched = rs.bootstrap(
        rbg_key, compute_weighted_mean, SKEWED, num_resamples=50, weighted=True, memory_budget=5000
    )
    assert_allclose(batched.replicates, np.asarray(result.replicates)[:50], rtol=1e-5)


def test_new_key_data_and_level_compile_nothing(compilations):
    rs.bootstrap(key(0), jnp.mean, SKEWED).interval()
    compilations.clear()
    rs.bootstrap(key(1), jnp.mean, 2 * SKEWED).interval(0.9)
    assert not compilations


def test_cache_key_follows_the_values_that_a_statistic_closes_over(compilations):
    settings, factors = {"shift": 0.0}, np.ones(2)

    def compute_statistic(rows):
        return rows.mean() * factors + settings["shift"]

    for shift, factor in [(0.0, 1), (5.0, 1), (5.0, 2)]:
        settings["shift"], factors[1] = shift, factor
        result = jax.device_get(rs.bootstrap(key(0), compute_statistic, SKEWED))
        assert_allclose(result.estimate, compute_statistic(SKEWED), rtol=1e-6)
        assert_allclose(result.standard_error[1], factor * result.standard_error[0], rtol=1e-4)
    compilations.clear()
    rs.bootstrap(key(0), compute_statistic, SKEWED)
    rs.bootstrap(key(0), lambda rows: rows.mean() * np.array([1.0, 2.0]) + 5.0, SKEWED)
    assert not compilations


def test_frame_columns_can_be_indexed_by_name(resample_indices):
    def compute_statistic(rows):
        return (rows["end"] - rows["start"]).mean()

    columns = {"start": SKEWED, "end": 3 * SKEWED}
    frame = pl.DataFrame(columns)
    with_text = pd.DataFrame(columns).assign(state="text", day=pd.Timestamp(0))
    for data in (pd.DataFrame(columns), frame, with_text):
        result = rs.bootstrap(key(0), compute_statistic, data)
        assert_matches_numpy(result, 2 * SKEWED, resample_indices)
    result = rs.bootstrap(key(0), lambda x: x.mean(0), frame)
    assert_allclose(result.estimate, frame.mean().row(0), rtol=1e-6)
    with pytest.raises(KeyError, match="ned"):
        rs.bootstrap(key(0), lambda rows: rows["ned"].mean(), frame)


def test_bootstrap_runs_with_jit_disabled():
    x, scheme = SKEWED[:6], rs.Stratified(np.arange(6) % 2)
    with jax.disable_jit():
        result = rs.bootstrap(key(0), jnp.mean, x, num_resamples=3, scheme=scheme)
    indices = map_over_keys(lambda key: scheme.indices(key, 6), 3)
    assert_allclose(result.replicates, x[indices].mean(1), rtol=1e-6)


def test_pytree_statistic_of_paired_arrays_has_a_summary_table():
    x, y = js.datasets.law()

    def compute_statistic(x, y):
        return {"means": jnp.stack([x.mean(), y.mean()]), "high": (x > 600).any()}

    result = rs.bootstrap(key(0), compute_statistic, (pd.Series(x), y.tolist()))
    expected = np.array([x.std(), y.std()]) / np.sqrt(len(x))
    assert_allclose(result.standard_error["means"], expected, rtol=STANDARD_ERROR_RTOL)
    table = pickle.loads(pickle.dumps(result)).summary(0.9)
    assert table.rows == ("high", "means[0]", "means[1]")
    assert table["95%", "means[1]"] == np.asarray(result.interval(0.9)[1]["means"])[1]
    assert repr(result) == "BootstrapResult(num_resamples=2000)"


def test_interval_supports_jit_vmap_and_grad():
    def compute_upper_limit(scale):
        return rs.bootstrap(key(0), jnp.mean, scale * SKEWED).interval()[1]

    scales, expected = np.array([1.0, 2.0]), float(compute_upper_limit(1.0))
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_upper_limit)))(scales)
    assert_allclose(values, expected * scales, rtol=1e-4)
    assert_allclose(gradients, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["bayesian", "subsample", "stratified", "unequal groups", "equal groups"]
)
def test_standard_error_and_acceleration_match_the_influence_function(name):
    num_rows, num_resamples, rng = 240, 8000, np.random.default_rng(0)
    has_equal_groups = name == "equal groups"
    labels = rng.permutation(num_rows) % 40 if has_equal_groups else rng.integers(40, size=num_rows)
    labels = np.unique(labels, return_inverse=True)[1]
    x = rng.exponential(size=num_rows) + 3 * rng.exponential(size=40)[labels]
    scheme = {
        "bayesian": rs.Bayesian(),
        "subsample": rs.Subsample(0.2),
        "stratified": rs.Stratified(labels),
    }.get(name, rs.Grouped(labels))
    influence = x - x.mean()
    if name == "stratified":
        influence = x - (np.bincount(labels, x) / np.bincount(labels))[labels]
    elif "groups" in name:
        influence = np.bincount(labels, influence)
    weighted = name in ("bayesian", "unequal groups")
    statistic = compute_weighted_mean if weighted else jnp.mean
    result = rs.bootstrap(
        key(0), statistic, x, num_resamples=num_resamples, scheme=scheme, weighted=weighted
    )
    # A ratio of sums over unequal groups is linear in the groups only to first order.
    rtol = 4 / np.sqrt(2 * num_resamples) + (name == "unequal groups") / 40
    assert_allclose(result.standard_error, np.linalg.norm(influence) / num_rows, rtol=rtol)
    lower, upper = map(float, result.interval(0.6827, "percentile"))
    assert_allclose(upper - lower, 2 * float(result.standard_error), rtol=0.06)
    if name not in ("unequal groups", "stratified"):
        expected = (influence**3).sum() / (6 * (influence**2).sum() ** 1.5)
        assert_allclose(result.acceleration, expected, rtol=1e-3)


def test_two_sample_bca_interval_matches_scipy():
    samples = SKEWED[:12], 3 * np.random.default_rng(1).exponential(size=30)
    labels = np.repeat([0, 1], [12, 30])

    def compute_difference(x, labels):
        return jnp.mean(x, where=labels == 0) - jnp.mean(x, where=labels == 1)

    data = np.concatenate(samples), labels
    result = rs.bootstrap(key(0), compute_difference, data, scheme=rs.Stratified(labels))
    expected = stats.bootstrap(
        samples,
        lambda a, b: a.mean() - b.mean(),
        n_resamples=0,
        bootstrap_result=make_scipy_result(result),
    )
    assert_allclose(result.interval(), expected.confidence_interval, rtol=1e-4)


def test_stratified_jackknife_preserves_row_positions():
    rng = np.random.default_rng(1)
    x = np.append(0.3 * rng.normal(size=200), rng.lognormal(0, 1.2, 200))
    scheme = rs.Stratified(np.arange(400) >= 200)
    result = rs.bootstrap(key(0), lambda x: x[:200].mean() - x[200:].mean(), x, scheme=scheme)
    influence = np.append(x[:200] - x[:200].mean(), x[200:].mean() - x[200:])
    assert_allclose(result.acceleration, stats.skew(influence) / (6 * 20), atol=4 * 0.4 / 200)


def test_constant_and_heavily_tied_samples_have_finite_intervals(resample_indices):
    # R1.
    result = rs.bootstrap(key(0), jnp.mean, np.full(NUM_ROWS, 0.1))
    assert_allclose(result.interval(), 0.1, rtol=1e-6)
    assert float(result.standard_error) < 1e-7
    ratings = np.random.default_rng(0).choice(5, NUM_ROWS, p=[0.05, 0.1, 0.35, 0.3, 0.2]) + 1
    result = rs.bootstrap(key(0), jnp.median, ratings)
    assert_array_equal(result.interval(), (3, 4))
    assert_array_equal(result.replicates, np.median(ratings[resample_indices], 1))


def test_failed_replicates_are_counted_and_reported():
    # R3.
    x, y = np.array([1.0, 1, 1, 2, 3]), np.array([2.0, 1, 4, 3, 5])
    with pytest.warns(js.ConvergenceWarning, match=r"NaN or infinite on \d+ of 2000"):
        result = rs.bootstrap(key(0), compute_correlation, (x, y))
    is_failed = np.isnan(result.replicates)
    assert int(result.num_failed) == is_failed.sum() > 100
    finite_replicates = np.asarray(result.replicates)[~is_failed]
    assert_allclose(result.standard_error, finite_replicates.std(ddof=1), rtol=1e-5)
    expected = np.quantile(finite_replicates, [0.1, 0.9])
    assert_allclose(result.interval(0.8, "percentile"), expected, atol=1e-6)
    assert "num_failed" in repr(result)
    assert "num_failed" in repr(result.summary())


def test_unreliable_intervals_warn():
    result = rs.bootstrap(key(0), lambda x: (jnp.diff(x) > 0).mean(), np.arange(40.0))
    with pytest.warns(js.ConvergenceWarning, match="one side of the estimate"):
        result.interval()
    with pytest.warns(js.ConvergenceWarning, match="needs at least 19999 resamples"):
        result.interval(0.9999, "basic")


def compute_location_and_scale(x):
    return x.mean(), jnp.sqrt(((x - x[0]) ** 2).mean())


@pytest.mark.parametrize(
    ("shift", "scale", "dtype"),
    [(1.7e9, 1, float), (0, 1e-25, float), (0, 1e25, float), (1e6, 1, np.float32), (0, 1e4, int)],
)
def test_result_is_equivariant_to_shift_scale_and_dtype(shift, scale, dtype):
    x = np.round(16 * SKEWED)
    expected = rs.bootstrap(key(0), compute_location_and_scale, x)
    result = rs.bootstrap(key(0), compute_location_and_scale, (shift + scale * x).astype(dtype))
    result = pickle.loads(pickle.dumps(result))
    assert_allclose(np.array(result.standard_error) / scale, expected.standard_error, rtol=1e-4)
    limits = (np.array(result.interval(0.9, "basic")) - [shift, 0]) / scale
    assert_allclose(limits, expected.interval(0.9, "basic"), rtol=1e-4)


def test_integer_data_can_index_an_array(resample_indices):
    x = jnp.asarray(SKEWED)
    result = rs.bootstrap(key(0), lambda indices: x[indices].mean(), range(NUM_ROWS))
    assert_allclose(result.replicates, SKEWED[resample_indices].mean(1), rtol=1e-5)


def test_fixed_length_statistic_has_zero_acceleration(resample_indices):
    result = rs.bootstrap(key(0), lambda rows: rows.reshape(4, 10).mean(), jnp.asarray(SKEWED))
    assert_allclose(result.replicates, SKEWED[resample_indices].mean(1), rtol=1e-5)
    assert float(result.acceleration) == 0


def test_only_indices_and_masks_keep_an_integer_dtype():
    incomes = np.random.default_rng(0).integers(30_000, 90_000, NUM_ROWS)
    labels = np.arange(NUM_ROWS) % 2

    def compute_statistic(incomes, labels, mask):
        return jnp.mean(incomes * incomes * jnp.array([1.0, 2.0])[labels], where=mask)

    result = rs.bootstrap(key(0), compute_statistic, (incomes, labels, incomes > 40_000))
    expected = np.mean(incomes**2 * (1 + labels), where=incomes > 40_000)
    assert_allclose(result.estimate, expected, rtol=1e-5)


def test_constant_column_does_not_trigger_float64():
    x = np.c_[np.ones(NUM_ROWS), SKEWED]
    assert rs.bootstrap(key(0), lambda x: x.mean(0), x).estimate.dtype == np.float32


def test_callback_on_data_that_requires_float64_raises():
    def compute_on_host(x):
        shape = jax.ShapeDtypeStruct((), np.float32)
        return jax.pure_callback(lambda v: np.float32(v.std()), shape, x, vmap_method="sequential")

    with pytest.raises(ValueError, match="center and scale the data"):
        rs.bootstrap(key(0), compute_on_host, 1.7e9 + SKEWED)


@given(exponent=st.integers(0, 9), seed=st.integers(0, 2**31))
def test_difference_of_float64_columns_matches_numpy_at_any_scale(resample_indices, exponent, seed):
    rng = np.random.default_rng(seed)
    start = rng.uniform(0, 1000, NUM_ROWS)
    end = start + rng.exponential(10.0**-exponent, NUM_ROWS)
    result = rs.bootstrap(key(0), compute_mean_duration, (start, end))
    assert_matches_numpy(result, end - start, resample_indices)


def test_statistic_with_cancellation_runs_in_float64(resample_indices):
    years = 2000 + np.arange(NUM_ROWS) // 2
    result = rs.bootstrap(key(0), lambda x: (x * x).mean() - x.mean() ** 2, years)
    assert_matches_numpy(result, years, resample_indices, np.var)


def test_statistic_with_side_effects_takes_its_precision_from_the_data(resample_indices):
    def compute_statistic(start, end):
        jax.debug.callback(lambda: None)
        return compute_mean_duration(start, end)

    start = np.linspace(0, 1e6, NUM_ROWS)
    result = rs.bootstrap(key(0), compute_statistic, (start, start + 0.02 * SKEWED))
    assert_matches_numpy(result, 0.02 * SKEWED, resample_indices)
    assert rs.bootstrap(key(0), compute_statistic, (start, 3 * start)).estimate.dtype == np.float32


def test_int64_nanoseconds_are_not_rounded(resample_indices):
    epoch, jitter = 1_700_000_000_000_000_000, (100 * SKEWED).astype(np.int64)
    distant_times = epoch + np.arange(NUM_ROWS) * 10**15 + 1
    for start in (distant_times, np.full(NUM_ROWS, epoch)):
        result = rs.bootstrap(key(0), compute_mean_duration, (start, start + jitter))
        assert_matches_numpy(result, jitter, resample_indices)

    times = epoch + jitter
    result = rs.bootstrap(key(0), lambda times: jnp.stack([times.std(), times.mean()]), times)
    assert_allclose(result.estimate, [jitter.std(), epoch + jitter.mean()], rtol=1e-12)
    assert_allclose(result.standard_error[1], jitter.std() / NUM_ROWS**0.5, STANDARD_ERROR_RTOL)

    result = rs.bootstrap(key(0), lambda times: (times > epoch + 200).mean(dtype=float), times)
    assert_matches_numpy(result, jitter > 200, resample_indices)
    # The sum overflows int64.
    result = rs.bootstrap(key(0), jnp.sum, distant_times)
    assert_allclose(result.estimate, distant_times.sum(dtype=float))


def test_em_standard_errors_match_the_sandwich_formula_in_float64():
    x, shift = js.datasets.faithful()[:, 0], 1.7e9
    start = js.mixture.GaussianMixture([0.4, 0.6], shift + np.array([2, 4.3]), [0.1, 0.2])

    def refit(x, weights):
        return js.mixture.em(x, start, sample_weight=weights)

    result = rs.bootstrap(key(0), refit, shift + x, num_resamples=1000, weighted=True)
    assert result.replicates.converged.all()

    def compute_log_density(parameters):
        densities = stats.norm.pdf(x[:, None], parameters[1:3], np.sqrt(parameters[3:]))
        return np.log(densities @ [parameters[0], 1 - parameters[0]])

    def flatten_model(model):
        return np.r_[model.weights[0], model.means.ravel(), model.covariances.ravel()].astype(float)

    def differentiate(function, point):
        steps = 1e-4 * np.eye(5)
        return np.stack([function(point + h) - function(point - h) for h in steps], 1) / 2e-4

    optimum = flatten_model(result.estimate.model) - shift * np.array([0, 1, 1, 0, 0])
    hessian = differentiate(lambda p: differentiate(compute_log_density, p).sum(0), optimum)
    scores = differentiate(compute_log_density, optimum)
    expected = np.linalg.norm(np.linalg.solve(hessian, scores.T), axis=1)
    assert_allclose(flatten_model(result.standard_error.model), expected, rtol=0.15)


@pytest.fixture(scope="module")
def regression():
    """The motorcycle data, and a spline basis evaluated at the data and on a grid."""
    x, y = js.datasets.motorcycle()
    basis, grid = js.spline.BSpline.from_data(x, 7, spacing="quantile"), np.linspace(5, 55, 9)
    design, grid_design = np.split(np.asarray(basis(np.r_[x, grid]), float), [len(x)])
    return types.SimpleNamespace(
        x=x, y=y, basis=basis, grid=grid, design=design, grid_design=grid_design
    )


def test_spline_bands_match_least_squares_refits(regression):
    def predict(x, y, weights):
        fit = js.spline.fit(x, y, basis=regression.basis, tau=np.inf, sample_weight=weights)
        return fit.predict(regression.grid)

    x, y = regression.x, regression.y
    result = rs.bootstrap(key(0), predict, (x, y), num_resamples=200, weighted=True)
    weights = map_over_keys(lambda key: rs.Bootstrap().weights(key, len(x)), 200)
    refits = [
        regression.grid_design @ np.linalg.lstsq(regression.design * scale[:, None], y * scale)[0]
        for scale in np.sqrt(weights)
    ]
    expected = np.quantile(refits, [0.025, 0.975], axis=0)
    assert_allclose(result.interval(0.95, "percentile"), expected, atol=0.02)


def test_parametric_bootstrap_of_least_squares_matches_the_flat_prior_posterior(regression):
    y, num_resamples = regression.y, 4000
    pseudoinverse = np.linalg.pinv(regression.design)
    fitted_values = regression.design @ pseudoinverse @ y
    noise_std = np.std(y - fitted_values, ddof=len(pseudoinverse))
    smoother = regression.grid_design @ pseudoinverse

    def simulate(key, y):
        return fitted_values + noise_std * jax.random.normal(key, y.shape)

    result = rs.parametric_bootstrap(
        key(0), lambda y: jnp.dot(smoother, y), y, simulate, num_resamples=num_resamples
    )
    posterior = stats.norm(smoother @ y, noise_std * np.linalg.norm(smoother, axis=1))
    assert_allclose(result.standard_error, posterior.std(), rtol=4 / np.sqrt(2 * num_resamples))
    errors = np.array(result.interval(0.95, "percentile")) - posterior.interval(0.95)
    quantile_error = np.sqrt(0.025 * 0.975 / num_resamples) / stats.norm.pdf(1.96)
    assert np.abs(errors / posterior.std()).max() < 4 * quantile_error


X = np.arange(6.0)


@pytest.mark.parametrize(
    ("statistic", "data", "options", "message"),
    [
        (np.median, X, {}, "JAX cannot trace the statistic.*jax.numpy"),
        (lambda x: x[x > 1].mean(), X, {}, "JAX cannot trace"),
        (lambda x: float(x.sum()), X, {}, "JAX cannot trace"),
        (lambda x: None, X, {}, "must return real numbers"),
        ("mean", X, {}, "must be a function"),
        (compute_weighted_mean, X, {}, "pass weighted=True"),
        (compute_correlation, X, {"weighted": True}, r"must take \(data, weights\)"),
        (jnp.mean, X, {"scheme": rs.Bayesian()}, "pass weighted=True"),
        (jnp.mean, X, {"scheme": rs.Grouped([1, 1, 2])}, "groups has 3 entries.* 6 rows"),
        (jnp.mean, X, {"scheme": rs.Grouped([1] * 6)}, "one group"),
        (jnp.mean, X, {"scheme": rs.Subsample(1)}, "lower fraction"),
        (jnp.mean, X, {"scheme": rs.KFold()}, "must be a Scheme"),
        (jnp.mean, X, {"num_resamples": 10**12}, "GiB"),
        (compute_correlation, (X, X[1:]), {}, r"\[6, 5\] rows"),
        (jnp.mean, [1.0], {}, "at least 2 rows"),
        (jnp.mean, ["a", "b"], {}, "must be numeric"),
        (jnp.mean, [1, np.nan, 3, 4, 5, 6], {}, r"data\[1\] is nan"),
    ],
)
def test_invalid_input_raises(statistic, data, options, message):
    with pytest.raises(ValueError, match=message):
        rs.bootstrap(key(0), statistic, data, **options)
