"""Single learners, held-out errors and weights, against scikit-learn and SciPy."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from scipy import optimize, special

import jaxstat as js
from bench.api import Baselines, Call, Inputs, TimedCall, define_inputs
from bench.synthetic_data import make_friedman_data

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

type Learner = (
    js.learners.Linear | js.learners.Logistic | js.learners.TreeRegressor | js.learners.Gradient
)


@define_inputs("N = {:,}, D = {}")
def _make_inputs(num_rows: int, dim: int) -> Inputs:
    x, y = make_friedman_data(num_rows, dim, seed=0)
    noise = np.random.default_rng(1).normal(size=x.shape) * np.linspace(1, 2, dim)
    return {"x": x, "y": y, "predictions": y[:, None] + noise, "log_densities": -(noise**2) / 2}


@define_inputs("N = {:,}, D = {}, 50 trees")
def _make_forest_inputs(num_rows: int, dim: int) -> Inputs:
    inputs, learner = _make_inputs.make_inputs(num_rows, dim), js.learners.TreeRegressor()
    bag = js.ensemble.bag(jax.random.key(1), learner, inputs["x"], inputs["y"], num_resamples=50)
    return inputs | {"bag": bag}


def _fit_and_predict(learner: Learner, key: jax.Array, x: ArrayLike, y: ArrayLike) -> jax.Array:
    return learner.fit(key, learner.prepare(x), y).predict(x[:100])


def _make_estimator(module: str, name: str, **options: object) -> "BaseEstimator":
    return getattr(importlib.import_module(f"sklearn.{module}"), name)(**options)


def _make_fit_baseline(
    module: str, name: str, is_classifier: bool = False, **options: object
) -> Baselines:
    def prepare(x: np.ndarray, y: np.ndarray) -> TimedCall:
        model = _make_estimator(module, name, **options)
        return lambda: model.fit(x, y > 14 if is_classifier else y).predict(x[:100])

    return {"scikit-learn": prepare}


def _make_cross_validation_baseline(module: str, name: str) -> Baselines:
    def prepare(x: np.ndarray, y: np.ndarray) -> TimedCall:
        from sklearn.model_selection import cross_val_predict

        model, num_jobs = (
            _make_estimator(module, name),
            -1 if module == "tree" and len(x) > 10**4 else 1,
        )
        return lambda: np.mean((cross_val_predict(model, x, y, cv=10, n_jobs=num_jobs) - y) ** 2)

    return {"scikit-learn": prepare}


def _prepare_permutation_importance(x: np.ndarray, y: np.ndarray) -> TimedCall:
    from sklearn.inspection import permutation_importance

    forest = _make_estimator("ensemble", "RandomForestRegressor", n_estimators=50, n_jobs=-1).fit(
        x, y
    )
    scoring = "neg_mean_squared_error"
    return lambda: permutation_importance(forest, x, y, scoring=scoring).importances_mean


def _minimize_on_simplex(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]], num_models: int
) -> np.ndarray:
    sum_constraint = optimize.LinearConstraint(np.ones(num_models), 1, 1)
    options = {
        "jac": True,
        "bounds": [(0, 1)] * num_models,
        "constraints": sum_constraint,
        "tol": 1e-10,
    }
    return optimize.minimize(loss, np.full(num_models, 1 / num_models), method="SLSQP", **options).x


def _solve_least_squares_weights(predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
    errors = predictions - y[:, None]
    gram = errors.T @ errors / len(y)
    return _minimize_on_simplex(lambda w: (w @ gram @ w, 2 * gram @ w), len(gram))


def _solve_log_score_weights(log_densities: np.ndarray) -> np.ndarray:
    densities = special.softmax(log_densities, 1)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixture = densities @ weights
        return -np.log(mixture).mean(), -(1 / mixture) @ densities / len(mixture)

    return _minimize_on_simplex(compute_loss_and_gradient, densities.shape[1])


def _make_network() -> js.learners.Gradient:
    def init(key: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.random.normal(key, (x.shape[1], 16)), jnp.zeros(16)

    def apply(parameters: tuple[jax.Array, jax.Array], x: jax.Array) -> jax.Array:
        hidden_weights, output_weights = parameters
        return jnp.tanh(x @ hidden_weights) @ output_weights

    return js.learners.Gradient(init, apply, optax.squared_error, optax.adam(0.05), batch_size=64)


def _predict_with_average(x: np.ndarray, y: np.ndarray) -> jax.Array:
    priors = [
        js.conjugate.LinearRegression(np.zeros(x.shape[1]), variance, dof=2, scale=1)
        for variance in (1, 10, 100)
    ]
    models = [prior.update(x, y) for prior in priors]
    return js.ensemble.average(models, [prior.log_evidence(x, y) for prior in priors]).predict(x)


def _predict_with_stack(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    learners = [js.learners.Logistic(), js.learners.Logistic(10)]
    return js.sklearn.StackingClassifier(learners, random_state=0).fit(x, y > 14).predict(x)


def _prepare_sklearn_stack(x: np.ndarray, y: np.ndarray) -> TimedCall:
    learners = [
        (str(c), _make_estimator("linear_model", "LogisticRegression", C=c)) for c in (100, 0.1)
    ]
    model = _make_estimator("ensemble", "StackingClassifier", estimators=learners)
    return lambda: model.fit(x, y > 14).predict(x)


NETWORK = _make_network()
SIZES, TREE_SIZES = [(503, 5), (300_007, 23)], [(503, 5), (10_007, 11)]
CALLS = [
    Call(
        "Linear.fit",
        _make_inputs,
        SIZES,
        lambda key, x, y: _fit_and_predict(js.learners.Linear(), key, x, y),
        _make_fit_baseline("linear_model", "Ridge", alpha=0),
        0.01,
    ),
    Call(
        "Logistic.fit",
        _make_inputs,
        SIZES,
        lambda key, x, y: _fit_and_predict(js.learners.Logistic(), key, x, y > 14),
        _make_fit_baseline("linear_model", "LogisticRegression", True, solver="newton-cholesky"),
        0.05,
        np.mean,
        use_jit=False,
    ),
    Call(
        "TreeRegressor.fit",
        _make_inputs,
        TREE_SIZES,
        lambda key, x, y: _fit_and_predict(js.learners.TreeRegressor(), key, x, y),
        _make_fit_baseline("tree", "DecisionTreeRegressor"),
        use_jit=False,
    ),
    Call(
        "Gradient.fit",
        _make_inputs,
        SIZES,
        lambda key, x, y: _fit_and_predict(NETWORK, key, x, y),
        use_jit=False,
    ),
    Call(
        "cross_validate, Linear",
        _make_inputs,
        SIZES,
        lambda key, x, y: (
            js.ensemble.cross_validate(key, js.learners.Linear(), x, y, folds=10).error
        ),
        _make_cross_validation_baseline("linear_model", "Ridge"),
        0.05,
        np.log,
    ),
    Call(
        "cross_validate, TreeRegressor",
        _make_inputs,
        TREE_SIZES,
        lambda key, x, y: (
            js.ensemble.cross_validate(key, js.learners.TreeRegressor(), x, y, folds=10).error
        ),
        _make_cross_validation_baseline("tree", "DecisionTreeRegressor"),
        0.25,
        np.log,
        use_jit=False,
    ),
    Call(
        "bias_variance",
        _make_inputs,
        TREE_SIZES,
        lambda key, x, y: js.ensemble.bias_variance(key, js.learners.Linear(), x, y).variance,
    ),
    Call(
        "Bag.out_of_bag",
        _make_forest_inputs,
        TREE_SIZES,
        lambda bag, x, y: bag.out_of_bag(x, y).error,
        use_jit=False,
    ),
    Call(
        "Bag.diversity",
        _make_forest_inputs,
        TREE_SIZES,
        lambda bag, x: bag.diversity(x).variance,
        use_jit=False,
    ),
    Call(
        "Bag.permutation_importance",
        _make_forest_inputs,
        TREE_SIZES,
        lambda key, bag, x, y: bag.permutation_importance(key, x, y, out_of_bag=False),
        {"scikit-learn": _prepare_permutation_importance},
        0.05,
        lambda importances: importances / np.sum(importances),
        use_jit=False,
    ),
    Call(
        "stacking_weights",
        _make_inputs,
        SIZES,
        lambda predictions, y: js.ensemble.stacking_weights(predictions, y),
        {"SciPy": lambda predictions, y: partial(_solve_least_squares_weights, predictions, y)},
    ),
    Call(
        "log_score_weights",
        _make_inputs,
        SIZES,
        lambda log_densities: js.ensemble.log_score_weights(log_densities),
        {"SciPy": lambda log_densities: partial(_solve_log_score_weights, log_densities)},
    ),
    Call(
        "StackingClassifier",
        _make_inputs,
        TREE_SIZES,
        _predict_with_stack,
        {"scikit-learn": _prepare_sklearn_stack},
        0.03,
        np.mean,
        use_jit=False,
    ),
    Call("average", _make_inputs, SIZES, _predict_with_average, use_jit=False),
]
