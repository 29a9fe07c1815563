"""Mixtures with missing values, under `grad`, under `vmap`, and from selection to intervals."""

import jax
import numpy as np

import jaxstat as js
from bench.synthetic_data import insert_missing_values, make_clusters
from bench.timing import Measurement, time_call

NUM_STEPS = 50
# scikit-learn fits data sets in a loop, so it gets only this many.
NUM_BASELINE_DATASETS = 200


def measure_em(
    num_rows: int, dim: int, num_components: int, *, missing_fraction: float = 0
) -> Measurement:
    x, parameters = make_clusters(num_rows, dim, num_components)
    x, start = insert_missing_values(x, missing_fraction), js.mixture.GaussianMixture(*parameters)
    fit, timing = time_call(lambda: js.mixture.em(x, start, max_steps=NUM_STEPS, tolerance=0))
    return Measurement(timing, fit.model.means, NUM_STEPS)


def _estimate_first_mean(x: jax.Array, num_components: int) -> jax.Array:
    return js.mixture.fit(jax.random.key(0), x, num_components).model.means[0, 0]


def measure_value(num_rows: int, dim: int, num_components: int) -> Measurement:
    """The output includes the expected sum of the gradient: shifting all rows shifts the mean."""
    x, _ = make_clusters(num_rows, dim, num_components)
    function = jax.jit(_estimate_first_mean, static_argnums=1)
    mean, timing = time_call(lambda: function(x, num_components))
    return Measurement(timing, np.r_[mean, 1])


def measure_gradient(num_rows: int, dim: int, num_components: int) -> Measurement:
    x, _ = make_clusters(num_rows, dim, num_components)
    function = jax.jit(jax.value_and_grad(_estimate_first_mean), static_argnums=1)
    (mean, gradient), timing = time_call(lambda: function(x, num_components))
    return Measurement(timing, np.r_[mean, gradient[:, 0].sum()])


def _make_datasets(num_datasets: int, num_rows: int) -> np.ndarray:
    """Return data sets of two bivariate clusters, 3 to 6 standard deviations apart."""
    rng = np.random.default_rng(0)
    distances = rng.uniform(3, 6, (num_datasets, 1, 1))
    means = distances * (rng.random((num_datasets, num_rows, 1)) < 0.4) / 2**0.5
    return (means + rng.normal(size=(num_datasets, num_rows, 2))).astype(np.float32)


def measure_jaxstat_batch(num_datasets: int, num_rows: int) -> Measurement:
    """Use one start per data set, as scikit-learn does."""
    datasets = _make_datasets(num_datasets, num_rows)
    fit_all = jax.jit(jax.vmap(lambda x: js.mixture.fit(jax.random.key(0), x, 2, num_starts=1)))
    fits, timing = time_call(lambda: fit_all(datasets))
    mean_score = np.mean(fits.log_likelihood[:NUM_BASELINE_DATASETS]) / num_rows
    return Measurement(timing, mean_score, num_datasets)


def measure_sklearn_batch(num_datasets: int, num_rows: int) -> Measurement:
    from sklearn.mixture import GaussianMixture

    datasets = _make_datasets(num_datasets, num_rows)[:NUM_BASELINE_DATASETS]
    fits, timing = time_call(lambda: [GaussianMixture(2, random_state=0).fit(x) for x in datasets])
    mean_score = np.mean([fit.score(x) for fit, x in zip(fits, datasets, strict=True)])
    return Measurement(timing, mean_score, len(datasets))


def measure_end_to_end(num_rows: int, dim: int, num_components: int) -> Measurement:
    """Time `select`, `gibbs` and credible intervals for the weights, with 5% missing values."""
    x, _ = make_clusters(num_rows, dim, num_components)
    x = insert_missing_values(x, 0.05)

    def estimate_weights() -> np.ndarray:
        model = js.mixture.select(jax.random.key(0), x).best.model
        options = {"start": model, "num_chains": 4, "num_warmup": 20, "num_draws": 250}
        posterior = js.mixture.gibbs(jax.random.key(1), x, model.num_components, **options)
        summary = posterior.summary("weights")
        if not np.allclose([summary["2.5%"], summary["97.5%"]], 1 / num_components, atol=0.003):
            raise ValueError(f"Expected every weight to be 1 / {num_components}; got:\n{summary}")
        return summary["mean"]

    weights, timing = time_call(estimate_weights, min_repeats=0)
    return Measurement(timing, weights)
