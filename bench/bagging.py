"""Bags against scikit-learn's on all cores. Fitting and prediction are timed separately."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np
from jax.typing import ArrayLike

import jaxstat as js
from bench.synthetic_data import make_friedman_data
from bench.timing import Measurement, time_call

# Basis functions per column of the splines. scikit-learn's have a fixed ridge.
NUM_BASIS = 8
# With this many test rows, sampling error is small beside the difference between two fits.
NUM_TEST_ROWS = 100_000

LEARNER_FACTORIES = {
    "trees": lambda: js.learners.TreeRegressor(),
    "unbalanced trees": lambda: js.learners.TreeRegressor(),
    "forest classifier": lambda: js.learners.TreeClassifier(max_features="sqrt"),
    "linear": lambda: js.learners.Linear(),
    "logistic": lambda: js.learners.Logistic(),
    "splines": lambda: js.learners.Spline(NUM_BASIS),
}

type Phase = Literal["fit", "predict"]
type PredictFunction = Callable[[np.ndarray], ArrayLike]


def _make_data(learner: str, num_rows: int, dim: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = make_friedman_data(num_rows, dim, seed)
    if learner == "unbalanced trees":  # Each split separates only a few rows.
        return x, np.exp(30 * x[:, 0]) * (1 + y / 100)
    return x, y > 14 if learner in ("forest classifier", "logistic") else y


def _measure_phase(
    fit: Callable[[np.ndarray, np.ndarray], PredictFunction],
    learner: str,
    phase: Phase,
    num_rows: int,
    dim: int,
) -> Measurement:
    """Time one phase. The output is the log of the test error."""
    x, y = _make_data(learner, num_rows, dim, seed=0)
    test_x, test_y = _make_data(learner, NUM_TEST_ROWS, dim, seed=1)
    if phase == "fit":
        predict, timing = time_call(lambda: fit(x, y))
    else:
        predict = fit(x, y)
        _, timing = time_call(lambda: predict(test_x[:num_rows]))
    errors = np.asarray(predict(test_x), float) - test_y
    error = np.mean((errors / test_y if learner == "unbalanced trees" else errors) ** 2)
    return Measurement(timing, np.log(error))


def measure_jaxstat(
    learner: str, phase: Phase, num_rows: int, dim: int, num_members: int, *, use_jit: bool = False
) -> Measurement:
    fit_bag = functools.partial(
        js.ensemble.bag, jax.random.key(0), LEARNER_FACTORIES[learner](), num_resamples=num_members
    )

    @jax.jit
    def fit_bag_jitted(x: jax.Array, y: jax.Array) -> js.ensemble.Bag:
        return fit_bag(x, jax.nn.one_hot(y.astype(int), 2) if y.dtype == bool else y)

    predict_jitted = jax.jit(lambda bag, x: bag.predict(x))

    def fit(x: np.ndarray, y: np.ndarray) -> PredictFunction:
        bag = jax.block_until_ready((fit_bag_jitted if use_jit else fit_bag)(x, y))
        return functools.partial(predict_jitted, bag) if use_jit else bag.predict

    return _measure_phase(fit, learner, phase, num_rows, dim)


def measure_adapter(
    learner: str, phase: Phase, num_rows: int, dim: int, num_members: int
) -> Measurement:
    member = LEARNER_FACTORIES[learner]()
    adapter = js.sklearn.BaggingClassifier if member.classifies else js.sklearn.BaggingRegressor
    estimator = adapter(member, num_members, random_state=0)

    def fit(x: np.ndarray, y: np.ndarray) -> PredictFunction:
        jax.block_until_ready(estimator.fit(x, y).model_)
        return estimator.predict

    return _measure_phase(fit, learner, phase, num_rows, dim)


def measure_sklearn(
    learner: str, phase: Phase, num_rows: int, dim: int, num_members: int
) -> Measurement:
    """Use one job or all cores, whichever is faster."""
    from sklearn import ensemble, linear_model
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import SplineTransformer

    def measure_with_jobs(num_jobs: int) -> Measurement:
        options = {"n_estimators": num_members, "n_jobs": num_jobs, "random_state": 0}
        estimator = {
            "trees": ensemble.RandomForestRegressor(**options),
            "unbalanced trees": ensemble.RandomForestRegressor(**options),
            "forest classifier": ensemble.RandomForestClassifier(**options),
            "linear": ensemble.BaggingRegressor(linear_model.LinearRegression(), **options),
            "logistic": ensemble.BaggingClassifier(linear_model.LogisticRegression(), **options),
            # Expanding the columns once, outside the bag, is the fastest form.
            "splines": make_pipeline(
                SplineTransformer(NUM_BASIS - 2),
                ensemble.BaggingRegressor(linear_model.Ridge(0.1), **options),
            ),
        }[learner]
        return _measure_phase(
            lambda x, y: estimator.fit(x, y).predict, learner, phase, num_rows, dim
        )

    is_large_forest = ("trees" in learner or "forest" in learner) and num_rows > 5000
    measurements = map(measure_with_jobs, (-1,) if is_large_forest else (1, -1))
    return min(measurements, key=lambda measurement: measurement.timing.warm_seconds)
