"""Bags against least-squares refits, closed forms and test sets."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal

import jaxstat as js
from jaxstat import resample as rs
from jaxstat._core.user_code.callables import iterate_equations
from jaxstat.ensemble import bag, bias_variance
from jaxstat.learners import Linear, Logistic
from tests.ensemble.nearest_neighbor import NearestNeighbor

# Tests share these sizes, and so their programs.
NUM_ROWS, NUM_MEMBERS = 200, 12


def simulate_regression(num_rows=NUM_ROWS, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(num_rows, 3))
    return x, x @ [1, 2, 0] + rng.normal(size=num_rows)


X, Y = simulate_regression()


def bag_linear(x=X, y=Y, **options):
    return bag(key(0), Linear(), x, y, **{"num_resamples": NUM_MEMBERS} | options)


def get_resamples(result):
    return np.array([result.resample(index) for index in range(result.num_members)], float)


def add_intercept(x):
    return np.c_[np.ones(len(x)), x]


def refit_members(resamples, x, y):
    """Return the weighted least-squares coefficients of each resample, with the intercept first."""
    design = add_intercept(x)
    return np.array([np.linalg.lstsq(design * s[:, None], y * s)[0] for s in np.sqrt(resamples)])


def test_predictions_and_diagnostics_follow_from_weighted_member_fits():
    # B1: with three members, a quarter of the rows are never out of bag.
    weights = np.random.default_rng(1).choice([0, 0.5, 1, 2], NUM_ROWS)
    is_used = weights > 0
    x, y = np.where(is_used[:, None], X, np.nan), np.where(is_used, Y, np.nan)
    result = pickle.loads(pickle.dumps(bag_linear(x, y, num_resamples=3, sample_weight=weights)))
    resamples = get_resamples(result)
    assert not resamples[:, ~is_used].any()
    member_predictions = refit_members(resamples, X, Y) @ add_intercept(X).T
    assert_allclose(result.predict_members(X), member_predictions, atol=1e-5)
    assert_allclose(result.member(2)(X), member_predictions[2], atol=1e-5)
    assert_allclose(result.predict(X), member_predictions.mean(0), atol=1e-5)

    expected = np.ma.array(member_predictions, mask=resamples > 0).mean(0)[is_used]
    out_of_bag = result.out_of_bag(x, y)
    assert expected.mask.sum() > 20
    assert_array_equal(out_of_bag.num_members, (resamples == 0).sum(0))
    assert_allclose(np.asarray(out_of_bag.predictions)[is_used], expected.filled(np.nan), atol=1e-5)
    expected_error = np.ma.average((expected - y[is_used]) ** 2, weights=weights[is_used])
    assert_allclose(out_of_bag.error, expected_error, rtol=1e-5)

    for center, diversity in ((0, result.diversity(X)), (Y, result.diversity(X, Y))):
        covariance = np.cov(member_predictions - center, ddof=0)
        variance, correlation = float(diversity.variance), float(diversity.correlation)
        assert_allclose(variance, covariance.trace() / 3, rtol=1e-5)
        assert_allclose(correlation, (covariance.sum() / covariance.trace() - 1) / 2, rtol=1e-5)
        bag_variance = js.theory.variance_of_mean(variance**0.5, correlation, 3)
        assert_allclose(bag_variance, (member_predictions - center).mean(0).var(), rtol=1e-5)


@given(st.integers(-6, 12))
def test_weight_scale_changes_no_resample(exponent):
    scale, weights = 10.0**exponent, np.arange(NUM_ROWS) % 4.0
    unscaled, scaled = (bag_linear(num_resamples=3, sample_weight=weights * s) for s in (1, scale))
    assert_allclose(scaled.resample(2), np.asarray(unscaled.resample(2)) * scale, rtol=1e-6)
    assert_allclose(scaled.out_of_bag(X, Y).error, unscaled.out_of_bag(X, Y).error, rtol=1e-4)


def test_saved_bags_keep_their_resamples_under_another_random_stream(tmp_path):
    js.save(tmp_path / "bag.npz", bag_linear())
    with jax.threefry_partitionable(False):
        saved = js.load(Path(__file__).parents[1] / "data" / "bags_version_1.npz")
        saved["current"] = js.load(tmp_path / "bag.npz")
        resamples = {name: get_resamples(saved[name]) for name in ("current", "plain", "weighted")}
    for name in ("current", "plain"):
        predictions = refit_members(resamples[name], X, Y) @ add_intercept(X).T
        expected = np.ma.array(predictions, mask=resamples[name] > 0).mean(0).filled(np.nan)
        assert_allclose(saved[name].out_of_bag(X, Y).predictions, expected, atol=1e-4)
    for name in ("plain", "weighted"):
        assert_array_equal(resamples[name], saved[f"{name} resamples"])
    assert_allclose(saved["weighted"].std(X[:20]), saved["weighted std"], rtol=1e-4)
    with pytest.raises(ValueError, match="format 1 with an RBG key"):
        saved["rbg"].out_of_bag(X, Y)


def test_out_of_bag_error_with_balanced_class_weights_matches_the_test_error():
    def simulate(num_rows, seed):
        is_rare = np.arange(num_rows) < num_rows // 10
        x = np.random.default_rng(seed).normal(size=(num_rows, 3)) + is_rare[:, None]
        return x, is_rare.astype(float), np.where(is_rare, 5, 5 / 9)

    (x, y, weights), (test_x, test_y, test_weights) = simulate(NUM_ROWS, 0), simulate(20_000, 1)
    result = bag_linear(x, y, num_resamples=100, sample_weight=weights)
    out_of_bag = result.out_of_bag(x, y)
    assert np.asarray(out_of_bag.num_members).min() > 15
    errors = (np.asarray(result.predict(test_x)) - test_y) ** 2
    expected = np.average(errors, weights=test_weights)
    standard_error = np.std(test_weights * (errors - expected)) / np.sqrt(NUM_ROWS)
    assert_allclose(out_of_bag.error, expected, atol=4 * standard_error)


def test_standard_errors_use_full_precision_products():
    program = jax.make_jaxpr(bag_linear().std)(X[:20])
    precisions = {
        equation.params["precision"]
        for equation in iterate_equations(program.jaxpr)
        if equation.primitive.name == "dot_general"
    }
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}


def test_repeated_rows_bias_the_out_of_bag_error_unless_they_are_grouped():
    # B2.
    rng, groups = np.random.default_rng(0), np.arange(1000) // 10
    x, y = rng.normal(size=(100, 3))[groups], rng.integers(2, size=100)[groups]
    ungrouped_error, grouped_error = (
        float(bag(key(0), NearestNeighbor(True), x, y, scheme=scheme).out_of_bag(x, y).error)
        for scheme in (rs.Bootstrap(), rs.Grouped(groups))
    )
    assert ungrouped_error < 0.01
    assert abs(grouped_error - 0.5) < 4 * 0.05


def test_overlapping_events_bias_the_out_of_bag_error_unless_they_are_purged():
    # B8. Each response is the standardized sum of the noise of the next ten bars.
    num_events, rng = 5000, np.random.default_rng(0)
    times, noise = np.arange(num_events), rng.normal(size=(11, num_events + 9))
    y, *test_ys = np.lib.stride_tricks.sliding_window_view(noise, 10, axis=1).sum(2) / np.sqrt(10)

    def compute_errors(result):
        test_error = np.mean((np.asarray(result.predict(times)) - test_ys) ** 2)
        return float(result.out_of_bag(times, y).error), test_error

    def bag_events(scheme):
        return bag(key(0), NearestNeighbor(), times, y, num_resamples=200, scheme=scheme)

    out_of_bag_error, test_error = compute_errors(bag_events(rs.Bootstrap()))
    assert out_of_bag_error < 0.6 * test_error
    purged = bag_events(rs.Sequential(times, times + 9, fraction="uniqueness"))
    # A mean of squares of ten-bar sums has a relative standard error of √(2 * 6.7 / N).
    assert_allclose(*compute_errors(purged), rtol=4 * np.sqrt(13.4 / num_events))


def test_sequential_bag_with_no_out_of_bag_rows_raises():
    times = np.arange(NUM_ROWS)
    result = bag_linear(scheme=rs.Sequential(times, times + 9))
    with pytest.raises(ValueError, match='fraction="uniqueness"'):
        result.out_of_bag(X, Y)
    with pytest.raises(ValueError, match="requires independent rows"):
        result.std(X)


@pytest.mark.parametrize("labels", [["dog", "cat", "ant"], [7, -1, -3], [2**40, 0.1, 0]])
def test_labels_keep_their_values_and_classes_are_sorted(labels):
    # B4, and B1 for labels.
    codes = np.where(np.arange(NUM_ROWS) == 0, 2, X[:, 0] > 0)
    y = pd.Series(np.array(labels)[codes])
    result = bag(key(0), NearestNeighbor(classifies=True), X, y, num_resamples=4)
    assert result.classes.tolist() == sorted(labels)
    extreme_x = np.resize([[-3.0, 0, 0], [3, 0, 0]], X.shape)
    assert result.predict(extreme_x).tolist()[:2] == labels[:2]
    assert result.predict(extreme_x, vote=True).tolist()[:2] == labels[:2]
    assert_array_equal(np.asarray(result.predict_proba(extreme_x)).argmax(1)[:2], [2, 1])
    assert set(np.ravel(result.predict_members(X)).tolist()) <= set(labels)
    out_of_bag = result.out_of_bag(X, y)
    is_scored = np.asarray(out_of_bag.num_members) > 0
    assert_array_equal(pd.isna(out_of_bag.predictions), ~is_scored)
    expected_error = np.mean((out_of_bag.predictions != y)[is_scored])
    assert_allclose(out_of_bag.error, expected_error, rtol=1e-6)


def test_votes_are_counted_and_ties_are_broken_uniformly():
    # B5.
    y, test_x = np.random.default_rng(0).integers(2, size=NUM_ROWS), simulate_regression(4000, 1)[0]
    result = bag(key(0), Logistic(), X, y, num_resamples=2)
    probabilities = np.asarray(result.predict_members(test_x, probabilities=True))
    assert_allclose(result.predict_proba(test_x), probabilities.mean(0), atol=1e-6)
    votes = probabilities.argmax(2).mean(0)
    assert_allclose(np.asarray(result.predict_proba(test_x, vote=True))[:, 1], votes, atol=1e-6)
    labels, is_tied = np.asarray(result.predict(test_x, vote=True)), votes == 0.5
    assert_array_equal(labels[~is_tied], votes[~is_tied])
    assert is_tied.sum() > 400
    assert abs(labels[is_tied].mean() - 0.5) < 4 * np.sqrt(0.25 / is_tied.sum())
    assert_array_equal(result.predict(test_x[::-1], vote=True), labels[::-1])


@pytest.mark.parametrize("name", ["bootstrap", "subsample", "grouped", "weighted"])
def test_standard_error_of_linear_bag_matches_the_sandwich_formula(name):
    y, groups, weights = Y, np.arange(NUM_ROWS), np.ones(NUM_ROWS)
    if name == "grouped":
        groups = np.random.default_rng(1).integers(60, size=NUM_ROWS)
        y = Y + 2 * np.random.default_rng(2).normal(size=60)[groups]
    elif name == "weighted":
        weights = np.arange(NUM_ROWS) % 4
    design = add_intercept(X)
    solver = np.linalg.solve(design.T * weights @ design, design.T)
    influence = design[:20] @ solver * (y - design @ solver @ (weights * y)) * weights
    expected = np.linalg.norm(influence @ (groups[:, None] == np.unique(groups)), axis=1)
    scheme = {"subsample": rs.Subsample(0.3), "grouped": rs.Grouped(groups)}.get(name)
    sample_weight = weights if name == "weighted" else None
    result = bag_linear(X, y, num_resamples=2000, scheme=scheme, sample_weight=sample_weight)
    # The formula holds to first order in 4 coefficients over at least 60 resampled units.
    assert_allclose(result.std(X[:20]), expected, rtol=4 / np.sqrt(2 * 2000) + 4 / 60)


def test_member_without_a_rare_dummy_or_an_outlier_fits_the_other_rows():
    # B7.
    x = X.copy()
    x[:, 2], x[1, 1] = np.arange(NUM_ROWS) == 0, 1e8
    result = bag_linear(x)
    resamples = get_resamples(result)
    assert (resamples[:, :2] == 0).any(0).all()
    expected = refit_members(resamples, x, Y)
    predictions = np.asarray(result.predict_members(x))
    assert_allclose(predictions[:, 2:], expected @ add_intercept(x)[2:].T, atol=1e-3)
    coefficients = np.array([result.member(index).coefficients for index in range(NUM_MEMBERS)])
    assert_allclose(coefficients[:, 2], expected[:, 3], atol=1e-3)


def test_permutation_importance_is_twice_the_explained_variance():
    training_data, test_data = simulate_regression(2000), simulate_regression(2000, 1)
    result = bag_linear(*training_data, num_resamples=20)
    for x, y in (training_data, test_data):
        importances = result.permutation_importance(key(1), x, y)
        assert_allclose(importances, [2, 8, 0], rtol=4 * np.sqrt(6 / 2000), atol=0.01)


def test_interpolating_spline_leaks_no_out_of_bag_rows_to_its_members():
    rng, groups = np.random.default_rng(0), np.arange(NUM_ROWS) // 10
    x, y = rng.normal(size=(20, 2))[groups], rng.normal(size=20)[groups]
    result = bag(key(0), js.learners.Spline(), x, y, scheme=rs.Grouped(groups))
    assert float(result.out_of_bag(x, y).error) > 0.8 * y.var()
    assert repr(result) == "Bag(100 of SplineModel, Grouped(200 rows, 20 labels))"


def test_frame_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    result = bag_linear(frame)
    assert_array_equal(result.predict(frame[["c", "a", "b"]]), result.predict(X))
    with pytest.raises(ValueError, match=r"columns \['a'\]"):
        result.predict(frame.rename(columns={"a": "z"}))
    with pytest.raises(ValueError, match="out_of_bag="):
        jax.jit(result.permutation_importance)(key(0), X, Y)


def test_decomposition_of_observed_data_uses_the_out_of_bag_members():
    y = Y / 5
    decomposition = bias_variance(key(0), Linear(), X, y, num_repeats=NUM_MEMBERS)
    result = bag_linear(X, y)
    predictions = np.ma.array(result.predict_members(X), float, mask=get_resamples(result) > 0)
    assert decomposition.bias_squared is decomposition.noise is None
    for actual, expected in [
        (decomposition.variance, predictions.var(0)),
        (decomposition.bias_and_noise, (predictions.mean(0) - y) ** 2),
        (decomposition.error, ((predictions - y) ** 2).mean(0)),
    ]:
        assert_allclose(actual, expected.filled(np.nan), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bag(key(0), Linear, X, Y), r"such as Linear\(\)"),
        (lambda: bag(key(0), "tree", X, Y), "learner.*prepare"),
        (lambda: bag_linear(y=Y[1:]), "x has 200 rows, but y has shape"),
        (lambda: bag_linear(X * [1, np.nan, 1]), r"x\[0, 1\] is nan"),
        (lambda: bag_linear(scheme=rs.Grouped([1, 2])), "groups has 2"),
        (lambda: bag_linear(num_resamples=10**12), "GiB"),
        (lambda: bag(key(0), Logistic(), X[:2], ["a", None]), r"y\[1\] is missing"),
        (lambda: bag_linear().predict(X.T), r"\(rows, 3\)"),
        (lambda: bag_linear().predict_proba(X), "regression"),
        (lambda: bag_linear().out_of_bag(X[::-1], Y), "was fitted to"),
        (lambda: bag_linear(scheme=rs.Bayesian()).out_of_bag(X, Y), "Only 0"),
        (lambda: jax.jit(bag)(key(0), Logistic(), X, Y > 0), "one_hot"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
