"""Every public numerical call under `jit`, `vmap` and `grad`, as the docs' table lists them."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose

from jaxstat import conjugate, ensemble, learners, mcmc, mixture, random, resample, spline, theory
from tests.support import ignore_convergence_warnings

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(48, 2)) + 5 * (np.arange(48) % 2)[:, None])
Y = np.float32(np.sin(X[:, 0]) + 0.3 * RNG.normal(size=48))
DIRECTION = np.float32(RNG.normal(size=X.shape))
CLASSES = np.float32(np.eye(2)[(Y > 0) * 1])
SHORT_RUN = {"num_chains": 2, "num_warmup": 10, "num_draws": 4}


def make_model(x):
    return mixture.GaussianMixture([0.5, 0.5], x[:2], [np.eye(2)] * 2)


def make_prior():
    return mixture.Prior(1, [2, 2], 0.1, 4, 1)


def fit_learner(learner, x, y=Y):
    return learner.fit(key(0), learner.prepare(x), y)


def call_mixture_methods(x):
    model, incomplete = make_model(x), jnp.asarray(x).at[:, 1].set(jnp.nan)
    round_tripped = mixture.GaussianMixture.from_unconstrained(
        jax.lax.stop_gradient(model).unconstrained()
    )
    outputs = (
        model.log_prob(x),
        model.responsibilities(x)[:, 0],
        model.sample(key(0), 2),
        model.impute(incomplete),
    )
    return *outputs, model.condition(0, x[0, 0]).means, round_tripped.weights, model.predict(x)


def fit_spline(x):
    fit = spline.fit(x[:, 0], Y, num_basis=6, tau=1, noise_variance=0.1)
    # The gradient of a draw holds in expectation, so it is checked on the moments of many.
    bounds, draws = fit.interval(2.0), fit.sample(key(0), 2.0, 4000)
    return (
        fit.predict(2.0),
        fit.std(2.0),
        *bounds,
        draws.mean(),
        draws.std(),
        fit.log_prob(2.0, 1.0),
    )


def update_conjugate_priors(x):
    normal = conjugate.NormalInverseWishart([0, 0], 1, 4, 1)
    regression = conjugate.LinearRegression([0, 0], 1, dof=3, scale=1)
    bernoulli, categorical = (
        conjugate.BetaBernoulli(x[1, 0], 1),
        conjugate.DirichletCategorical(x[1]),
    )
    return (
        normal.update(x).log_predictive(x[:1]),
        normal.log_evidence(x) / 100,
        regression.update(x, Y).predict(x[:1]),
        regression.log_evidence(x, Y),
        bernoulli.log_evidence([0, 1]),
        categorical.update([0, 1]).log_predictive([1]),
    )


def evaluate_basis(x):
    basis = spline.BSpline(np.arange(-12.0, 18, 3))
    return spline.Curve(basis, x[:6, 0])(x[:3, 1]), spline.statistics(basis, x[:, 0], Y).cross


def run_chains(x):
    kernel = mcmc.gibbs({"a": lambda key, state, data: data.mean() + jax.random.normal(key)})
    return mcmc.run(key(0), kernel, {"a": 0.0}, data=x, **SHORT_RUN).draws["a"]


def average_models(x):
    regression = conjugate.LinearRegression([0, 0], 1, noise_variance=1)
    return ensemble.average([regression, regression.update(x, Y)], x[0]).std(x[:2])


def fit_bag(x):
    bag = ensemble.bag(key(0), learners.Linear(), x, Y, num_resamples=10)
    return bag.predict(x[:2]), bag.out_of_bag(x, Y).error


def sample_variates(x):
    a, keys = x[1], jax.random.split(key(0), 5)
    gammas = random.gamma(keys[0], a), random.log_gamma(keys[1], a), random.dirichlet(keys[2], a)
    return (
        *gammas,
        random.inverse_wishart(keys[4], a[0], jnp.eye(2)),
    )


CALLS = {
    "a `GaussianMixture`'s methods": call_mixture_methods,
    "`mixture.em`": lambda x: mixture.em(x, make_model(X), max_steps=2, tolerance=0).model.means,
    "`mixture.fit`": lambda x: mixture.fit(key(0), x, 2, num_starts=1).model.means,
    "`mixture.statistics`, `Prior.update`": lambda x: (
        make_prior().update(mixture.statistics(make_model(x), x)).mode().means
    ),
    "`mixture.sweep`, `gibbs`": lambda x: mixture.gibbs(
        key(0), x, 2, prior=make_prior(), start=make_model(x), **SHORT_RUN
    ).log_prob(x[:2]),
    "`spline.fit` and its predictions": fit_spline,
    "`spline.BSpline`, `Curve`, `statistics`": evaluate_basis,
    "`spline.gibbs`": lambda x: spline.gibbs(
        key(0), X[:, 0], x[:, 1], num_basis=5, tau=1, **SHORT_RUN
    ).predict(2.0),
    "the `conjugate` families": update_conjugate_priors,
    "`mcmc.run`": run_chains,
    "`mcmc.rhat`, `ess`, `mcse`, `nested_rhat`": lambda x: [
        *(f(x.reshape(4, -1)) for f in (mcmc.rhat, mcmc.ess, mcmc.mcse)),
        mcmc.nested_rhat(x, 4),
    ],
    "`random.gamma`, `log_gamma`, `dirichlet`, `inverse_wishart`": sample_variates,
    "`random.categorical`": lambda x: random.categorical(key(0), 1000 * (x[1] - X[1]), shape=20),
    "`resample.bootstrap`": lambda x: (
        resample.bootstrap(key(0), jnp.mean, x[:, 0], num_resamples=50).standard_error
    ),
    "`resample.quantile`, `median`": lambda x: resample.median(x[:, 0]),
    "`learners.Logistic`": lambda x: fit_learner(learners.Logistic(), x, CLASSES).predict_proba(
        x[:2]
    )[:, 0],
    "the trees": lambda x: fit_learner(learners.TreeRegressor(max_depth=1), x, x[:, 1]).predict(
        x[:2]
    ),
    "`ensemble.bag`, `learners.Linear`": fit_bag,
    "`ensemble.stack`, `cross_validate`": lambda x: (
        ensemble.stack(key(0), [learners.Linear()], x, Y, constraint="none").weights
    ),
    "`ensemble.stacking_weights`, `log_score_weights`": lambda x: [
        ensemble.stacking_weights(x, X.mean(1))[0],
        ensemble.log_score_weights(x)[0],
    ],
    "`ensemble.average`": average_models,
    "`ensemble.average_subsets`": lambda x: ensemble.average_subsets(x, Y).coefficients,
    "the `theory` formulas": lambda x: [
        theory.variance_of_mean(x[1, 0], 0.3, 5),
        theory.vote_threshold(x[1, 0] / 8, 2),
    ],
}


PAGE = (Path(__file__).parents[1] / "docs" / "pipelines.md").read_text(encoding="utf-8")
GRADIENT_TABLE = dict(re.findall(r"^\| (.+) \| (yes|no|in expectation) \|$", PAGE, re.M))
STEP_SIZE = 0.01


@pytest.mark.parametrize("name", sorted(GRADIENT_TABLE.keys() | CALLS.keys()))
def test_a_call_supports_the_documented_transformations(name, compilations):
    """A gradient is compared with finite differences, and any other value with an eager call."""
    call, has_gradient = CALLS[name], GRADIENT_TABLE[name] == "yes"

    def compute_total(step):
        return sum(output.sum() for output in jax.tree.leaves(call(X + step * DIRECTION)))

    function = jax.value_and_grad(compute_total) if has_gradient else compute_total
    batched, steps = jax.jit(jax.vmap(function)), np.float32([0, -STEP_SIZE, STEP_SIZE])
    values, *derivatives = jax.tree.leaves(jax.device_get(batched(steps)))
    compilations.clear()
    assert_allclose(jax.tree.leaves(batched(steps[::-1]))[0], values[::-1], rtol=1e-4)
    assert not compilations
    assert np.ptp(values) > 0
    if has_gradient:
        expected = (values[2] - values[1]) / (2 * STEP_SIZE)
        assert_allclose(derivatives[0][0], expected, rtol=0.02, atol=1e-5 * abs(values[0]))
    else:
        with ignore_convergence_warnings():
            outputs = jax.tree.leaves(call(X))
        assert_allclose(values[0], sum(np.sum(np.asarray(a)) for a in outputs), rtol=1e-4)
