"""Stacking and the choice of K against scikit-learn, and all subsets against NumPy."""

import itertools
import math

import jax
import numpy as np

import jaxstat as js
from bench.synthetic_data import make_clusters
from bench.timing import Measurement, time_call

NUM_BASIS = 10
COVARIANCE_TYPES = "full", "tied", "diag", "spherical"
NUMPY_SUBSETS_PER_BATCH = 8192


def _make_nonlinear_data(num_rows: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.random((num_rows, dim))
    return x, np.sin(5 * x[:, 0]) + x.sum(1) + 0.3 * rng.normal(size=num_rows)


def measure_jaxstat_stack(num_rows: int, dim: int) -> Measurement:
    x, y = _make_nonlinear_data(num_rows, dim)
    learners = [js.learners.Linear(), js.learners.Spline(NUM_BASIS)]
    folds = js.resample.LeaveOneOut()
    stack, timing = time_call(
        lambda: js.ensemble.stack(jax.random.key(0), learners, x, y, folds=folds)
    )
    return Measurement(timing, stack.predict(x[:100]))


def measure_adapter_stack(num_rows: int, dim: int) -> Measurement:
    x, y = _make_nonlinear_data(num_rows, dim)
    learners = [js.learners.Linear(), js.learners.Spline(NUM_BASIS)]
    estimator = js.sklearn.StackingRegressor(learners, cv=js.resample.LeaveOneOut(), random_state=0)
    _, timing = time_call(lambda: estimator.fit(x, y).model_)
    return Measurement(timing, estimator.predict(x[:100]))


def measure_sklearn_stack(num_rows: int, dim: int) -> Measurement:
    """Use one job or all cores, whichever is faster. The spline has a fixed ridge."""
    from sklearn.ensemble import StackingRegressor
    from sklearn.linear_model import LinearRegression, Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import SplineTransformer

    x, y = _make_nonlinear_data(num_rows, dim)

    def measure_with_jobs(num_jobs: int) -> Measurement:
        spline = make_pipeline(SplineTransformer(NUM_BASIS - 2), Ridge(0.1))
        estimator = StackingRegressor(
            [("linear", LinearRegression()), ("spline", spline)],
            final_estimator=LinearRegression(fit_intercept=False, positive=True),
            cv=js.resample.LeaveOneOut(),
            n_jobs=num_jobs,
        )
        _, timing = time_call(lambda: estimator.fit(x, y), min_repeats=0)
        return Measurement(timing, estimator.predict(x[:100]))

    measurements = map(measure_with_jobs, (1, -1))
    return min(measurements, key=lambda measurement: measurement.timing.first_seconds)


def _make_linear_data(num_rows: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(num_rows, dim)) + rng.normal(size=(num_rows, 1))
    return x, x @ 0.7 ** np.arange(dim) + rng.normal(size=num_rows)


def measure_jaxstat_subsets(num_rows: int, dim: int) -> Measurement:
    x, y = _make_linear_data(num_rows, dim)
    subsets, timing = time_call(lambda: js.ensemble.average_subsets(x, y))
    return Measurement(timing, np.r_[subsets.inclusion, subsets.coefficients], 2**dim)


def _average_subsets_with_numpy(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the inclusion probabilities and the coefficients, but no standard deviations."""
    (num_rows, dim), x, y = x.shape, x - x.mean(0), y - y.mean()
    gram, cross = x.T @ x, x.T @ y
    masks = (np.arange(2**dim)[:, None] >> np.arange(dim) & 1).astype(bool)
    deviances, coefficients = np.zeros(len(masks)), np.zeros(masks.shape)
    subset_sizes = masks.sum(1)
    for subset_size in range(dim + 1):
        indices = np.flatnonzero(subset_sizes == subset_size)
        for batch in np.array_split(indices, math.ceil(len(indices) / NUMPY_SUBSETS_PER_BATCH)):
            columns = np.nonzero(masks[batch])[1].reshape(len(batch), subset_size)
            grams = gram[columns[..., None], columns[:, None]]
            solutions = np.linalg.solve(grams, cross[columns, None])[..., 0]
            r_squared = (solutions * cross[columns]).sum(1) / (y @ y)
            deviances[batch] = subset_size * np.log1p(num_rows)
            deviances[batch] += (num_rows - 1) * np.log1p(num_rows * (1 - r_squared))
            coefficients[batch[:, None], columns] = solutions
    odds, shrinkage = np.exp((deviances.min() - deviances) / 2), num_rows / (1 + num_rows)
    return np.r_[odds @ masks, odds @ coefficients * shrinkage] / odds.sum()


def measure_numpy_subsets(num_rows: int, dim: int) -> Measurement:
    x, y = _make_linear_data(num_rows, dim)
    output, timing = time_call(lambda: _average_subsets_with_numpy(x, y))
    return Measurement(timing, output, 2**dim)


def measure_jaxstat_select(num_rows: int, dim: int) -> Measurement:
    x, _ = make_clusters(num_rows, dim, 4)
    selection, timing = time_call(lambda: js.mixture.select(jax.random.key(0), x))
    return Measurement(timing, float(selection.best.bic))


def measure_sklearn_select(num_rows: int, dim: int) -> Measurement:
    from sklearn.mixture import GaussianMixture

    x, _ = make_clusters(num_rows, dim, 4)

    def find_min_bic() -> float:
        return min(
            GaussianMixture(k, covariance_type=covariance, random_state=0).fit(x).bic(x)
            for k, covariance in itertools.product(range(1, 10), COVARIANCE_TYPES)
        )

    bic, timing = time_call(find_min_bic, min_repeats=0)
    return Measurement(timing, bic)
