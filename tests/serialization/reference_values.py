"""One of each main savable type, and the outputs that it gives."""

import datetime
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxstat as js
from tests.serialization.supplementary_values import SHORT_RUN, X, Y, apply, kernel
from tests.support import fit_learner

EPOCH = np.array([1.7e9, 0])


CODE = {"apply": apply, "kernel": kernel}


def make_values():
    mixture, spline, ensemble, learners = js.mixture, js.spline, js.ensemble, js.learners
    resample, conjugate, key = js.resample, js.conjugate, functools.partial(jax.random.key, 0)
    x = js.datasets.faithful()[:40] + EPOCH
    incomplete = np.where(np.arange(80).reshape(40, 2) % 9, x, np.nan)
    fit, smooth = mixture.fit(key(), x, 2, max_steps=30), spline.fit(X, Y, num_basis=6)
    prior, intervals = mixture.Prior.from_data(x, 2), (np.arange(40), np.arange(40) + 2)
    days = np.array([datetime.date(2020, 1, 1 + (value > 1)) for value in Y])
    network = learners.Gradient(
        lambda key, x: jnp.zeros(2), apply, lambda a, b: (a - b) ** 2, optax.sgd(0.01)
    )
    base_learners = [learners.Linear(), learners.Columns(learners.Spline(num_basis=6), [0])]
    schemes = [resample.Bayesian(), resample.Subsample(0.5), resample.Block(4)]
    schemes += [
        resample.Stratified(Y > 1),
        resample.Grouped(X[:, 1]),
        resample.Sequential(*intervals),
    ]
    folds = [resample.LeaveOneOut(), resample.GroupFold(X[:, 1]), resample.TimeFold(3)]
    folds += [resample.PurgedFold(*intervals, num_folds=3)]
    mesh = jax.make_mesh((2,), ("row",))
    return {
        "fit": fit,
        "prior": prior,
        "statistics": mixture.statistics(fit.model, x),
        "conditional": prior.update(mixture.statistics(fit.model, x)),
        "unconstrained": fit.model.unconstrained(),
        "posterior": mixture.gibbs(key(), incomplete, 2, prior=prior, **SHORT_RUN),
        "spread posterior": mixture.gibbs(
            key(), x, 2, prior=prior, start=fit.model, fixed="weights", mesh=mesh, **SHORT_RUN
        ),
        "selection": mixture.select(key(), x[:, 1], num_components=[1, 2], criterion="evidence"),
        "smooth": smooth,
        "term": smooth.term(0),
        "curve": spline.Curve(spline.BSpline.from_data(X[:, 0], 5), np.arange(5.0)),
        "smooth posterior": spline.gibbs(key(), X[:, 0], Y, num_basis=6, mesh=mesh, **SHORT_RUN),
        "run": js.mcmc.run(key(), kernel, [0.0], data=0.5, **SHORT_RUN),
        "running": js.mcmc.run(key(), kernel, [0.0], data=0.5, num_stored=2, **SHORT_RUN),
        "bootstrap": resample.bootstrap(key(), jnp.mean, Y + 1.7e9, num_resamples=200),
        "forest": ensemble.bag(key(), learners.TreeClassifier(), X, days, num_resamples=3),
        "logistic": fit_learner(learners.Logistic(), X, np.where(Y > 1, "high", "low")),
        "network": fit_learner(network, X, Y),
        "stack": ensemble.stack(key(), base_learners, X, Y, folds=3),
        "validation": ensemble.cross_validate(key(), learners.Linear(), X, Y, folds=3),
        "subsets": ensemble.average_subsets(X, Y),
        "average": ensemble.average([smooth, spline.fit(X, Y, num_basis=6, tau=1.0)]),
        "line": conjugate.LinearRegression(np.zeros(2), 9.0, noise_variance=0.1).update(X, Y),
        "coin": conjugate.BetaBernoulli(1, 2).update([1, 1, 0]),
        "normal": conjugate.NormalInverseWishart([0.0, 0.0], 1.0, 4.0, np.eye(2)).update(X),
        "schemes": schemes,
        "folds": folds,
    }


def compute_outputs(values):
    x = js.datasets.faithful()[40:43] + EPOCH
    outputs = {
        name: values[name].predict(X[:3]) for name in ("network", "stack", "subsets", "average")
    }
    outputs |= {name: values[name].predict_proba(X[::9]) for name in ("forest", "logistic")}
    outputs |= {name: values[name].log_prob(x) for name in ("posterior", "spread posterior")}
    outputs |= {name: values[name].summary()["mean"] for name in ("run", "running")}
    outputs |= {
        "fit": values["fit"].model.means - EPOCH,
        "prior": values["prior"].scale,
        "statistics": values["statistics"].scatter,
        "conditional": values["conditional"].mode().weights,
        "unconstrained": js.mixture.GaussianMixture.from_unconstrained(
            values["unconstrained"]
        ).weights,
        "selection": values["selection"].table["log_evidence"],
        "smooth": values["smooth"].std(X[:3]),
        "term": values["term"].predict(X[:3, 0]),
        "curve": values["curve"](X[:3, 0]),
        "smooth posterior": values["smooth posterior"].predict(X[:3, 0]),
        "bootstrap": np.array(values["bootstrap"].interval()) - 1.7e9,
        "validation": values["validation"].predictions,
        "line": values["line"].log_predictive(X[:3], Y[:3]),
        "coin": values["coin"].log_predictive([1]),
        "normal": values["normal"].log_predictive(X[:3]),
        "schemes": [scheme.weights(jax.random.key(0), 40).sum() for scheme in values["schemes"]],
        "folds": [folds.weights(40)[0].sum() for folds in values["folds"]],
    }
    return {name: np.asarray(value, float).tolist() for name, value in outputs.items()}
