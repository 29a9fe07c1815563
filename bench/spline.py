"""Splines with τ estimated: one large fit, many small ones, and effective draws per second."""

import jax
import numpy as np

import jaxstat as js
from bench.synthetic_data import make_sine_data
from bench.timing import Measurement, SkipReason, Timing, measure_r_script, time_call, time_nuts

# pyGAM fits data sets in a loop, whose time is linear in their number, so it gets only this many.
NUM_BASELINE_DATASETS = 100
# The implementations must agree on their predictions for this many rows.
NUM_COMPARED_ROWS = 100


def measure_jaxstat(
    num_rows: int, num_terms: int, num_basis: int, *, use_jit: bool = False
) -> Measurement:
    def fit_spline(x: np.ndarray, y: np.ndarray) -> js.spline.Fit:
        return js.spline.fit(x, y, num_basis=num_basis)

    data = make_sine_data(num_rows, num_terms)
    function, (x, y) = (
        (jax.jit(fit_spline), jax.device_put(data)) if use_jit else (fit_spline, data)
    )
    fit, timing = time_call(lambda: function(x, y))
    return Measurement(timing, fit.predict(x[:NUM_COMPARED_ROWS]))


def measure_adapter(num_rows: int, num_terms: int, num_basis: int) -> Measurement:
    x, y = make_sine_data(num_rows, num_terms)
    estimator = js.sklearn.SplineRegressor(num_basis)
    _, timing = time_call(lambda: estimator.fit(x, y).model_)
    return Measurement(timing, estimator.predict(x[:NUM_COMPARED_ROWS]))


def measure_bam(num_rows: int, num_terms: int, num_basis: int) -> Measurement | SkipReason:
    x, y = make_sine_data(num_rows, num_terms)
    return measure_r_script("mgcv", np.c_[y, x], (num_basis,))


def _predict_with_pygam(x: np.ndarray, y: np.ndarray, num_basis: int, search: bool) -> np.ndarray:
    from pygam import LinearGAM

    model = LinearGAM(n_splines=num_basis)
    model = model.gridsearch(x, y, progress=False) if search else model.fit(x, y)
    return model.predict(x[:NUM_COMPARED_ROWS])


def measure_pygam(num_rows: int, num_terms: int, num_basis: int) -> Measurement:
    """Time one fit at pyGAM's default smoothing. Its search would take eleven fits."""
    x, y = make_sine_data(num_rows, num_terms)
    predictions, timing = time_call(lambda: _predict_with_pygam(x, y, num_basis, search=False))
    return Measurement(timing, predictions)


def measure_jaxstat_batch(num_datasets: int, num_rows: int) -> Measurement:
    x, y = make_sine_data(num_datasets, num_rows, 1)
    predict = jax.jit(jax.vmap(lambda x, y: js.spline.fit(x, y).predict(x[:NUM_COMPARED_ROWS])))
    predictions, timing = time_call(lambda: predict(x, y), min_repeats=2)
    return Measurement(timing, _compute_rmse(x, predictions), num_datasets)


def measure_pygam_batch(num_datasets: int, num_rows: int) -> Measurement:
    x, y = (array[:NUM_BASELINE_DATASETS] for array in make_sine_data(num_datasets, num_rows, 1))
    predictions, timing = time_call(
        lambda: [_predict_with_pygam(*data, 20, search=True) for data in zip(x, y, strict=True)]
    )
    return Measurement(timing, _compute_rmse(x, np.array(predictions)), len(x))


def _compute_rmse(x: np.ndarray, predictions: np.ndarray) -> float:
    """Compare with the true mean, since pyGAM smooths by GCV and so fits other curves."""
    true_means = np.sin(2 * np.pi * x[:NUM_BASELINE_DATASETS, :NUM_COMPARED_ROWS, 0])
    errors = np.asarray(predictions[:NUM_BASELINE_DATASETS]) - true_means
    return float(np.sqrt(np.mean(errors**2)))


def _make_ess_measurement(timing: Timing, draws: dict[str, jax.Array]) -> Measurement:
    variance_names = "tau", "noise_variance"
    min_ess = min(js.mcmc.ess(draws[name]).min() for name in ("coefficients", *variance_names))
    output = np.log([np.median(draws[name]) for name in variance_names])
    return Measurement(timing, output, float(min_ess))


def measure_jaxstat_ess(num_rows: int, num_chains: int) -> Measurement:
    x, y = make_sine_data(num_rows, 1)
    run, timing = time_call(lambda: js.spline.gibbs(jax.random.key(0), x, y, num_chains=num_chains))
    return _make_ess_measurement(timing, run.draws)


def measure_nuts_ess(num_rows: int, num_chains: int) -> Measurement:
    """Time NUTS on `numpyro_model`, whose coordinates make the posterior nearly isotropic."""
    from numpyro.infer import NUTS

    data = make_sine_data(num_rows, 1)
    draws, timing = time_nuts(NUTS(js.spline.numpyro_model), data, num_chains)
    return _make_ess_measurement(timing, draws)


def measure_plain_nuts_ess(num_rows: int, num_chains: int) -> Measurement:
    """Time NUTS on the same posterior, written directly on the design matrix."""
    import numpyro
    from numpyro import distributions
    from numpyro.infer import NUTS

    x, y = make_sine_data(num_rows, 1)
    design = np.asarray(js.spline.BSpline.from_data(x, 20)(x), float)
    differences = np.diff(np.eye(20), 2, axis=0)
    tau_scale = y.std() * np.sqrt(20 / np.sum(np.linalg.pinv(differences) ** 2))

    def model() -> None:
        sqrt_tau = numpyro.sample("sqrt_tau", distributions.HalfCauchy(tau_scale))
        noise_std = numpyro.sample("noise_std", distributions.HalfCauchy(y.std()))
        flat_prior = distributions.ImproperUniform(distributions.constraints.real, (), (20,))
        coefficients = numpyro.sample("coefficients", flat_prior)
        numpyro.factor(
            "prior", distributions.Normal(0, sqrt_tau).log_prob(differences @ coefficients).sum()
        )
        numpyro.sample("y", distributions.Normal(design @ coefficients, noise_std), obs=y)
        numpyro.deterministic("tau", sqrt_tau**2)
        numpyro.deterministic("noise_variance", noise_std**2)

    draws, timing = time_nuts(NUTS(model), (), num_chains)
    return _make_ess_measurement(timing, draws)
