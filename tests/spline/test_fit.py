"""`spline.fit` against mgcv and dense float64 algebra.

The data pass is compiled for each number of rows, and the solver for each basis size and set of
options, so the tests share few of either.
"""

import itertools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from jax.random import key
from numpy.testing import assert_allclose
from scipy import interpolate, optimize, stats

import jaxstat as js
from jaxstat._core.pytree import replace
from jaxstat.spline import BSpline, fit
from jaxstat.spline._problem import SplineOptions
from jaxstat.spline._solver import fit_problem
from jaxstat.spline._validation import build_problem
from tests.spline import dense
from tests.support import load_reference

X, Y = js.datasets.motorcycle()
EXPECTED = load_reference("spline")
GRID, TOLERANCE = np.array(EXPECTED["grid"]), EXPECTED["tolerance"]
PADDED_NUM_ROWS = 500


def make_sine_data(num_rows=133, seed=0, noise_std=0.3):
    rng = np.random.default_rng(seed)
    x = rng.random(num_rows)
    return x, np.sin(2 * np.pi * x) + noise_std * rng.normal(size=num_rows)


def fit_padded(x, y, num_rows=PADDED_NUM_ROWS, **options):
    """Fit the data with rows of weight zero appended, up to `num_rows`."""
    weights = 1.0 * (np.arange(num_rows) < len(x))
    x, y = (np.resize(np.asarray(values, float), num_rows) for values in (x, y))
    return fit(x, y, sample_weight=weights, **options)


def evaluate_at(method, x):
    """Return `method(x)` for a few values of x, from the program compiled for `GRID`."""
    return np.asarray(method(np.resize(np.asarray(x, float), len(GRID))))[..., : np.size(x)]


@pytest.mark.parametrize("use_float64", [False, True])
def test_matches_mgcv_reml_fit(use_float64):
    expected = EXPECTED["pspline_reml"]
    with jax.enable_x64(use_float64):
        result = fit(X, Y)
        assert_allclose(result.basis.knots, expected["knots"], atol=1e-5)
        smoothing = float(result.noise_variance) / float(result.tau)
        assert_allclose(smoothing, expected["lambda"], rtol=TOLERANCE["lambda_rel"])
        assert_allclose(result.edf, expected["edf"], atol=TOLERANCE["edf_abs"])
        assert_allclose(result.noise_variance, expected["scale"], rtol=TOLERANCE["scale_rel"])
        scores = (np.asarray(result.predict(GRID)) - expected["fit"]) / expected["se"]
        assert np.abs(scores).max() < TOLERANCE["reml_fit_abs_in_se"]
        assert_allclose(result.std(GRID), expected["se"], rtol=TOLERANCE["reml_se_rel"])


@pytest.mark.parametrize(
    ("use_float64", "relative_tolerance"),
    [(False, 2e-5), (True, TOLERANCE["closed_form_abs_in_sd_y"])],
)
def test_matches_least_squares_and_closed_form_posterior(use_float64, relative_tolerance):
    expected = EXPECTED["least_squares"]
    tolerances = {"rtol": 0, "atol": relative_tolerance * Y.std()}
    with jax.enable_x64(use_float64):
        basis = BSpline.from_data(X, 7, spacing="quantile")
        assert_allclose(basis.knots, expected["knots"], rtol=1e-6)
        for prior in ("roughness", "identity"):
            result = fit(X, Y, basis=basis, prior=prior, tau=np.inf)
            assert_allclose(result.coefficients, expected["coefficients"], **tolerances)
            assert_allclose(result.std(GRID), expected["se"], **tolerances)
            assert_allclose(result.edf, 7, rtol=1e-5)
            assert_allclose(result.noise_variance, expected["sigma2_unbiased"], rtol=1e-5)
        for case in EXPECTED["bayes_identity_prior"]:
            variances = {"tau": case["tau"], "noise_variance": expected["sigma2_ml"]}
            result = fit(X, Y, basis=basis, prior="identity", **variances)
            assert_allclose(result.predict(GRID), case["mean"], **tolerances)
            assert_allclose(result.std(GRID), case["sd"], **tolerances)


@pytest.mark.parametrize(
    ("data", "num_basis", "padded_num_rows"),
    [
        ((X, Y), 200, 5000),
        (make_sine_data(5000), 200, 5000),
        (make_sine_data(200_000, noise_std=1e-4), 40, 200_000),
        (make_sine_data(12), 20, PADDED_NUM_ROWS),
    ],
    ids=["more functions than rows", "heavy smoothing", "low noise", "12 rows"],
)
def test_float32_matches_dense_float64(data, num_basis, padded_num_rows):
    x, y = data
    result = fit_padded(x, y, padded_num_rows, num_basis=num_basis)
    model = dense.make_spline_model(x, y, num_basis)
    tau, noise_variance = float(result.tau), float(result.noise_variance)
    expected_taus, expected_noise = model.maximize_evidence([2 * tau], 1.1 * noise_variance)
    assert_allclose([tau, noise_variance], [*expected_taus, expected_noise], rtol=0.01)

    mean, covariance, log_evidence = model.compute_posterior(expected_taus, expected_noise)
    grid = np.linspace(x.min(), x.max(), 101)
    design = dense.make_design(x, num_basis, grid)
    std = dense.compute_std(design, covariance)
    # Float32 rounds x, the knots and the coefficients: together, 8 epsilons of the range of y.
    errors = np.asarray(result.predict(grid)) - design @ mean
    assert (np.abs(errors) < 0.01 * std + 1e-6 * np.ptp(y)).all()
    assert_allclose(result.std(grid), std, rtol=0.002)
    log_evidence += dense.compute_flat_log_jacobian(num_basis)
    assert_allclose(result.log_evidence, log_evidence, atol=0.02, rtol=1e-5)


def test_linear_data_with_200_functions_gives_a_linear_fit():
    x, noise = make_sine_data(5000)[0], np.random.default_rng(1).normal(size=5000)
    design = dense.make_design(x, 200)
    y = 3 * x + noise - design @ np.linalg.lstsq(design, noise)[0]
    result, grid = fit_padded(x, y, 5000, num_basis=200), np.linspace(x.min(), x.max(), 101)
    assert_allclose(result.predict(grid), 3 * grid, atol=1e-4)
    assert_allclose(result.edf, 2, atol=0.01)


def test_fixed_tau_or_noise_variance_leaves_the_other_estimated():
    model = dense.make_spline_model(X, Y, 7)
    expected_noise = model.solve_score_equations(tau=50)[1]
    assert_allclose(fit(X, Y, num_basis=7, tau=50).noise_variance, expected_noise, rtol=1e-3)
    optimum = optimize.minimize_scalar(
        lambda log_tau: -model.compute_posterior([np.exp(log_tau)], 3000).log_evidence, (6, 7)
    )
    assert_allclose(fit(X, Y, num_basis=7, noise_variance=3000).tau, np.exp(optimum.x), rtol=1e-3)


def test_zero_tau_gives_linear_regression():
    expected = np.polyval(np.polyfit(X, Y, 1), GRID)
    assert_allclose(fit(X, Y, num_basis=7, tau=0).predict(GRID), expected, atol=1e-3)


@pytest.mark.parametrize(("level", "tau"), [(1e6, None), (1e4, 1e4)])
def test_identity_prior_with_a_large_mean_finds_the_global_maximum(level, tau):
    x, y = make_sine_data()
    model = dense.PenalizedRegression(dense.make_design(x, 7), y + level, [np.eye(7)])

    def compute_loss(log_noise):
        return -model.compute_posterior([tau or level**2], np.exp(log_noise)).log_evidence

    local_optima = [optimize.minimize_scalar(compute_loss, bounds=b) for b in [(-5, 5), (10, 30)]]
    optimum = min(local_optima, key=lambda local_optimum: local_optimum.fun)
    result = fit(x, y + level, num_basis=7, prior="identity", tau=tau)
    assert_allclose(result.noise_variance, np.exp(optimum.x), rtol=0.002)
    assert_allclose(result.log_evidence, -optimum.fun, atol=0.02)


@pytest.mark.parametrize("rank", [20, 5])
def test_matrix_prior_and_per_row_noise_match_a_gaussian_process(rank):
    factor, noise = np.random.default_rng(0).normal(size=(20, rank)), 100 + 20 * X
    result = fit(X, Y, prior=1e6 * factor @ factor.T, tau=1e-4, noise_variance=noise)
    features = dense.make_design(X, 20) @ factor
    kernel = 100 * features @ features.T
    smoother = kernel @ np.linalg.inv(kernel + np.diag(noise))
    mean, variance = smoother @ Y, np.diag(kernel - smoother @ kernel)
    marginal = stats.multivariate_normal(0 * Y, kernel + np.diag(noise))
    predictive = stats.norm(mean, np.sqrt(variance + noise))

    assert_allclose(result.predict(X), mean, atol=2e-3)
    assert_allclose(result.log_evidence, marginal.logpdf(Y), rtol=1e-5)
    assert_allclose(result.log_prob(X, Y, noise_variance=noise), predictive.logpdf(Y), rtol=1e-4)
    interval = result.interval(X, 0.8, "observation", noise_variance=noise)
    assert_allclose(interval, predictive.interval(0.8), atol=0.01)
    with pytest.raises(ValueError, match="noise_variance is required for the new rows"):
        result.log_prob(X, Y)


def make_additive_data():
    rng = np.random.default_rng(0)
    x = rng.random((PADDED_NUM_ROWS, 3))
    x[:, 1] = (x[:, 1] + x[:, 0]) / 2
    curves = np.sin(6 * x[:, 0]) + 5 * x[:, 1] ** 3 + np.cos(12 * x[:, 2])
    return x, 7 + curves + 0.3 * rng.normal(size=len(x))


def test_additive_model_has_one_tau_and_one_centered_curve_per_column():
    x, y = make_additive_data()
    result = fit(pd.DataFrame(x), pd.Series(y), num_basis=20)
    model = dense.make_additive_model(x, y, 20)
    taus, noise_variance = model.maximize_evidence([0.1, 0.1, 0.1], 0.1)
    mean, covariance, _ = model.compute_posterior(taus, noise_variance)
    assert_allclose(result.tau, taus, rtol=0.005)
    assert_allclose(result.noise_variance, noise_variance, rtol=0.005)
    assert_allclose(result.predict(x), model.design @ mean, atol=1e-3)
    assert_allclose(result.std(x), dense.compute_std(model.design, covariance), rtol=0.002)
    assert_allclose(result.intercept, y.mean(), rtol=1e-5)
    for column in range(3):
        design = model.design * ((np.arange(len(mean)) - 1) // 19 == column)
        term = result.term(column)
        assert_allclose(term.predict(x[:, column]), design @ mean, atol=1e-3)
        assert_allclose(term.std(x[:, column]), dense.compute_std(design, covariance), rtol=0.003)


def test_terms_can_differ_in_size_prior_and_tau():
    x, y = make_additive_data()
    priors, taus = ["identity", "roughness", np.eye(8)], [np.inf, 0, np.inf]
    result = fit(x, y, num_basis=[6, 7, 8], prior=priors, tau=taus)
    design = np.c_[dense.make_design(x[:, 0], 6), x[:, 1], dense.make_design(x[:, 2], 8)]
    assert_allclose(result.predict(x), design @ np.linalg.lstsq(design, y)[0], atol=1e-3)
    assert_allclose(result.edf, 14, atol=1e-3)


def make_two_frequency_data(seed):
    """Return data whose evidence often has one local maximum in tau for each frequency."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=PADDED_NUM_ROWS)
    low_frequency = np.sin(3 * x) * rng.uniform(0.3, 3)
    high_frequency = rng.uniform(0.1, 0.5) * np.sin(rng.uniform(25, 50) * x)
    return x, low_frequency + high_frequency + 0.5 * rng.normal(size=len(x))


def compute_profile_log_evidence(model, smoothing):
    """Return the maximum log evidence at fixed ratios of the noise variance to each tau."""
    penalty = sum(ratio * matrix for ratio, matrix in zip(smoothing, model.penalties, strict=True))
    squares = model.y @ model.y - model.cross @ np.linalg.solve(model.gram + penalty, model.cross)
    noise_variance = squares / (len(model.y) - len(penalty) + model.ranks.sum())
    return model.compute_posterior(noise_variance / smoothing, noise_variance).log_evidence


@pytest.mark.parametrize("num_terms", [1, 3])
def test_estimate_is_the_global_maximum_along_each_tau(num_terms):
    for seed in range(60):
        data = np.array([make_two_frequency_data(seed + 100 * term) for term in range(num_terms)])
        x, y = data[:, 0].T, data[:, 1].sum(0)
        result = fit_padded(x, y, num_basis=20) if num_terms == 1 else fit(x, y, num_basis=20)
        model, noise_variance = dense.make_additive_model(x, y, 20), float(result.noise_variance)
        # Beyond this bound a term is linear, and the dense algebra is ill-conditioned.
        smoothing = np.minimum(noise_variance / np.asarray(result.tau, float).reshape(-1), 1e9)
        maximum = compute_profile_log_evidence(model, smoothing)
        for term, tau in itertools.product(range(num_terms), np.logspace(-5, 2, 22)):
            alternative = np.where(np.arange(num_terms) == term, noise_variance / tau, smoothing)
            assert compute_profile_log_evidence(model, alternative) < maximum + 0.1


def test_several_responses_equal_separate_fits():
    responses = np.c_[Y, 1e6 + np.random.default_rng(0).normal(np.sin(X / 9), 0.1)]
    result = fit(X, responses, num_basis=20)
    assert result.sample(key(0), GRID, 3).shape == (3, len(GRID), 2)
    taus, coefficients = np.asarray(result.tau), np.asarray(result.coefficients)
    upper, log_prob = (
        np.asarray(result.interval(GRID)[1]),
        np.asarray(result.log_prob(X, responses)),
    )
    for index, y in enumerate(responses.T):
        expected, tolerances = fit(X, y), {"rtol": 0, "atol": 1e-4 * y.std()}
        assert_allclose(taus[index], expected.tau, rtol=1e-3)
        assert_allclose(coefficients[:, index], expected.coefficients, **tolerances)
        assert_allclose(upper[:, index], expected.interval(GRID)[1], **tolerances)
        assert_allclose(log_prob[:, index], expected.log_prob(X, y), atol=1e-3)


def test_derivative_intervals_and_samples_match_the_dense_posterior():
    result, model = fit(X, Y), dense.make_spline_model(X, Y, 20)
    mean, covariance, _ = model.compute_posterior([float(result.tau)], float(result.noise_variance))
    design = interpolate.BSpline(EXPECTED["pspline_reml"]["knots"], np.eye(20), 3)(GRID, 1)
    marginal = stats.norm(design @ mean, dense.compute_std(design, covariance))
    assert_allclose(result.interval(GRID, 0.9, derivative=1), marginal.interval(0.9), atol=2e-3)
    curves = np.asarray(result.sample(key(0), GRID, 20_000, derivative=1))
    scores = (curves - marginal.mean()) / marginal.std()
    assert stats.kstest(scores[:, 20], "norm").pvalue > 1e-3


def test_simultaneous_band_has_nominal_coverage():
    result = fit(X, Y)
    lower, upper = map(np.asarray, result.interval(GRID, 0.9, "simultaneous"))
    curves = np.asarray(result.sample(key(5), GRID, 20_000))
    coverage = ((curves > lower) & (curves < upper)).all(1).mean()
    assert abs(coverage - 0.9) < 4 * np.sqrt(0.09 / 4000 + 0.09 / 20_000)


def test_intervals_have_nominal_coverage_over_datasets():
    grid = np.linspace(0.02, 0.98, len(GRID))
    fits, true_curve = [fit(*make_sine_data(seed=s)) for s in range(300)], np.sin(2 * np.pi * grid)
    lower, upper = np.stack([result.interval(grid) for result in fits], 1)
    assert 0.93 < ((lower < true_curve) & (true_curve < upper)).mean() < 0.98
    lower, upper = np.stack([result.interval(grid, kind="observation") for result in fits], 1)
    new_y = np.random.default_rng(300).normal(true_curve, 0.3, lower.shape)
    assert 0.94 < ((lower < new_y) & (new_y < upper)).mean() < 0.96


def test_extrapolation_is_linear_with_increasing_std():
    result = fit(X, Y)
    for x in (np.linspace(2.4, -60, len(GRID)), np.linspace(57.6, 120, len(GRID))):
        slope = np.asarray(result.predict(x, derivative=1))[0]
        curve = np.asarray(result.predict(x))
        assert_allclose(curve - curve[0], (x - x[0]) * slope, atol=2e-3)
        assert (np.diff(result.std(x)) > 0).all()


@pytest.mark.parametrize(("num_rows", "noise_std"), [(12, 0.3), (300, 0.3), (300, 1e-4)])
def test_std_increases_in_a_gap(num_rows, noise_std):
    x = np.r_[np.linspace(0, 1 / 3, num_rows // 2), np.linspace(2 / 3, 1, num_rows // 2)]
    y = np.sin(2 * np.pi * x) + np.random.default_rng(0).normal(0, noise_std, num_rows)
    result = fit_padded(x, y, num_basis=20)
    gap_std, *data_stds = evaluate_at(result.std, [1 / 2, 1 / 6, 5 / 6])
    assert gap_std > max(data_stds)
    assert abs(evaluate_at(result.predict, 0.5)) < 3 * gap_std


@pytest.mark.parametrize(
    ("x_shift", "x_scale", "y_shift", "y_scale"), [(1.7e9, 3600, 1e6, 3), (0, -1e-20, 0, 1e-22)]
)
def test_fit_is_affine_equivariant(x_shift, x_scale, y_shift, y_scale):
    (x, y), grid = make_sine_data(), np.linspace(0, 1, len(GRID))
    original = fit(x, y)
    transformed = pickle.loads(pickle.dumps(fit(x_shift + x_scale * x, y_shift + y_scale * y)))
    interval = np.array(transformed.interval(x_shift + x_scale * grid), float)
    assert_allclose((interval - y_shift) / y_scale, original.interval(grid), atol=1e-4)
    assert_allclose(float(transformed.tau) / y_scale**2, original.tau, rtol=1e-3)


@pytest.mark.parametrize(("level", "slope"), [(1, -3), (0, 0), (1e6, 0), (1e6, 1)])
def test_noise_free_linear_data_is_reproduced(level, slope):
    x, grid = make_sine_data()[0], np.linspace(0, 1, len(GRID))
    result = fit(x, level + slope * x)
    assert_allclose(np.array(result.interval(grid), float) - level, [slope * grid] * 2, atol=1e-5)
    assert_allclose(result.edf, 2, atol=0.01)
    assert all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(result))


def test_weights_are_frequencies_and_zero_weight_rows_are_ignored():
    weights = np.zeros(PADDED_NUM_ROWS)
    weights[: len(X)] = np.random.default_rng(0).multinomial(len(X), np.full(len(X), 1 / len(X)))
    x, y = np.resize(X, len(weights)), np.resize(Y, len(weights))
    weighted = fit(np.where(weights, x, 1e300), np.where(weights, y, np.nan), sample_weight=weights)
    repeated = fit(np.repeat(x, weights.astype(int)), np.repeat(y, weights.astype(int)))
    assert_allclose(weighted.interval(GRID), repeated.interval(GRID), atol=5e-3)
    assert_allclose(weighted.log_evidence, repeated.log_evidence, rtol=1e-5)


@pytest.mark.parametrize(("platform", "num_terms"), [("cpu", 1), ("gpu", 1), ("cpu", 2)])
@pytest.mark.parametrize("has_six_values", [False, True], ids=["70% tied", "six values"])
def test_rounding_of_tied_rows_does_not_shrink_the_std(platform, num_terms, has_six_values):
    rng, num_rows = np.random.default_rng(0), 300_000
    x, is_tied = rng.random((num_rows, num_terms)), rng.random((num_rows, 1)) < 0.7
    x = np.round(5 * x) / 5 if has_six_values else np.where(is_tied, 0, x)
    y = np.sin(2 * np.pi * x).sum(1) + 0.3 * rng.normal(size=num_rows)
    problem = build_problem(x, y, SplineOptions(num_basis=12, tau=0.1, noise_variance=0.09))
    result = fit_problem(replace(problem, platform=platform))

    grid = np.linspace(0, 1, 41)[:, None] * x.max(0)
    combined = dense.make_additive_model(np.r_[x, grid], np.r_[y, np.zeros(len(grid))], 12)
    design, grid_design = np.split(combined.design, [num_rows])
    model = dense.PenalizedRegression(design, y, combined.penalties)
    mean, covariance, _ = model.compute_posterior([0.1] * num_terms, 0.09)
    std = dense.compute_std(grid_design, covariance)
    assert_allclose(result.std(grid), std, rtol=0.01)
    assert np.abs((np.asarray(result.predict(grid)) - grid_design @ mean) / std).max() < 0.02


def test_second_call_compiles_nothing(compilations):
    fit(X, Y).interval(GRID)
    compilations.clear()
    fit(*make_sine_data()).interval(np.linspace(0, 1, len(GRID)), 0.5)
    assert not compilations


def make_three_columns(last_column):
    x, y = make_additive_data()
    return {"x": np.c_[x[:, :2], last_column(x[:, 0])], "y": y}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": Y[1:]}, r"133 rows, but y has shape \(132,\)"),
        ({"y": np.where(X > 50, np.nan, Y)}, r"y\[126\] is nan"),
        ({"x": np.ones(133)}, "x is constant"),
        (make_three_columns(np.ones_like), "Column 2 of x is constant"),
        (make_three_columns(lambda column: 3 * column + 1), "collinear"),
        ({"x": np.round(X, -1).clip(max=40), "num_basis": 7, "tau": np.inf}, "too few distinct x"),
        ({"prior": np.diag(np.r_[-1, np.ones(19)])}, "positive semi-definite"),
        ({"prior": np.triu(np.ones((20, 20)))}, "transposed entry"),
        ({"prior": np.eye(3)}, "20 by 20"),
        ({"prior": "smooth"}, "prior must be one of"),
        ({"tau": -1}, "tau is -1"),
        ({"tau": [1, 2]}, "x has 1 columns"),
        ({"noise_variance": 0}, "noise_variance is 0"),
        ({"noise_variance": [1, 2]}, "each of the 133 rows"),
        ({"noise_variance": np.r_[1e-9, np.ones(132)]}, "precision of row 0"),
        ({"num_basis": 10**6}, "GiB"),
        ({"num_basis": 9, "basis": BSpline(np.arange(9))}, "not both"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"x": X, "y": Y} | options)


def test_too_few_residual_degrees_of_freedom_raise():
    with pytest.raises(ValueError, match="Too few rows"):
        fit_padded([0, 1], [3, 4])
    with pytest.raises(ValueError, match="must not be scaled to sum to 1"):
        fit(*make_sine_data(PADDED_NUM_ROWS), sample_weight=np.full(PADDED_NUM_ROWS, 1 / 500))
