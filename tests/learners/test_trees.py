"""Decision trees against scikit-learn. Most tests share the programs of two fit functions."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_friedman1
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxstat as js
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat.learners import TreeClassifier, TreeRegressor, _split_search, _tree_nodes
from jaxstat.testing import check_learner
from tests.support import fit_learner

NUM_ROWS, NUM_COLUMNS = 300, 5
UNIT_WEIGHTS = np.ones(NUM_ROWS)


def make_data(seed=0, num_rows=NUM_ROWS):
    x, y = make_friedman1(num_rows, NUM_COLUMNS, noise=1, random_state=seed)
    return x.astype(np.float32), y.astype(np.float32)


def fit_shallow_tree(x, y, weights=UNIT_WEIGHTS, seed=0):
    """Fit a tree of depth 4 to float32 data."""
    learner = TreeRegressor(max_depth=4)
    features = learner.prepare(np.float32(x), np.float32(weights))
    return learner.fit(jax.random.key(seed), features, np.float32(y))


def fit_full_tree(x, y):
    """Fit a tree of unlimited depth to float64 or integer `x`."""
    return fit_learner(TreeRegressor(), x, np.float64(y))


def pad_columns(values):
    return np.pad(values[:, None], ((0, 0), (0, NUM_COLUMNS - 1)))


@given(st.integers(0, 2**16), st.booleans())
def test_weighted_tree_matches_sklearn(seed, has_missing):
    (x, y), rng = make_data(seed), np.random.default_rng(seed)
    weights = rng.poisson(1, NUM_ROWS) if seed % 2 else rng.lognormal(0, 1, NUM_ROWS) / 1000
    if has_missing:
        x[rng.random(x.shape) < 0.15 + 0.1 * np.c_[y > 15]] = np.nan
    expected = DecisionTreeRegressor(max_depth=4).fit(x, y, weights).predict(x)
    actual = np.asarray(fit_shallow_tree(x, y, weights).predict(x))
    assert_allclose(actual[weights > 0], expected[weights > 0], rtol=1e-5)


def test_large_deep_tree_matches_sklearn():
    x, y = make_data(num_rows=100_000)
    reference = DecisionTreeRegressor(min_samples_leaf=3).fit(x, y)
    tree = fit_learner(TreeRegressor(min_samples_leaf=3), x, y)
    assert_allclose(tree.predict(x), reference.predict(x), atol=1e-4)
    assert_allclose(tree.importances, reference.feature_importances_, atol=1e-3)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) < 24 * len(x)


def test_new_rows_with_unseen_missing_values_match_sklearn():
    (x, y), new_x = make_data(), make_data(1)[0]
    new_x[::7, 3] = np.nan  # Without NaN in the training data, these follow the larger child.
    expected = DecisionTreeRegressor(max_depth=4).fit(x, y).predict(new_x)
    assert_allclose(fit_shallow_tree(x, y).predict(new_x), expected, atol=1e-4)


def test_multiple_responses_match_sklearn_in_float64(x64):
    x, y = make_friedman1(NUM_ROWS, NUM_COLUMNS, noise=1, random_state=0)
    responses = np.c_[y, 20 * x[:, 0] - y]
    reference = DecisionTreeRegressor(max_depth=3).fit(x, responses)
    tree = fit_learner(TreeRegressor(max_depth=3), x, responses)
    assert_allclose(tree.predict(x), reference.predict(x), rtol=1e-12)
    assert_allclose(tree.importances, reference.feature_importances_, atol=1e-5)


@pytest.mark.parametrize("class_boundaries", [[14], [12, 16]])
def test_classifier_matches_sklearn(class_boundaries):
    x, y = make_data()
    labels = np.digitize(y, class_boundaries)
    weights = np.random.default_rng(0).uniform(1, 2, NUM_ROWS).astype(np.float32)
    expected = DecisionTreeClassifier(max_depth=3).fit(x, labels, weights).predict_proba(x)
    tree = fit_learner(TreeClassifier(max_depth=3), x, labels, weights)
    assert_allclose(tree.predict_proba(x), expected, atol=1e-5)


def test_classifier_satisfies_learner_contract():
    learner = TreeClassifier(max_depth=3)
    assert repr(pickle.loads(pickle.dumps(learner))) == repr(learner)
    check_learner(learner, num_rows=NUM_ROWS, num_columns=NUM_COLUMNS)


def test_depth_is_unlimited():
    # With alternating labels along one column, each split separates a single row.
    x, y = pad_columns(np.arange(NUM_ROWS)), np.arange(NUM_ROWS) % 2
    tree = fit_full_tree(x, y)
    assert tree.model.depth == DecisionTreeRegressor().fit(x, y).get_depth() > 100
    assert_array_equal(tree.predict(x), y)


def test_large_responses_do_not_reduce_precision_in_other_nodes():
    x, new_x = np.float64(make_data()[0]), make_data(1)[0] * [0.8, 1, 1, 1, 1]
    y = np.where(x[:, 0] > 0.9, 1e9, 0) + (x[:, 1] > 0.5)
    is_unambiguous = np.abs(new_x[:, 1] - 0.5) > 0.02
    actual = np.asarray(fit_full_tree(x, y).predict(new_x))
    assert_array_equal(actual[is_unambiguous], new_x[is_unambiguous, 1] > 0.5)


def test_zero_gain_split_is_made():
    x = np.zeros((NUM_ROWS, NUM_COLUMNS), int)
    x[:, 0], x[:, 1] = np.arange(NUM_ROWS) % 2, np.arange(NUM_ROWS) // 2 % 2
    y = x[:, 0] ^ x[:, 1]
    assert_array_equal(fit_full_tree(x, y).predict(x), y)


@pytest.mark.parametrize(
    ("x_scale", "x_shift", "y_scale", "y_shift"),
    [(1e-9, 0, 1, 0), (1, 1.7e9, 1, 0), (1, 0, 1e-9, 0), (1, 0, 1, 1e6), (1e25, 0, 1e25, 0)],
)
def test_ties_are_invariant_to_units(x_scale, x_shift, y_scale, y_shift):
    # With integer x and y, many splits tie and many new rows lie exactly on a midpoint.
    (x, y), new_x = make_data(), np.round(40 * make_data(1)[0]).astype(float)
    x, y = np.round(40 * x).astype(float), np.round(y).astype(float)
    tree = fit_full_tree(x * x_scale + x_shift, y * y_scale + y_shift)
    actual = (np.asarray(tree.predict(new_x * x_scale + x_shift), float) - y_shift) / y_scale
    assert_allclose(actual, fit_full_tree(x, y).predict(new_x), atol=1e-3)


@given(st.integers(0, 2**32 - 1), st.booleans())
def test_predictions_are_invariant_to_affine_column_transforms(seed, is_collinear):
    rng = np.random.default_rng(seed)
    x, new_x = rng.normal(size=(2, NUM_ROWS, NUM_COLUMNS))
    y = x[:, 0] + x[:, 1] + rng.normal(size=NUM_ROWS)
    for rows in (x, new_x) * is_collinear:
        rows[:, 1] = rows[:, 0] + 1e-6 * rows[:, 1]
    scales = 10 ** rng.uniform(-12, 12, NUM_COLUMNS)
    shifts = rng.normal(size=NUM_COLUMNS) * (1e3 if is_collinear else 1e9)
    actual = fit_full_tree((x + shifts) * scales, y).predict((new_x + shifts) * scales)
    assert_allclose(actual, fit_full_tree(x, y).predict(new_x), atol=1e-4)


@pytest.mark.parametrize(
    "values",
    [
        *([v, np.nextafter(v, np.float32(np.inf)), 7 * v] for v in np.float32([1e-3, 1, -3, 1e6])),
        np.r_[:10, 2e38, 3e38],
        np.r_[np.arange(6) / 1e6, 1e6 + np.arange(6)],
    ],
)
def test_distinct_float32_values_are_split(values):
    y = np.arange(NUM_ROWS) % len(values)
    x = pad_columns(np.float32(values)[y])
    assert_array_equal(fit_shallow_tree(x, y).predict(x), y)


def test_distinct_64_bit_values_are_split():
    steps, y = np.arange(NUM_ROWS // 2), np.arange(NUM_ROWS, dtype=float)
    for values in (
        np.r_[0, 1.7e9 + y[1:]],
        np.r_[1.5e9 + steps, 1.7e9 + steps / 1e6],
        1 + y * 2.0**-52,
        np.logspace(-300, 300, NUM_ROWS),
        np.r_[steps, 2**60 + steps],
        np.r_[-(2**63) + steps, 2**63 - 1 - steps],
        np.uint64(2**64 - NUM_ROWS) + np.arange(NUM_ROWS, dtype=np.uint64),
    ):
        x = pad_columns(values)
        assert_array_equal(fit_full_tree(x, y).predict(x), y)


def test_large_integers_in_frames_are_split_at_midpoints():
    y, constants = np.arange(NUM_ROWS), dict.fromkeys("abcd", [0.5] * NUM_ROWS)
    ids = 2**60 + 10 * np.arange(NUM_ROWS)
    tree = fit_full_tree(pd.DataFrame(constants | {"id": ids}), y)
    for shift, expected in (5, y), (6, np.minimum(y + 1, NUM_ROWS - 1)):
        values = [None, *(ids[1:] + shift).tolist()]
        for frame in (
            pd.DataFrame({"id": pd.array(values, "Int64")} | constants),
            pl.DataFrame({"id": values} | constants),
        ):
            assert_array_equal(np.asarray(tree.predict(frame))[1:], expected[1:])


def test_traced_rows_raise_only_if_float32_merges_values():
    x, y = map(np.float64, make_data())
    clustered = np.c_[np.where(y > 14, 1.5e9, 1.7e9) + 60 * x[:, 0], x[:, 1:]]
    with pytest.raises(ValueError, match="float32, which cannot resolve"):
        jax.eval_shape(fit_full_tree(clustered, y).predict, clustered)
    x = np.c_[1.7e9 + 3e7 * x[:, 0], np.round(60 * x[:, 1], 1), x[:, 2:]]
    tree = fit_full_tree(x, y)
    assert_allclose(jax.jit(tree.predict)(x), tree.predict(x), atol=1e-4)


def test_duplicate_columns_have_equal_expected_importance():
    x, y = make_data()
    x[:, 4] = x[:, 3]
    importances = np.mean([fit_shallow_tree(x, y, seed=i).importances for i in range(100)], 0)
    assert 0.35 < importances[3] / importances[3:].sum() < 0.65


def test_forest_samples_columns_uniformly_and_skips_constant_columns():
    def compute_importance(x):
        stump, y = TreeRegressor(max_depth=1, max_features=2), x[:, 0] > 0.5
        bag = js.ensemble.bag(jax.random.key(0), stump, x, y, num_resamples=2000)
        return np.asarray(bag.importances)[0]

    # A stump that tries two of five columns finds the only informative one with probability 0.4.
    x = make_data()[0]
    assert_allclose(compute_importance(x), 0.4, atol=4 * np.sqrt(0.24 / 2000))
    assert_allclose(compute_importance(pad_columns(x[:, 0])), 1, atol=1e-5)


def test_gpu_kernels_match_sklearn(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    (x, y), rng = make_data(), np.random.default_rng(0)
    x = np.round(40 * x)
    x[rng.random(NUM_ROWS) < 0.1, 0] = np.nan
    weights = rng.poisson(1, (2, NUM_ROWS)).astype(np.float32)
    learner = TreeRegressor(max_depth=4, missing=True)

    # The public calls would reuse cached traces, which contain the CPU kernels.
    def fit_and_predict(rows, y, weights):
        return learner._fit(jax.random.key(0), learner._prepare(rows, None), y, weights)(rows)[0]

    fit_batch = jax.jit(jax.vmap(fit_and_predict, (None, None, 0)))
    predictions = np.asarray(fit_batch(DoubleWord.split(x.T), y[None], weights))
    for index, is_used in enumerate(weights > 0):
        reference = DecisionTreeRegressor(max_depth=4, random_state=0).fit(x, y, weights[index])
        assert_allclose(predictions[index, is_used], reference.predict(x)[is_used], rtol=1e-5)


def test_gpu_reduction_breaks_ties_by_minimum_code():
    gains = np.float32([[2, 5, -1, 0], [5, 5, -1, 3], [5, 1, -1, 3]])
    codes = np.int32([[0, 7, 2, 0], [4, 8, 1, 6], [3, 0, 9, 5]])
    nodes = _tree_nodes.NodeSegments(*np.int32([[1, 1, 2, 2], [0, 0, 2, 2], [2, 2, 4, 4]]))
    max_gains, min_codes = jax.jit(_split_search._reduce_gains_in_one_pass)(gains, codes, nodes)
    assert_array_equal(max_gains, [5, 5, 3, 3])
    assert_array_equal(min_codes, [3, 7, _split_search.NO_CODE, 5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TreeRegressor(max_depth=0), "max_depth must be"),
        (lambda: TreeRegressor(max_features="all"), "max_features must be"),
        (lambda: TreeRegressor(max_features=1.5), "max_features must be"),
        (lambda: TreeRegressor(max_features=6).prepare(make_data()[0]), "x has 5 columns"),
        (lambda: TreeRegressor().prepare([1, np.inf]), r"x\[1\] is inf"),
        (lambda: TreeRegressor(missing=False).prepare([1, np.nan]), "row 1 of x contains NaN"),
        (lambda: fit_shallow_tree(make_data()[0], [1, np.nan] * 150), r"y\[1\] is nan"),
        (lambda: fit_learner(TreeClassifier(), *make_data()), "use a regressor"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
