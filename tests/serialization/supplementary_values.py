"""The savable types that `reference_values` lacks, and the calls of the saved checkpoints."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jaxstat as js

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
X = np.stack([np.linspace(0, 3, 40), np.arange(40) * 7 % 11], 1)
Y = np.sin(2 * X[:, 0]) + 0.1 * X[:, 1] + 0.1 * np.cos(np.arange(40) ** 2)
LABELS = np.where(Y > 0.5, "high", "low")
FRAME = pd.DataFrame(X, columns=["dose", "site"])
SHORT_RUN = {"num_chains": 2, "num_warmup": 20, "num_draws": 8}


class Level(NamedTuple):
    value: jax.Array

    def predict(self, x):
        return jnp.full(len(x), self.value)


class Mean:
    def prepare(self, x, sample_weight):
        return None

    def fit(self, key, features, y, sample_weight):
        return Level(jnp.average(y, weights=sample_weight))


def init(key, x):
    return jnp.zeros(2)


def apply(parameters, x):
    return x @ parameters


def kernel(key, state, data):
    return data * state + jax.random.normal(key, state.shape)


def simulate(key, x):
    return jnp.sin(x) + 0.3 * jax.random.normal(key, x.shape)


def normal_model():
    import numpyro

    numpyro.sample("a", numpyro.distributions.Normal(0, 1))


def make_learners():
    learners = js.learners
    return {
        "linear": learners.Linear(ridge=1),
        "logistic": learners.Logistic(),
        "spline": learners.Spline(num_basis=6),
        "tree regressor": learners.TreeRegressor(max_depth=3),
        "tree classifier": learners.TreeClassifier(max_depth=3),
        "columns": learners.Columns(learners.Linear(), [1]),
        "bagged": js.ensemble.Bagged(learners.Linear(), num_resamples=3),
        "gradient": learners.Gradient(init, apply, optax.squared_error, OPTIMIZER, num_steps=20),
    }


OPTIMIZER = optax.sgd(0.01)
CODE = {
    "init": init,
    "apply": apply,
    "loss": optax.squared_error,
    "optimizer": OPTIMIZER,
    "Level": Level,
}


def get_response(name):
    return LABELS if name in ("logistic", "tree classifier") else Y


def make_values():
    mixture, ensemble, learners, key = js.mixture, js.ensemble, js.learners, jax.random.key
    x = js.datasets.faithful()[:40]
    frame = pd.DataFrame(x, columns=["length", "wait"])
    weights, labels = np.arange(40) % 3, np.where(np.arange(40) < 4, x[:, 0] > 3, -1)
    prior = mixture.Prior(1.0, x.mean(0), 0.01, 4.0, np.diag([1.0, 100.0]))
    start = mixture.GaussianMixture([0.5, 0.5], [[2, 55], [4, 80]], [np.diag([1, 50])] * 2)
    fits = {
        name: mixture.em(frame, start, covariance=name) for name in ("tied", "diag", "spherical")
    }
    forest = ensemble.bag(key(0), learners.TreeRegressor(max_depth=3), FRAME, Y, num_resamples=20)
    draws = {"a": np.random.default_rng(0).normal(size=(16, 50))}
    basis = js.spline.BSpline.from_data(X[:, 0], 6)

    def update_coin(data):
        return js.conjugate.BetaBernoulli(1, 1).update(data)

    return {
        "fits": fits,
        "table": fits["tied"].table,
        "labeled posterior": mixture.gibbs(
            key(0),
            frame,
            2,
            covariance="diag",
            prior=prior,
            sample_weight=weights,
            labels=labels,
            **SHORT_RUN,
        ),
        "summarized posterior": mixture.gibbs(
            key(0), x, 2, covariance="tied", prior=prior, num_stored=2, **SHORT_RUN
        ),
        "cross-check": js.mcmc.cross_check(key(0), draws, normal_model, num_chains=16),
        "die": js.conjugate.DirichletCategorical([1, 2, 3]).update([0, 2, 2]),
        "spline statistics": js.spline.statistics(basis, X[:, 0], Y),
        "named spline": js.spline.fit(FRAME, Y, num_basis=6, sample_weight=1.0 + weights),
        "forest": forest,
        "out of bag": forest.out_of_bag(FRAME, Y),
        "diversity": forest.diversity(FRAME, Y),
        "decomposition": ensemble.bias_variance(
            key(0), learners.Linear(), X[:, 0], simulate, truth=jnp.sin, num_repeats=5
        ),
        "spline bag": ensemble.bag(key(0), learners.Spline(num_basis=6), X, Y, num_resamples=3),
        "user bag": ensemble.bag(key(0), Mean(), X, Y, num_resamples=3),
        "classifier stack": ensemble.stack(
            key(0), {"a": learners.Logistic(), "b": learners.Logistic(10)}, X, LABELS, folds=3
        ),
        "sampled subsets": ensemble.average_subsets(
            FRAME, Y, key=key(0), method="gibbs", num_chains=4, num_steps=50
        ),
        "model bootstrap": js.resample.bootstrap(
            key(0), update_coin, (Y > 0.5).astype(float), num_resamples=200
        ),
        "parametric bootstrap": js.resample.parametric_bootstrap(
            key(0),
            jnp.mean,
            Y,
            lambda key, y: y + jax.random.normal(key, y.shape),
            num_resamples=200,
        ),
        "learners": make_learners(),
        "features": {name: learner.prepare(X) for name, learner in make_learners().items()},
    }


def compute_outputs(values):
    """Return what each value gives through its documented attributes and methods."""
    x = js.datasets.faithful()[40:43]
    frame = pd.DataFrame(x[:, ::-1], columns=["wait", "length"])
    reordered = FRAME[["site", "dose"]][:3]
    outputs = {name: fit.model.covariances for name, fit in values["fits"].items()}
    for name, learner in values["learners"].items():
        predictor = learner.fit(jax.random.key(0), values["features"][name], get_response(name))
        predict = predictor.predict if get_response(name) is Y else predictor.predict_proba
        outputs[name] = predict(X[::9])
    for name in ("spline bag", "user bag"):
        outputs[name] = values[name].predict_members(X[:3])
    for name in ("forest", "named spline", "sampled subsets"):
        outputs[name] = values[name].predict(reordered)
    outputs |= {
        "named fit": values["fits"]["tied"].model.log_prob(frame),
        "table": values["table"]["weight"],
        "labeled posterior": values["labeled posterior"].log_prob(frame),
        "summarized posterior": values["summarized posterior"].summary()["mean"],
        "cross-check": values["cross-check"].table["location_z"],
        "die": values["die"].log_predictive([0, 1, 2]),
        "spline statistics": js.conjugate.LinearRegression(np.zeros(6), 9.0, noise_variance=0.1)
        .update(values["spline statistics"])
        .mean,
        "forest resample": values["forest"].resample(1),
        "out of bag": values["out of bag"].predictions,
        "diversity": values["diversity"].correlation,
        "decomposition": values["decomposition"].variance,
        "classifier stack": values["classifier stack"].predict_proba(X[::9]),
        "model bootstrap": values["model bootstrap"].standard_error.a,
        "parametric bootstrap": values["parametric bootstrap"].interval(),
    }
    return {name: np.asarray(value, float).tolist() for name, value in outputs.items()}


def run_mixture(**options):
    return js.mixture.gibbs(jax.random.key(0), js.datasets.faithful(), 2, **options)


def run_spline(**options):
    return js.spline.gibbs(jax.random.key(0), *js.datasets.motorcycle(), **options)


def run_kernel(**options):
    sizes = {"num_chains": 8, "num_warmup": 10, "num_draws": 400}
    return js.mcmc.run(jax.random.key(0), kernel, [0.0], data=0.5, **sizes, **options)


def run_summarized_kernel(**options):
    return run_kernel(num_stored=7, **options)
