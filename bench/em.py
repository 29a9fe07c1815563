"""EM: a fixed number of steps from one start, and the whole default fit."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

import jaxstat as js
from bench.synthetic_data import make_clusters
from bench.timing import Measurement, SkipReason, time_call

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

NUM_STEPS = 20


def measure_jaxstat(
    num_rows: int,
    dim: int,
    num_components: int,
    covariance: str,
    *,
    separation: float = 1,
    use_jit: bool = False,
) -> Measurement:
    def run_em(x: jax.Array, start: js.mixture.GaussianMixture) -> js.mixture.Fit:
        return js.mixture.em(x, start, covariance=covariance, max_steps=NUM_STEPS, tolerance=0)

    x, parameters = make_clusters(num_rows, dim, num_components, separation)
    start = js.mixture.GaussianMixture(*parameters)
    function, x = (jax.jit(run_em), jnp.asarray(x)) if use_jit else (run_em, x)
    fit, timing = time_call(lambda: function(x, start))
    return Measurement(timing, fit.model.means, NUM_STEPS)


def measure_gmmx(
    num_rows: int, dim: int, num_components: int, covariance: str, *, separation: float = 1
) -> Measurement | SkipReason:
    if covariance not in ("full", "diag"):
        return "skipped: unsupported covariance"
    from gmmx import EMFitter, GaussianMixtureModelJax

    x, (weights, means, covariances) = jax.device_put(
        make_clusters(num_rows, dim, num_components, separation)
    )
    covariances = covariances if covariance == "full" else jnp.ones_like(means)
    start = GaussianMixtureModelJax.from_squeezed(means, covariances, weights, covariance)
    fitter = EMFitter(max_iter=NUM_STEPS, tol=0.0)
    fit, timing = time_call(lambda: fitter.fit(x, start))
    return Measurement(timing, fit.gmm.means_numpy, int(fit.n_iter))


def measure_sklearn(num_rows: int, dim: int, num_components: int, covariance: str) -> Measurement:
    from sklearn.mixture import GaussianMixture

    x, (weights, means, identities) = make_clusters(num_rows, dim, num_components)
    precisions = {
        "full": identities,
        "tied": identities[0],
        "diag": identities.sum(2),
        "spherical": identities[:, 0, 0],
    }
    model = GaussianMixture(
        num_components,
        covariance_type=covariance,
        tol=0,
        max_iter=NUM_STEPS,
        init_params="random_from_data",
        weights_init=weights.astype(float) / weights.sum(dtype=float),
        means_init=means,
        precisions_init=precisions[covariance],
    )
    _, timing = time_call(lambda: model.fit(x), min_repeats=int(x.size * num_components < 10**6))
    return Measurement(timing, model.means_, NUM_STEPS)


def measure_jaxstat_fit(
    num_rows: int, dim: int, num_components: int, *, use_jit: bool = False
) -> Measurement:
    def fit_mixture(x: np.ndarray) -> js.mixture.Fit:
        return js.mixture.fit(jax.random.key(0), x, num_components)

    x, _ = make_clusters(num_rows, dim, num_components)
    function = jax.jit(fit_mixture) if use_jit else fit_mixture
    fit, timing = time_call(lambda: function(x))
    return Measurement(timing, float(fit.log_likelihood) / num_rows)


def _measure_estimator(estimator: "BaseEstimator", num_rows: int, dim: int) -> Measurement:
    x, _ = make_clusters(num_rows, dim, estimator.n_components)
    _, timing = time_call(lambda: estimator.fit(x))
    return Measurement(timing, estimator.score(x))


def measure_adapter_fit(num_rows: int, dim: int, num_components: int) -> Measurement:
    estimator = js.sklearn.GaussianMixture(num_components, random_state=0)
    return _measure_estimator(estimator, num_rows, dim)


def measure_sklearn_fit(num_rows: int, dim: int, num_components: int) -> Measurement:
    """Use four starts and a tolerance that reach jaxstat's optimum; the defaults do not."""
    from sklearn.mixture import GaussianMixture

    estimator = GaussianMixture(num_components, n_init=4, tol=1e-5, max_iter=1000, random_state=0)
    return _measure_estimator(estimator, num_rows, dim)
