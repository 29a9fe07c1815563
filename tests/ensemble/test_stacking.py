"""Cross-validation and stacking, which share programs, against R and against refits."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.random import key
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import cross_val_predict

import jaxstat as js
from jaxstat.ensemble import Bagged, cross_validate, stack, stacking_weights
from jaxstat.learners import Columns, Linear, Logistic, Spline, TreeClassifier, TreeRegressor
from jaxstat.resample import Bootstrap, GroupFold, KFold, LeaveOneOut, PurgedFold, TimeFold
from tests.support import load_reference

NUM_ROWS = 120
ROW_INDICES = np.arange(NUM_ROWS)


def simulate_sine(num_columns=1, frequency=6, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random((NUM_ROWS, num_columns))
    return x, np.sin(frequency * x[:, 0]) + x[:, -1] ** 2 + 0.3 * rng.normal(size=NUM_ROWS)


X, Y = simulate_sine()


@pytest.mark.parametrize(
    "folds",
    [
        LeaveOneOut(),
        GroupFold(ROW_INDICES**2 % 7),
        TimeFold(4),
        PurgedFold(ROW_INDICES, ROW_INDICES + 4, num_folds=4, embargo=2),
    ],
    ids=repr,
)
def test_each_fold_is_predicted_from_its_training_rows(folds):
    weights, expected, expected_errors = 1 + ROW_INDICES % 3, np.full(NUM_ROWS, np.nan), []
    for train, test in folds.split(X):
        coefficients = np.polyfit(X[train, 0], Y[train], 1, w=weights[train] ** 0.5)
        expected[test] = np.polyval(coefficients, X[test, 0])
        expected_errors.append(np.average((expected - Y)[test] ** 2, weights=weights[test]))
    result = cross_validate(key(0), Linear(), X, Y + 1e9, folds=folds, sample_weight=weights)
    assert_allclose(result.predictions - 1e9, expected, atol=1e-5)
    assert_allclose(result.fold_errors, expected_errors, atol=1e-5)
    residuals = np.ma.masked_invalid(expected - Y)
    assert_allclose(result.error, np.ma.average(residuals**2, weights=weights), rtol=1e-5)


def test_cross_validation_of_sorted_classes_matches_scikit_learn():
    x, y = js.datasets.iris(), js.datasets.iris_species()
    model = LogisticRegression(tol=1e-10, solver="newton-cg")
    expected = cross_val_predict(model, x, y, cv=KFold(3), method="predict_proba")
    result = cross_validate(key(0), Logistic(1), x, y, folds=3)
    assert_allclose(result.probabilities, expected, atol=2e-4)
    assert_array_equal(result.predictions, np.unique(y)[expected.argmax(1)])
    assert_allclose(result.error, np.mean(result.predictions != y), rtol=1e-6)


@pytest.mark.parametrize("ridge", [0, 2])
def test_linear_leave_one_out_is_accurate_with_outliers_and_a_single_row_dummy(ridge):
    x, y = simulate_sine(4)
    x[:, 3], x[7, 0], y[9] = ROW_INDICES == 5, 1e4, 1e5
    weights = np.random.default_rng(0).integers(1, 4, NUM_ROWS) * (ROW_INDICES != 11)
    result = cross_validate(key(0), Linear(ridge), x, y, folds=LeaveOneOut(), sample_weight=weights)
    model = Ridge(max(ridge, 1e-9), solver="svd")
    expected = cross_val_predict(model, x, y, cv=LeaveOneOut(), params={"sample_weight": weights})
    assert_allclose(result.predictions, expected, rtol=2e-4, atol=1e-7 * y.max())


@pytest.mark.parametrize(
    ("num_columns", "options"), [(1, {}), (1, {"tau": 0.01}), (2, {"noise_variance": 0.1})], ids=str
)
def test_spline_leave_one_out_matches_refits(num_columns, options):
    learner = Spline(10, **options)
    for seed, frequency in enumerate([8, 3, 0.1]):
        x, y = simulate_sine(num_columns, frequency, seed)
        weights = np.random.default_rng(seed).integers(0, 3, NUM_ROWS)
        closed_form, refitted = (
            cross_validate(key(0), learner, x, y, folds=folds, sample_weight=weights).predictions
            for folds in (LeaveOneOut(), GroupFold(ROW_INDICES))
        )
        assert_allclose(closed_form, refitted, atol=0.002 * 0.3)


def load_stacking_problem(name):
    """Return R's results, the data, and the column indices of each linear model."""
    reference = load_reference("stacking")[name]
    data = load_diabetes(scaled=False) if name == "diabetes" else load_breast_cancer()
    names = [str(column).replace(" ", "_") for column in data.feature_names]
    models = reference["models"].items()
    columns = {model: [names.index(column) for column in subset] for model, subset in models}
    return reference, data.data, data.target, columns


@pytest.mark.parametrize("name", ["diabetes", "breast_cancer"])
def test_stack_of_linear_models_matches_r(name):
    reference, x, y, columns = load_stacking_problem(name)
    learners = {model: Columns(Linear(), indices) for model, indices in columns.items()}
    for constraint in "simplex", "nonnegative", "none":
        expected = reference["unconstrained" if constraint == "none" else constraint]
        result = stack(key(0), learners, x, y, constraint=constraint)
        assert_allclose(result.weights, expected["weights"], atol=1e-5)
        assert_allclose(result.error, expected["loo_mse"], rtol=1e-5)
    assert_allclose(result.member_errors, reference["loo_mse"], rtol=1e-5)
    expected_held_out = reference["loo_predictions_first_5_rows"]
    assert_allclose(np.asarray(result.held_out)[:5], expected_held_out, atol=1e-5 * y.max())
    predictions = [LinearRegression().fit(x[:, j], y).predict(x[:9, j]) for j in columns.values()]
    expected_predictions = np.dot(expected["weights"], predictions)
    assert_allclose(result.predict(x[:9]), expected_predictions, atol=1e-4 * y.std())
    assert result.table["weight", next(iter(learners))] == np.asarray(result.weights)[0]
    assert "LeaveOneOut" in repr(pickle.loads(pickle.dumps(result)))


LEARNERS = Linear(), Spline(10), Bagged(TreeRegressor(max_depth=2), num_resamples=8)


def test_stack_is_the_weighted_sum_of_its_members_and_is_shift_equivariant():
    result = stack(key(0), LEARNERS, X, Y)
    assert result.folds.num_folds == 10
    assert float(result.error) <= np.asarray(result.member_errors).min()
    assert_allclose(result.weights, stacking_weights(result.held_out, Y), atol=1e-5)
    predictions = [member.predict(X) for member in result.members]
    assert_allclose(result.predict(X), np.dot(result.weights, predictions), atol=1e-5)
    shifted = stack(key(0), LEARNERS, X + 1e9, Y + 1e6)
    assert_allclose(shifted.predict(X + 1e9) - 1e6, result.predict(X), atol=1e-3)


def test_held_out_row_changes_no_other_prediction_of_its_fold():
    # W5.
    row, *other_rows = next(KFold(10).split(X))[1]
    x, y = X.copy(), Y.copy()
    x[row], y[row] = 5, 100
    before, after = (np.asarray(stack(key(0), LEARNERS, *d).held_out) for d in ((X, Y), (x, y)))
    assert_allclose(after[other_rows], before[other_rows], atol=1e-4)

    y[row] = 1e6
    for learner in LEARNERS[1:]:
        before, after = (
            np.asarray(cross_validate(key(0), learner, *data, folds=10).predictions)
            for data in ((X, Y), (x, y))
        )
        assert_array_equal(after[other_rows], before[other_rows])
        assert np.mean((before - Y) ** 2) < 0.2


def test_time_folds_use_only_earlier_rows_and_skip_the_first_segment():
    x, y = simulate_sine(2)
    learners, folds = [Linear(), Columns(Linear(), 1)], TimeFold(5)
    result = stack(key(0), learners, x, y + 1e6, folds=folds, constraint="none")
    held_out = np.asarray(result.held_out)
    assert np.isnan(held_out[:20]).all()
    expected_weights = np.linalg.lstsq(held_out[20:], y[20:] + 1e6)[0]
    assert_allclose(result.weights, expected_weights, atol=1e-5)
    residuals = held_out[20:] @ expected_weights - y[20:] - 1e6
    assert_allclose(result.error, np.mean(residuals**2), rtol=1e-3)
    predictions = [member.predict(x) for member in result.members]
    assert_allclose(result.predict(x), expected_weights @ predictions, atol=1e-3, rtol=0)
    y[60:] += 3
    changed = stack(key(0), learners, x, y + 1e6, folds=folds, constraint="none")
    assert_allclose(changed.held_out[:80], held_out[:80], atol=1e-4, rtol=0)


@pytest.mark.parametrize("constraint", ["simplex", "none"])
def test_stack_of_classifiers_combines_their_probabilities(constraint):
    x, y = pd.DataFrame(js.datasets.iris(), columns=list("abcd")), js.datasets.iris_species()
    x.loc[::10, "c"] = np.nan  # Only the tree uses this column.
    learners = [Columns(Logistic(), ["a", "b"]), TreeClassifier(max_depth=2)]
    result = stack(key(0), learners, x, y, folds=5, constraint=constraint)
    one_hot, held_out = (y[:, None] == result.classes).ravel(), np.asarray(result.held_out)
    logistic, tree = held_out[:, 0].ravel(), held_out[:, 1].ravel()
    if constraint == "simplex":
        weight = (one_hot - tree) @ (logistic - tree) / np.sum((logistic - tree) ** 2)
        assert_allclose(result.weights, [weight, 1 - weight], atol=1e-5)
    member_probabilities = [member.predict_proba(x) for member in result.members]
    expected = np.tensordot(result.weights, member_probabilities, 1).clip(0)
    expected /= expected.sum(1, keepdims=True)
    assert_allclose(result.predict_proba(x), expected, atol=1e-5)
    assert_array_equal(result.predict(x), result.classes[expected.argmax(1)])
    expected_error = np.mean(result.classes[held_out[:, 0].argmax(1)] != y)
    assert_allclose(np.asarray(result.member_errors)[0], expected_error)
    outputs = logistic, tree, np.dot(result.weights, [logistic, tree])
    brier_scores = [np.mean((output - one_hot) ** 2) for output in outputs]
    assert_allclose(result.table["squared error (Brier)"], brier_scores, rtol=1e-5)
    assert "Brier" in repr(result)
    with pytest.raises(ValueError, match=r"x\[0, 'b'\] is nan"):
        result.predict(x.assign(b=np.nan))


def test_stack_supports_jit_and_grad(compilations):
    (x, y), direction = simulate_sine(2), np.random.default_rng(1).normal(size=(NUM_ROWS, 2))
    y = np.c_[y, x[:, 1] - y]

    def predict(step):
        learners = [Columns(Linear(), 0), Columns(Linear(), 1)]
        return stack(key(0), learners, x + step * direction, y).predict(x[:1])[0, 0]

    value, gradient = jax.jit(jax.value_and_grad(predict))(0.0)
    assert_allclose(value, predict(0), atol=1e-5)
    compilations.clear()
    assert_allclose(gradient, (float(predict(1e-3)) - float(predict(-1e-3))) / 2e-3, rtol=0.01)
    assert not compilations


class LogarithmLearner:
    """Predicts NaN where x is below 0.5."""

    def prepare(self, x, sample_weight):
        return x

    def fit(self, key, features, y, sample_weight):
        return jax.tree_util.Partial(lambda shift, x: jnp.log(x[:, 0] - shift), 0.5)


@pytest.mark.parametrize(
    ("learners", "options", "message"),
    [
        (Linear(), {}, "list or dict"),
        ([Linear(), Logistic()], {}, "all regressors or all classifiers"),
        ([Columns(Linear(), [3])], {}, "columns .*3, but x has 1"),
        ([Columns(Linear(), "a")], {}, "x is not a .*frame"),
        ([Linear()], {"constraint": "positive"}, "constraint must be one of"),
        ({"line": Linear(), "log": LogarithmLearner()}, {}, "'log' gives no finite prediction"),
        ([Linear()], {"folds": KFold(199)}, "only 120 rows"),
    ],
)
def test_invalid_stack_input_raises(learners, options, message):
    with pytest.raises(ValueError, match=message):
        stack(key(0), learners, X, Y, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": Bootstrap()}, "must be a Folds"),
        ({"folds": TimeFold(4), "sample_weight": ROW_INDICES > 40}, "Fold 0 has no training row"),
    ],
)
def test_invalid_cross_validation_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(key(0), Linear(), X, Y + 1e9, **options)
