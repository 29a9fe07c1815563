"""Bags of trees against scikit-learn, ranger and the infinitesimal jackknife."""

import jax
import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_diabetes, make_friedman1

from jaxstat.ensemble import bag
from jaxstat.learners import TreeClassifier, TreeRegressor
from tests.support import load_reference

NUM_ROWS, NUM_MEMBERS = 150, 50
# The last column is irrelevant.
X, Y = make_friedman1(NUM_ROWS, 6, noise=1, random_state=0)
TEST_X, TEST_Y = make_friedman1(NUM_ROWS, 6, random_state=1)


@pytest.fixture(scope="module")
def forest():
    return bag(key(0, impl="rbg"), TreeRegressor(), X, Y, num_resamples=NUM_MEMBERS)


@pytest.mark.parametrize("name", ["diabetes", "breast_cancer"])
def test_out_of_bag_error_matches_scikit_learn_and_ranger(name):
    if name == "diabetes":
        learner, (x, y) = TreeRegressor(), load_diabetes(return_X_y=True, scaled=False)
    else:
        learner, (x, y) = TreeClassifier(), load_breast_cancer(return_X_y=True)
    lower, upper = load_reference("bagging")[name]
    error = bag(key(0), learner, x, y, num_resamples=500).out_of_bag(x, y).error
    assert lower < float(error) < upper


def test_members_do_not_depend_on_memory_budget_bag_size_or_jit(forest):
    @jax.jit
    def predict(x, y):
        rbg_key = key(0, impl="rbg")
        result = bag(rbg_key, TreeRegressor(), x, y, num_resamples=5, memory_budget=4000)
        return result.predict_members(TEST_X), result.predict(TEST_X)

    expected = np.asarray(forest.predict_members(TEST_X))[:5]
    member_predictions, predictions = predict(X, Y)
    assert_allclose(member_predictions, expected, atol=1e-5)
    assert_allclose(predictions, expected.mean(0), atol=1e-5)


def test_full_depth_tree_interpolates_exactly_the_rows_of_its_resample(forest):
    is_interpolated = np.isclose(forest.predict_members(X), Y, rtol=0, atol=1e-5)
    resamples = np.array([forest.resample(index) for index in range(NUM_MEMBERS)])
    assert_array_equal(is_interpolated, resamples > 0)


def test_new_key_and_data_compile_nothing(forest, compilations):
    forest.predict_members(X)
    new_key = key(1, impl="rbg")
    compilations.clear()
    bag(new_key, TreeRegressor(), TEST_X, TEST_Y, num_resamples=NUM_MEMBERS).predict_members(X)
    assert not compilations


def test_out_of_bag_importance_of_an_irrelevant_column_is_near_zero(forest):
    importances = np.asarray(forest.permutation_importance(key(1), X, Y))
    assert abs(importances[5]) < 0.05 * importances[3]


def test_standard_error_of_few_trees_is_close_to_that_of_many(forest):
    # B6.
    num_members, x = 2000, np.r_[X, TEST_X]
    large_forest = bag(key(0), TreeRegressor(), X, Y, num_resamples=num_members)
    errors, expected_errors = np.asarray(forest.std(x)), np.asarray(large_forest.std(x))
    assert (errors > 0).all()
    median_ratios = np.median((errors / expected_errors).reshape(2, NUM_ROWS), 1)
    assert ((median_ratios > 0.5) & (median_ratios < 2)).all()

    # With many members it is the bias-corrected estimate of Wager, Hastie and Efron (2014).
    predictions = np.asarray(large_forest.predict_members(x), float)
    predictions -= predictions.mean(0)
    covariances = (np.asarray(large_forest.model.counts, float) - 1).T @ predictions / num_members
    variances = (covariances**2).sum(0) - NUM_ROWS * predictions.var(0) / num_members
    assert_allclose(np.median(expected_errors**2 / variances), 1, atol=0.05)


def test_weight_scale_does_not_change_the_minimum_leaf_size():
    x, tree = np.arange(60.0), TreeRegressor(min_samples_leaf=10)

    def predict_first_member(weight):
        result = bag(key(0), tree, x, np.sin(x), sample_weight=np.full(60, weight), num_resamples=2)
        return result.member(0).predict(x)

    predictions = predict_first_member(64.0)
    assert_allclose(predictions, predict_first_member(1 / 64), atol=1e-6)
    assert 1 < len(np.unique(predictions)) <= 60 // 10
