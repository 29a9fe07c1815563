"""Gradients through fits, against finite differences in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.random import key
from numpy.testing import assert_allclose
from scipy import special

import jaxstat as js
from jaxstat._core.user_code.callables import iterate_equations
from jaxstat.mixture import GaussianMixture, Prior, em, fit
from jaxstat.mixture._gaussian.conversion import convert_covariance
from tests import support
from tests.support import BLOB_LABELS, get_parameters, make_blobs

RNG = np.random.default_rng(1)
X, WEIGHTS = make_blobs() - 3 * BLOB_LABELS[:, None], RNG.integers(4, size=500).astype(float)
DIRECTIONS = RNG.normal(size=X.shape), RNG.normal(size=500) * WEIGHTS, RNG.normal(size=3)
MISSING_MASK = np.where(RNG.random(X.shape) < 0.15, np.nan, 0)
START = np.array([0.5, 0.5]), np.array([[0.0, 0], [2, 2]]), np.array([np.eye(2)] * 2)


def summarize_parameters(weights, means, covariances, bic):
    return means.sum() + covariances[0].sum() + weights[0] + bic / 1000


def summarize_fit(result):
    model = result.model
    return summarize_parameters(model.weights, model.means, model.covariances, result.bic)


def summarize_float64_em(x, sample_weight, num_steps):
    """Run weighted EM in NumPy from `START`."""
    x, parameters = np.nan_to_num(x), START
    for _ in range(num_steps):
        responsibilities = special.softmax(support.compute_log_joint(x, *parameters), 1)
        counts, means, scatter = support.compute_moments(
            x, sample_weight[:, None] * responsibilities
        )
        parameters = counts / counts.sum(), means, scatter / counts[:, None, None]
    log_likelihood = sample_weight @ special.logsumexp(support.compute_log_joint(x, *parameters), 1)
    return summarize_parameters(*parameters, 11 * np.log(sample_weight.sum()) - 2 * log_likelihood)


def assert_directional_derivative(gradients, reference, point, rtol=3e-3, step=1e-4):
    """Compare `gradients` at `point` with central differences of `reference`."""
    directions = DIRECTIONS[: len(point)]
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    forward, backward = (
        float(reference(*(p + sign * step * d for p, d in zip(point, directions, strict=True))))
        for sign in (1, -1)
    )
    actual = sum(map(np.vdot, gradients, directions))
    assert_allclose(actual, (forward - backward) / (2 * step), rtol=rtol)


def make_em_gradient(**options):
    """Return `(x, weights, start) -> (gradients, model)`."""

    def summarize_em(x, weights, start):
        result = em(x, start, sample_weight=weights, **options)
        return summarize_fit(result), result.model

    return jax.grad(summarize_em, (0, 1), has_aux=True)


EM_GRADIENTS = {
    "fixed steps": jax.jit(make_em_gradient(max_steps=3, tolerance=0)),
    "few steps": jax.jit(make_em_gradient(max_steps=10)),
    # Only an eager call can warn.
    "implicit": make_em_gradient(max_steps=300),
}


def test_implicit_gradient_of_fit():
    def summarize(x, weights):
        return summarize_fit(fit(key(0), x, 2, sample_weight=weights, num_starts=2))

    gradients = jax.jit(jax.grad(summarize, (0, 1)))(X, WEIGHTS)
    reference = functools.partial(summarize_float64_em, num_steps=600)
    assert_directional_derivative(gradients, reference, (X, WEIGHTS))


@pytest.mark.parametrize(("mode", "num_steps"), [("fixed steps", 3), ("few steps", 10)])
def test_unrolled_gradient_ignores_rows_of_zero_weight(mode, num_steps):
    point = np.where(WEIGHTS[:, None] > 0, X, np.nan), WEIGHTS
    gradients, _ = EM_GRADIENTS[mode](*point, GaussianMixture(*START))
    reference = functools.partial(summarize_float64_em, num_steps=num_steps)
    assert_directional_derivative(gradients, reference, point, rtol=1e-3)


def test_implicit_gradient_with_a_prior_tied_covariance_and_missing_values():
    def summarize_em(x, weights, shifts, tolerance=None):
        prior = Prior(
            3 + shifts[0], jnp.full(2, shifts[1]), 2 + shifts[2], 9 + shifts[0], 4 + shifts[1]
        )
        options = {"covariance": "tied", "prior": prior, "missing": True, "tolerance": tolerance}
        return summarize_fit(
            em(x + MISSING_MASK, GaussianMixture(*START), sample_weight=weights, **options)
        )

    point = X, WEIGHTS, np.zeros(3)
    gradients = jax.device_get(jax.jit(jax.grad(summarize_em, (0, 1, 2)))(*point))
    with jax.enable_x64():
        reference = jax.jit(functools.partial(summarize_em, tolerance=1e-16))
        assert_directional_derivative(gradients, reference, point)


def test_gradient_of_the_default_prior():
    evaluate = jax.jit(jax.value_and_grad(lambda x: Prior.from_data(x, 2).scale.sum()))
    # The scale is nearly quadratic in x, so a step that is long enough for float32 is accurate.
    x = make_blobs() + 5 * BLOB_LABELS[:, None]
    assert_directional_derivative([evaluate(x)[1]], lambda x: evaluate(x)[0], [x], step=0.03)


def test_implicit_gradient_without_convergence_is_nan_and_warns():
    x = np.random.default_rng(0).normal(size=X.shape)
    start = GaussianMixture(START[0], 0.01 * START[1], START[2])
    with pytest.warns(js.ConvergenceWarning, match="implicit gradient is NaN"):
        (gradient, _), _ = EM_GRADIENTS["implicit"](x, np.ones(500), start)
    assert np.isnan(gradient).all()


def test_implicit_gradient_memory_is_independent_of_max_steps():
    def get_max_array_size(max_steps):
        start = GaussianMixture(*START)
        gradient = jax.grad(lambda x: em(x, start, max_steps=max_steps).model.means[0, 0])
        equations = iterate_equations(jax.make_jaxpr(gradient)(X).jaxpr)
        return max(getattr(v.aval, "size", 0) for equation in equations for v in equation.outvars)

    assert get_max_array_size(200) == get_max_array_size(400)


@pytest.mark.parametrize("mode", ["few steps", "implicit"])
def test_warm_start_gradient_is_finite_while_a_component_empties(mode, compilations):
    model = GaussianMixture(*START)
    for index, shift in enumerate(np.linspace(0, -8, 80)):
        x, weights = (
            make_blobs() + 0.1 * shift * BLOB_LABELS[:, None],
            np.exp(9 * shift * BLOB_LABELS),
        )
        with support.ignore_convergence_warnings():
            gradients, model = EM_GRADIENTS[mode](x, weights, model)
        assert all(np.isfinite(gradient).all() for gradient in gradients)
        if index == 0:
            compilations.clear()
    assert not compilations
    assert np.asarray(model.weights).min() < 1e-6


@pytest.mark.parametrize("covariance", ["full", "spherical"])
def test_optax_reaches_the_em_optimum_in_any_units(covariance):
    x, optimizer = 1e6 + 1e-3 * X, optax.adam(0.02)
    start = GaussianMixture(START[0], 1e6 + 1e-3 * START[1], 1e-6 * START[2])

    def compute_loss(parameters):
        return -GaussianMixture.from_unconstrained(parameters).log_prob(x).mean()

    def train_step(carry, _):
        parameters, optimizer_state = carry
        updates, optimizer_state = optimizer.update(
            jax.grad(compute_loss)(parameters), optimizer_state
        )
        return (optax.apply_updates(parameters, updates), optimizer_state), None

    @jax.jit
    def train(model):
        parameters = model.unconstrained()
        carry = parameters, optimizer.init(parameters)
        (parameters, _), _ = jax.lax.scan(train_step, carry, length=1000)
        return GaussianMixture.from_unconstrained(parameters)

    _, means, covariances = get_parameters(train(convert_covariance(start, covariance)))
    expected = START
    for _ in range(300):
        expected = support.run_em_step(X, *expected, covariance)
    assert_allclose(means, 1e6 + 1e-3 * expected[1], atol=1e-5, rtol=0)
    assert_allclose(covariances, 1e-6 * expected[2], atol=1e-8)


def test_density_gradient_is_finite_far_from_every_component():
    def sum_log_prob(parameters, x):
        return GaussianMixture.from_unconstrained(parameters).log_prob(x).sum()

    rows = np.array([[1e3, 0], [-1e12, 1e12], [1e30, 0]])
    parameters = GaussianMixture(*START).unconstrained()
    gradients = jax.device_get(jax.jit(jax.grad(sum_log_prob, (0, 1)))(parameters, rows))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert_allclose(gradients[1][0], [2 - 1e3, 2], rtol=1e-5)
