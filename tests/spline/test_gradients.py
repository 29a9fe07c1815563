"""Derivatives of `spline.fit`, and its handling of traced input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxstat.spline import fit
from tests.spline import dense

NUM_ROWS, NUM_BASIS = 60, 20
RNG = np.random.default_rng(0)
X = RNG.random(NUM_ROWS)
Y = np.sin(2 * np.pi * X) + 0.3 * RNG.normal(size=NUM_ROWS)


def compute_dense_outputs(x, y, weights, tau):
    """Return the mean at 0.3, the standard deviation at 0.8, the log evidence and the edf."""
    model = dense.make_spline_model(x, y, NUM_BASIS, weights)
    tau, noise_variance = model.solve_score_equations(tau)
    mean, covariance, log_evidence = model.compute_posterior([tau], noise_variance)
    design = dense.make_design(x, NUM_BASIS, [0.3, 0.8])
    edf = np.trace(covariance @ model.gram) / noise_variance
    return np.array([design[0] @ mean, dense.compute_std(design, covariance)[1], log_evidence, edf])


@pytest.mark.parametrize("is_tau_fixed", [False, True], ids=["tau estimated", "tau fixed"])
def test_gradients_match_finite_differences(is_tau_fixed):
    # The gap in x leaves some coefficients determined by the prior alone.
    inputs = {
        "x": X + 0.7 * (X > 0.5),
        "y": Y,
        "weights": np.random.default_rng(1).uniform(0.5, 2, NUM_ROWS),
        "tau": np.float64(0.02) if is_tau_fixed else None,
    }

    def compute_outputs(inputs):
        options = {"sample_weight": inputs["weights"], "tau": inputs["tau"], "num_basis": NUM_BASIS}
        result = fit(inputs["x"], inputs["y"], **options)
        curve, std = result.predict(0.3)[0], result.std(0.8)[0]
        return jnp.stack([curve, std, result.log_evidence, result.edf])

    jacobians, rng = jax.jit(jax.jacrev(compute_outputs))(inputs), np.random.default_rng(2)
    for name, value in inputs.items():
        if value is None:
            continue
        direction = rng.normal(size=np.shape(value)) * np.minimum(np.abs(value), 0.1)
        forward, backward = (
            compute_dense_outputs(**inputs | {name: value + step * direction})
            for step in (1e-5, -1e-5)
        )
        actual = np.asarray(jacobians[name]).reshape(4, -1) @ np.ravel(direction)
        assert_allclose(actual, (forward - backward) / 2e-5, rtol=5e-3, atol=1e-5, err_msg=name)


def fit_with_prior(covariance, weights):
    return fit(X, Y, prior=covariance, tau=0.5, noise_variance=0.09, sample_weight=weights)


@jax.jit
def differentiate_by_prior(covariance, weights):
    """Return the log evidence, `converged`, and the gradient of the former by `covariance`."""

    def compute_log_evidence(covariance):
        result = fit_with_prior(covariance, weights)
        return result.log_evidence, result.converged

    outputs, gradient = jax.value_and_grad(compute_log_evidence, has_aux=True)(covariance)
    return *outputs, gradient


@pytest.mark.parametrize("length_scale", [3.0, 5.0])
def test_traced_ill_conditioned_prior_gives_the_exact_evidence_and_gradient(length_scale):
    squared_distances = np.subtract.outer(np.arange(NUM_BASIS), np.arange(NUM_BASIS)) ** 2
    covariance = np.exp(-squared_distances / (2 * length_scale**2))
    tangent = covariance * squared_distances / length_scale**3
    log_evidence, _, gradient = differentiate_by_prior(covariance, np.ones(NUM_ROWS))

    design = dense.make_design(X, NUM_BASIS)
    precision = np.linalg.inv(0.5 * design @ covariance @ design.T + 0.09 * np.eye(NUM_ROWS))
    expected = (np.linalg.slogdet(precision / (2 * np.pi))[1] - Y @ precision @ Y) / 2
    score = np.outer(precision @ Y, precision @ Y) - precision
    expected_slope = np.sum(score * (0.5 * design @ tangent @ design.T)) / 2
    assert_allclose(log_evidence, expected, atol=0.01)
    assert_allclose(np.sum(np.asarray(gradient) * tangent), expected_slope, atol=0.02)
    if length_scale == 5:  # The eager factorization discards the directions lost to rounding.
        eager_fit = fit_with_prior(covariance, np.ones(NUM_ROWS))
        assert_allclose(eager_fit.log_evidence, expected, atol=0.01)


def test_invalid_traced_values_give_converged_false():
    ones, with_negative = np.ones(NUM_ROWS), np.r_[-1, np.ones(NUM_ROWS - 1)]
    assert differentiate_by_prior(np.eye(NUM_BASIS), ones)[1]
    assert not differentiate_by_prior(np.diag(with_negative[:NUM_BASIS]), ones)[1]
    assert not differentiate_by_prior(np.eye(NUM_BASIS), with_negative)[1]
