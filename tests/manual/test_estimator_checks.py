"""scikit-learn's estimator checks.

They fit about 20 data shapes, and each compiles. So the estimators have options that compile fast,
and the spline's and the mixture's rows are padded to one length with weight zero.
"""

import dataclasses
import gc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_estimator

import jaxstat as js
from tests.support import ignore_convergence_warnings

PADDED_NUM_ROWS = 200


class RidgePredictor(NamedTuple):
    coefficients: jax.Array

    def predict(self, x):
        return x @ self.coefficients[1:] + self.coefficients[:1]

    def predict_proba(self, x):
        return jax.nn.softmax(self.predict(x))


@dataclasses.dataclass(frozen=True)
class RidgeLearner:
    """Ridge regression by the normal equations, a quarter of the program size of `Linear`."""

    classifies: bool = False

    def prepare(self, x, sample_weight):
        return jnp.pad(x, ((0, 0), (1, 0)), constant_values=1)

    def fit(self, key, design, y, sample_weight):
        weighted = design.T * sample_weight[None]
        gram = weighted @ design + jnp.eye(len(weighted))
        factor = jax.lax.linalg.cholesky(gram, symmetrize_input=False)
        return RidgePredictor(jax.scipy.linalg.cho_solve((factor, True), weighted @ y))


EXPECTED_BAGGING_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "The resamples differ."
}
ESTIMATORS = [
    js.sklearn.SplineRegressor(n_basis=4, tau=1.0, noise_variance=1.0),
    js.sklearn.GaussianMixture(covariance_type="diag", n_init=1),
    js.sklearn.BaggingRegressor(RidgeLearner(), 3),
    js.sklearn.BaggingClassifier(RidgeLearner(classifies=True), 3),
    js.sklearn.StackingRegressor([RidgeLearner()], cv=3),
    js.sklearn.StackingClassifier([RidgeLearner(classifies=True)], cv=3),
]


def pad_rows(values):
    return np.resize(values, (PADDED_NUM_ROWS, *values.shape[1:]))


def pad_weights(weights, num_rows):
    weights = np.ones(num_rows) if weights is None else np.float64(weights)
    return np.pad(weights, (0, PADDED_NUM_ROWS - num_rows))


@pytest.fixture(autouse=True)
def _pad_fitted_rows(monkeypatch):
    """Pad below the adapters, which still receive the checks' own data."""
    fit_spline, fit_mixture = js.spline.fit, js.mixture.fit

    def fit_padded_spline(x, y, *, sample_weight, **options):
        weights = pad_weights(sample_weight, len(x))
        return fit_spline(pad_rows(x), pad_rows(y), sample_weight=weights, **options)

    def fit_padded_mixture(key, x, num_components, *, sample_weight, **options):
        weights = pad_weights(sample_weight, len(x))
        return fit_mixture(key, pad_rows(x), num_components, sample_weight=weights, **options)

    monkeypatch.setattr(js.spline, "fit", fit_padded_spline)
    monkeypatch.setattr(js.mixture, "fit", fit_padded_mixture)


@pytest.fixture(autouse=True)
def _clear_caches():
    """The programs of all six estimators together exceed the limit on memory maps."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_estimator_passes_sklearn_checks(estimator):
    expected_failures = EXPECTED_BAGGING_FAILURES if hasattr(estimator, "n_estimators") else None
    with ignore_convergence_warnings():
        results = check_estimator(
            estimator, expected_failed_checks=expected_failures, on_skip=None, on_fail=None
        )
    failures = {
        result["check_name"]: result["exception"]
        for result in results
        if result["status"] == "failed"
    }
    assert not failures
    assert sum(result["status"] == "passed" for result in results) > 40
