"""The scikit-learn adapters, against scikit-learn's estimators and inside its meta-estimators."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import mixture
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxstat as js

FAITHFUL = pd.DataFrame(js.datasets.faithful(), columns=["length", "wait"])


@pytest.mark.parametrize(("covariance_type", "n_init"), [("tied", None), ("diag", 1)])
def test_mixture_attributes_and_scores_match_sklearn(covariance_type, n_init):
    weights = np.arange(272) % 3
    estimator = js.sklearn.GaussianMixture(
        2, covariance_type=covariance_type, n_init=n_init, random_state=0
    ).fit(FAITHFUL, sample_weight=weights)
    reference = mixture.GaussianMixture(
        2, covariance_type=covariance_type, reg_covar=0, tol=1e-12, means_init=[[2, 50], [4, 80]]
    ).fit(FAITHFUL.loc[FAITHFUL.index.repeat(weights)])
    for name in ("weights_", "means_", "covariances_"):
        assert_allclose(getattr(estimator, name), getattr(reference, name), 1e-4, strict=True)
    assert_allclose(estimator.model_.to_pandas()["mean[1]"], reference.means_[:, 1], 1e-4)
    for name in ("score", "bic", "aic", "predict_proba", "predict"):
        expected = getattr(reference, name)(FAITHFUL)
        assert_allclose(getattr(estimator, name)(FAITHFUL), expected, 1e-5, 1e-4)


def test_spline_drops_constant_column_and_pickles_float64():
    times, y = js.datasets.motorcycle()
    x = np.c_[np.ones(len(y)), times + 1.7e9]
    estimator = js.sklearn.SplineRegressor(tau=0.0).fit(x, y)
    assert_allclose(estimator.predict(x), np.polyval(np.polyfit(times, y, 1), times), 0, 1e-4)
    actual = pickle.loads(pickle.dumps(estimator)).predict(x, return_std=True)
    assert_array_equal(actual, estimator.predict(x, return_std=True), strict=True)
    assert not jax.enable_x64.value
    assert estimator.model_.table["edf", "y"] == pytest.approx(2)


def test_grid_search_accepts_frames_text_labels_and_weights():
    x, species = pd.DataFrame(np.float32(js.datasets.iris())), pd.Series(js.datasets.iris_species())
    pipeline = make_pipeline(StandardScaler(), js.sklearn.BaggingClassifier(random_state=0))
    grid = {"baggingclassifier__learner": [js.learners.Logistic(1e4), js.learners.Logistic(1)]}
    search = GridSearchCV(pipeline, grid, cv=KFold(3, shuffle=True, random_state=0), refit=False)
    weights = 1 + np.arange(150) % 2
    search.fit(x, species, baggingclassifier__sample_weight=weights)
    assert search.best_index_ == 1
    assert search.best_score_ > 0.9
    train, test = next(search.cv.split(x))  # The shapes that are compiled already.
    pipeline.set_params(**search.best_params_)
    pipeline.fit(x.iloc[train], species[train], baggingclassifier__sample_weight=weights[train])
    assert pipeline.predict(x.iloc[test])[0] == species[test[0]] == "setosa"


def test_default_stack_selects_linear_model_on_linear_data():
    x = np.float32(FAITHFUL[["length"]])
    y = 3 * x[:, 0] + np.random.default_rng(0).normal(0, 0.01, len(x))
    stack = js.sklearn.StackingRegressor(random_state=jax.random.key(0)).fit(x, y)
    assert stack.weights_[0] > 0.95
    assert_allclose(stack.predict(x), LinearRegression().fit(x, y).predict(x), 0, 0.01)


def test_default_classifier_stack_learns_an_interaction():
    rng = np.random.default_rng(0)
    x = np.float32(rng.integers(2, size=(300, 2)))
    y = (x[:, 0] != x[:, 1]) ^ (rng.random(300) < 0.1)
    stack = js.sklearn.StackingClassifier(cv=KFold(3), random_state=0).fit(x, y)
    assert stack.score(x, y) > 0.85


def test_stack_fits_duplicate_rows_with_sklearn_splitters():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(300, 2)).astype(np.float32)
    y = (x[:, 0] != x[:, 1]) ^ (rng.random(300) < 0.1)
    x = np.c_[x, x.prod(1)]
    learners = [js.learners.Logistic(1e4), js.learners.Logistic(0.1)]
    stack = js.sklearn.StackingClassifier(learners, cv=KFold(3), random_state=jax.random.PRNGKey(0))
    assert stack.fit(x, y).score(x, y) > 0.85
    groups = np.arange(300) // 100  # The folds of KFold(3), so the weights must be the same.
    expected = stack.weights_
    actual = stack.set_params(cv=GroupKFold(3)).fit(x, y, groups=groups).weights_
    assert_allclose(actual, expected, 0, 1e-4)
    with pytest.raises(ValueError, match="does not use groups"):
        stack.set_params(cv=3).fit(x, y, groups=groups)
    with pytest.raises(ValueError, match="such as TimeFold"):
        stack.set_params(cv=TimeSeriesSplit(3)).fit(x, y)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (js.sklearn.BaggingRegressor(), [js.learners.TreeRegressor()]),
        (js.sklearn.BaggingClassifier(), [js.learners.TreeClassifier()]),
        (
            js.sklearn.StackingClassifier(),
            [js.learners.Logistic(), js.learners.TreeClassifier(max_depth=4)],
        ),
    ],
)
def test_default_learners(estimator, expected):
    assert repr(estimator._list_learners()) == repr(expected)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (js.sklearn.BaggingRegressor(js.learners.Logistic()), "must be regressors"),
        (js.sklearn.StackingClassifier([("linear", js.learners.Linear())]), "must be classifiers"),
        (js.sklearn.BaggingRegressor(LinearRegression()), "is not a learner"),
    ],
)
def test_incompatible_learner_raises(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(FAITHFUL, np.arange(272) % 2)
