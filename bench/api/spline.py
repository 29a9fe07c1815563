"""The methods of a spline basis, of a fit and of a posterior."""

from functools import partial

import jax
import numpy as np
from scipy import interpolate

import jaxstat as js
from bench.api import Call, Inputs, TimedCall, define_inputs, ignore_result
from bench.synthetic_data import make_sine_data


@define_inputs("N = {:,}, {} columns of {} functions")
def _make_fit_inputs(num_rows: int, num_terms: int, num_basis: int) -> Inputs:
    x, y = make_sine_data(num_rows, num_terms)
    fit = js.spline.fit(x, y, num_basis=num_basis)
    basis = js.spline.BSpline.from_data(x[:, 0], num_basis)
    return {"x": x, "y": y, "fit": fit, "basis": basis, "num_basis": num_basis}


@define_inputs("N = {:,}, {} columns of {} functions")
def _make_posterior_inputs(num_rows: int, num_terms: int, num_basis: int) -> Inputs:
    x, y = make_sine_data(num_rows, num_terms)
    return {
        "x": x,
        "y": y,
        "posterior": js.spline.gibbs(jax.random.key(1), x, y, num_basis=num_basis),
    }


def _prepare_design_matrix(x: np.ndarray, num_basis: int) -> TimedCall:
    step = np.ptp(x[:, 0]) / (num_basis - 3)
    knots = x[:, 0].min() + step * np.arange(-3, num_basis + 1)
    return lambda: interpolate.BSpline.design_matrix(x[:, 0], knots, 3, True).toarray()


def _prepare_pygam(method: str, x: np.ndarray, y: np.ndarray, num_basis: int) -> TimedCall:
    from pygam import LinearGAM

    return partial(getattr(LinearGAM(n_splines=num_basis).fit(x[:20_000], y[:20_000]), method), x)


def _sample_prior(key: jax.Array, basis: js.spline.BSpline) -> jax.Array:
    from numpyro.handlers import seed

    def sample_coefficients(key: jax.Array) -> jax.Array:
        return seed(js.spline.numpyro_prior, key)("curve", basis, 1.0, line_scale=1.0).coefficients

    return jax.vmap(sample_coefficients)(jax.random.split(key, 1001))


SIZES, POSTERIOR_SIZES = [(1003, 1, 17), (200_003, 3, 23)], [(1003, 1, 17), (5003, 3, 23)]
CALLS = [
    Call(
        "BSpline",
        _make_fit_inputs,
        SIZES,
        lambda basis, x: basis(x[:, 0]),
        {"SciPy": _prepare_design_matrix},
    ),
    Call(
        "statistics",
        _make_fit_inputs,
        SIZES,
        lambda basis, x, y: js.spline.statistics(basis, x[:, 0], y),
        extract_output=ignore_result,
    ),
    Call(
        "Fit.predict",
        _make_fit_inputs,
        SIZES,
        lambda fit, x: fit.predict(x),
        {"pyGAM": partial(_prepare_pygam, "predict")},
        0.02,
        np.std,
    ),
    Call(
        "Fit.interval",
        _make_fit_inputs,
        SIZES,
        lambda fit, x: fit.interval(x),
        {"pyGAM": partial(_prepare_pygam, "confidence_intervals")},
        0.02,
        np.std,
    ),
    Call("Fit.log_prob", _make_fit_inputs, SIZES, lambda fit, x, y: fit.log_prob(x, y)),
    Call("Fit.sample", _make_fit_inputs, SIZES, lambda key, fit, x: fit.sample(key, x, 101)),
    Call("numpyro_prior", _make_fit_inputs, SIZES[:1], _sample_prior),
    Call(
        "Posterior.interval",
        _make_posterior_inputs,
        POSTERIOR_SIZES,
        lambda posterior, x: posterior.interval(x),
    ),
    Call(
        "cross_check",
        _make_posterior_inputs,
        POSTERIOR_SIZES[:1],
        lambda key, x, y, posterior: js.spline.cross_check(key, x, y, posterior).scores,
        use_jit=False,
    ),
]
