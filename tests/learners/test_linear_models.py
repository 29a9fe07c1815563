"""Linear and logistic regression against scikit-learn, also where float32 cannot resolve `x`.

Most tests fit float64 data of one shape with explicit weights, so they share compiled programs.
"""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import cross_val_predict

import jaxstat as js
from jaxstat._core.numerics import float64
from jaxstat.learners import Columns, Linear, Logistic
from tests.support import fit_learner

NUM_ROWS, NUM_COLUMNS = 300, 5
RNG = np.random.default_rng(0)
COVARIATES, NOISE = RNG.normal(size=(NUM_ROWS, 3)), RNG.normal(size=NUM_ROWS)
START_TIMES, DURATIONS = 1.7e9 + RNG.uniform(0, 3e7, NUM_ROWS), RNG.uniform(0, 60, NUM_ROWS)
YEARS = RNG.uniform(1990, 2020, (NUM_ROWS, 1))
TIMESTAMPS = np.c_[START_TIMES, START_TIMES + DURATIONS, COVARIATES]
DIFFERENCED = np.c_[(START_TIMES - 1.7e9) / 1e7, TIMESTAMPS[:, 1] - START_TIMES, COVARIATES]
Y = DURATIONS / 6 + COVARIATES[:, 0] + NOISE
IRIS = np.c_[np.tile(js.datasets.iris(), (2, 1)), NOISE]
SPECIES = np.tile(js.datasets.iris_species(), 2)
UNIT_WEIGHTS, POISSON_WEIGHTS = np.ones(NUM_ROWS), RNG.poisson(1, NUM_ROWS)


def fit_weighted(learner, x, y, weights=UNIT_WEIGHTS):
    return fit_learner(learner, x, y, weights)


def make_reference_classifier(solver="newton-cg"):
    return LogisticRegression(tol=1e-10, solver=solver)


@pytest.mark.parametrize("ridge", [0, 300])
def test_linear_matches_sklearn_at_extreme_scales(ridge):
    x, y = load_diabetes(return_X_y=True, scaled=False)
    x, y = x[:NUM_ROWS, [0, 2, 4, 5, 8]], y[:NUM_ROWS]
    reference = Ridge(ridge, solver="svd").fit(x, y, POISSON_WEIGHTS)
    scales = 1 if ridge else np.logspace(-12, 12, NUM_COLUMNS)
    transformed = (x + np.array([1.7e9, 0, 0, 0, 0])) * scales
    frame = pd.DataFrame(np.where(np.c_[POISSON_WEIGHTS > 0], transformed, np.nan))
    predictor = fit_weighted(Linear(ridge), frame, (y + 1e9).tolist(), POISSON_WEIGHTS)
    coefficients = np.asarray(predictor.coefficients)
    assert_allclose(predictor.predict(transformed) - 1e9, reference.predict(x), atol=2e-3)
    assert_allclose(coefficients * scales, reference.coef_, rtol=1e-3)
    actual = predictor.intercept + transformed @ coefficients
    assert_allclose(actual - 1e9, reference.predict(x), atol=2e-3)


def test_rank_deficient_linear_fit_has_minimum_norm():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 40)), rng.normal(size=(30, 2))
    x = (x - x.mean(0)) / x.std(0)
    duplicated_and_constant = np.c_[x[:, :3], x[:, :1], np.zeros((30, 36))]
    for design in (x, duplicated_and_constant):
        expected = np.linalg.lstsq(design, y - y.mean(0), 1e-9)[0]
        assert_allclose(fit_learner(Linear(), design + 5, y).coefficients, expected, atol=2e-5)


def test_linear_retains_every_direction_that_float64_resolves():
    powers, sums = np.arange(1, 5), COVARIATES.sum(1) + 1e-9 * DURATIONS
    near_copy = np.where(np.arange(NUM_ROWS) == 1, TIMESTAMPS[:, 1], START_TIMES)
    for x, well_conditioned in (
        (TIMESTAMPS, DIFFERENCED),
        (np.c_[YEARS**powers, DURATIONS], np.c_[((YEARS - 2005) / 15) ** powers, DURATIONS]),
        (np.c_[COVARIATES, sums, COVARIATES[:, 0]], np.c_[COVARIATES, DURATIONS]),
        (
            np.c_[START_TIMES, near_copy, COVARIATES],
            np.c_[DIFFERENCED[:, 0], near_copy - START_TIMES, COVARIATES],
        ),
    ):
        predictor = fit_weighted(Linear(), x, Y)
        expected = LinearRegression().fit(well_conditioned, Y).predict(well_conditioned)
        actual = predictor.predict(x)
        assert_allclose(actual, expected, atol=1e-4)
        assert_allclose(predictor.intercept + x @ predictor.coefficients, actual, atol=1e-4)
    expected = Ridge(1e4, solver="svd").fit(TIMESTAMPS, Y).coef_
    assert_allclose(fit_weighted(Linear(1e4), TIMESTAMPS, Y).coefficients, expected, atol=1e-6)


@pytest.mark.parametrize("num_classes", [2, 3])
def test_logistic_matches_sklearn(num_classes):
    y = SPECIES if num_classes == 3 else np.where(SPECIES == "virginica", SPECIES, "other")
    reference = make_reference_classifier().fit(IRIS, y, 2 * POISSON_WEIGHTS)
    predictor = fit_weighted(Logistic(0.5), IRIS, y, POISSON_WEIGHTS)
    expected_coefficients = reference.coef_.T.squeeze()
    assert_allclose(predictor.predict_proba(IRIS), reference.predict_proba(IRIS), atol=2e-4)
    assert_array_equal(predictor.predict(IRIS), reference.predict(IRIS))
    assert_allclose(predictor.coefficients, expected_coefficients, atol=1e-3)
    assert_allclose(predictor.intercept, reference.intercept_.squeeze(), atol=5e-3)
    assert predictor.coefficients.shape == expected_coefficients.shape
    assert predictor.intercept.shape == expected_coefficients.shape[1:]

    # The default prior has standard deviation 2.5 on standardized columns, in any units.
    standardized = IRIS / np.sqrt(np.cov(IRIS.T, fweights=POISSON_WEIGHTS, ddof=0).diagonal())
    expected = reference.fit(standardized, y, 2.5**2 * POISSON_WEIGHTS).predict_proba(standardized)
    transformed = IRIS * [1e-9, 1, 1e9, 1, 1] + [0, 1.7e9, 0, 0, 0]
    actual = fit_weighted(Logistic(), transformed, y, POISSON_WEIGHTS).predict_proba(transformed)
    assert_allclose(actual, expected, atol=2e-4)


def test_logistic_with_many_classes_matches_sklearn():
    rng, learner = np.random.default_rng(0), Logistic(1)
    y = np.arange(400) % 200
    x = rng.normal(size=(200, 2))[y] + 0.3 * rng.normal(size=(400, 2))
    expected = make_reference_classifier().fit(x, y).predict_proba(x)
    assert_allclose(fit_learner(learner, x, y).predict_proba(x), expected, atol=1e-5)
    # No array may grow with the square of the number of classes.
    features = learner.prepare(x)
    program = str(jax.make_jaxpr(lambda: learner.fit(jax.random.key(0), features, y))())
    assert "[200,199]" not in program
    assert "[199,200]" not in program


def test_logistic_resolves_difference_of_timestamps():
    labels = Y + 2 * COVARIATES[:, 1] ** 2 > 7
    reference = make_reference_classifier("newton-cholesky")
    # These weights make the reference's penalty negligible.
    expected = reference.fit(DIFFERENCED, labels, 1e9 * UNIT_WEIGHTS).predict_proba(DIFFERENCED)
    actual = fit_weighted(Logistic(0), TIMESTAMPS, labels).predict_proba(TIMESTAMPS)
    assert_allclose(actual, expected, atol=1e-4)
    # The default prior treats the duration as a separate standardized column.
    standardized = DIFFERENCED / DIFFERENCED.std(0)
    reference.fit(standardized, labels, 2.5**2 * UNIT_WEIGHTS)
    actual = fit_weighted(Logistic(), TIMESTAMPS, labels).predict_proba(TIMESTAMPS)
    assert_allclose(actual, reference.predict_proba(standardized), atol=1e-3)


def test_unpenalized_logistic_warns_on_separable_classes():
    with pytest.warns(js.ConvergenceWarning, match="linearly separable"):
        assert not fit_weighted(Logistic(0), IRIS, SPECIES == "setosa").converged


def test_correctly_classified_outlier_does_not_affect_logistic_members():
    x, y = js.datasets.iris()[50:, :2], np.arange(100) // 50
    with_outlier = np.r_[x[:-1], [[1e6, 3]]]
    bag = js.ensemble.bag(jax.random.key(0), Logistic(1), with_outlier, y, num_resamples=6)
    for index, actual in enumerate(np.asarray(bag.predict_members(x, probabilities=True))):
        weights = np.asarray(bag.resample(index))[:-1]
        expected = make_reference_classifier().fit(x[:-1], y[:-1], weights).predict_proba(x)
        assert_allclose(actual, expected, atol=2e-4)


def test_labels_of_any_type_are_predicted_after_loading(tmp_path):
    is_setosa = SPECIES == "setosa"
    days = pd.Series(pd.to_datetime(np.where(is_setosa, "2020-01-01", "2021-01-01"), utc=True))
    text = np.where(is_setosa, "a", "bc").astype(np.dtypes.StringDType())
    for y in text, days, days.dt.tz_convert("Asia/Tokyo"):
        js.save(tmp_path / "model", fit_weighted(Logistic(), IRIS, y))
        assert list(map(str, js.load(tmp_path / "model").predict(IRIS))) == list(map(str, y))
    text = text.astype(np.dtypes.StringDType(na_object=None))
    text[1] = None
    with pytest.raises(ValueError, match=r"y\[1\] is missing"):
        fit_weighted(Logistic(), IRIS, text)


@pytest.mark.parametrize("learner", [Linear(1), Logistic()], ids=repr)
def test_gradient_with_respect_to_weights_matches_finite_differences(learner, x64):
    x, y = js.datasets.iris()[50:, :2], np.arange(100) // 50
    features, direction = learner.prepare(x), np.random.default_rng(0).normal(size=100)

    @jax.jit
    @jax.value_and_grad
    def compute_coefficient(step):
        predictor = learner.fit(jax.random.key(0), features, y, 2 + step * direction)
        return predictor.coefficients[0].max()

    expected = (float(compute_coefficient(1e-4)[0]) - float(compute_coefficient(-1e-4)[0])) / 2e-4
    assert_allclose(compute_coefficient(0.0)[1], expected, rtol=1e-5)


def test_resamples_and_folds_resolve_difference_of_timestamps():
    learner, folds = Columns(Linear(), [0, 1, 2]), js.resample.LeaveOneOut()
    result = js.ensemble.cross_validate(jax.random.key(0), learner, TIMESTAMPS, Y, folds=folds)
    expected = cross_val_predict(LinearRegression(), DIFFERENCED[:, :3], Y, cv=folds)
    assert_allclose(result.predictions, expected, atol=1e-4)
    bag = js.ensemble.bag(jax.random.key(0), learner, TIMESTAMPS, Y, num_resamples=2)
    for index, actual in enumerate(np.asarray(bag.predict_members(TIMESTAMPS))):
        reference = LinearRegression().fit(DIFFERENCED[:, :3], Y, np.asarray(bag.resample(index)))
        assert_allclose(actual, reference.predict(DIFFERENCED[:, :3]), atol=1e-4)
    with pytest.raises(ValueError, match="float32, which cannot resolve"):
        jax.eval_shape(bag.predict, TIMESTAMPS)


@given(st.integers(0, 2**32 - 1), st.booleans())
def test_predictions_are_invariant_to_affine_column_transforms(seed, is_collinear):
    rng = np.random.default_rng(seed)
    x, new_x = rng.normal(size=(2, NUM_ROWS, NUM_COLUMNS))
    y = x[:, 0] + x[:, 1] + NOISE
    for rows in (x, new_x) * is_collinear:
        rows[:, 1] = rows[:, 0] + 1e-6 * rows[:, 1]
    scales = 10 ** rng.uniform(-12, 12, NUM_COLUMNS)
    shifts = rng.normal(size=NUM_COLUMNS) * (1e3 if is_collinear else 1e9)
    for learner, targets, method in (Linear(), y, "predict"), (Logistic(), y > 0, "predict_proba"):
        expected = getattr(fit_weighted(learner, x, targets), method)(new_x)
        predictor = fit_weighted(learner, (x + shifts) * scales, targets)
        assert_allclose(getattr(predictor, method)((new_x + shifts) * scales), expected, atol=1e-4)


def test_traced_rows_raise_only_if_float32_cannot_resolve_fit():
    with pytest.raises(ValueError, match="float32, which cannot resolve"):
        jax.eval_shape(fit_weighted(Linear(), TIMESTAMPS, Y).predict, TIMESTAMPS)
    x = np.c_[START_TIMES, np.round(DURATIONS, 1), COVARIATES]
    predictor = fit_weighted(Linear(), x, Y)
    assert_allclose(jax.jit(predictor.predict)(x), predictor.predict(x), atol=1e-4)


def test_float64_split_on_device_equals_split_on_host(monkeypatch):
    expected = float64.ExactDoubleWord.from_host(TIMESTAMPS.T, None, has_low=True)
    monkeypatch.setattr(float64, "should_transfer_first", lambda values: True)
    actual = float64.ExactDoubleWord.from_host(TIMESTAMPS.T, None, has_low=True)
    jax.tree.map(assert_array_equal, actual, expected)
