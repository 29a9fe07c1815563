"""The learner protocol, and learners that run user-defined code."""

import dataclasses
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import jaxstat as js
from jaxstat import learners
from jaxstat.testing import check_learner
from tests.support import disable_strict_checks, fit_learner

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.normal(size=(50, 2)), RNG.normal(size=50), RNG.poisson(1, 50)


def make_network(num_outputs, loss, **options):
    def init(key, x):
        return 0.5 * jax.random.normal(key, (x.shape[1], 8)), jnp.zeros((8, num_outputs))

    def apply(parameters, x):
        return jnp.tanh(x @ parameters[0]) @ parameters[1]

    return learners.Gradient(init, apply, loss, optax.sgd(0.05), num_steps=50, **options)


class ConstantPredictor(NamedTuple):
    value: jax.Array

    def predict(self, x):
        return jnp.full(len(x), self.value)


@dataclasses.dataclass(frozen=True)
class MeanLearner:
    weight_exponent: float = 1

    def prepare(self, x, sample_weight=None):
        return None

    def fit(self, key, features, y, sample_weight):
        return ConstantPredictor(jnp.average(y, weights=sample_weight**self.weight_exponent))


# test_trees.py checks `TreeClassifier`, whose compiled program it shares.
@pytest.mark.parametrize(
    "learner",
    [
        learners.Linear(),
        learners.Logistic(),
        learners.Spline(6),
        learners.TreeRegressor(min_samples_leaf=2, max_features="sqrt"),
        make_network(1, lambda outputs, y: jnp.mean((outputs - y) ** 2)),
        make_network(3, optax.softmax_cross_entropy, classifies=True, batch_size=16),
        js.ensemble.Bagged(learners.Linear(3), num_resamples=5),
        MeanLearner(),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_learner_satisfies_contract(learner):
    assert repr(pickle.loads(pickle.dumps(learner))) == repr(learner)
    check_learner(learner, num_columns=2)


@pytest.mark.parametrize(
    ("weight_exponent", "message"), [(0, "ignore rows of weight zero"), (2, "repeated")]
)
def test_contract_detects_incorrect_weighting(weight_exponent, message):
    with pytest.raises(AssertionError, match=message):
        check_learner(MeanLearner(weight_exponent))


def test_bag_of_user_learner_compiles_once(compilations):
    keys = list(jax.random.split(jax.random.key(0)))
    y = Y + 5
    bag = js.ensemble.bag(keys[0], MeanLearner(), X, y, num_resamples=3)
    expected = [np.average(y, weights=np.asarray(bag.resample(index))) for index in range(3)]
    assert_allclose(np.asarray(bag.predict_members(X[:1]))[:, 0], expected, rtol=1e-6)
    compilations.clear()
    js.ensemble.bag(keys[1], MeanLearner(), X, -y, num_resamples=3).predict_members(X[1:2])
    assert not compilations


def test_user_code_is_retraced_after_its_closure_changes():
    x, factors = np.zeros((4, 1)), {"fit": 1.0, "predict": np.ones(1)}

    def apply(value, x):
        return jnp.full(len(x), value * factors["predict"])

    class ScaledMeanLearner:
        def prepare(self, x, sample_weight):
            return None

        def fit(self, key, features, y, sample_weight):
            return jax.tree_util.Partial(apply, y.mean() * factors["fit"])

    def compute_loss(outputs, y):
        return (outputs - y * factors["fit"]) ** 2 / 2

    gradient_learner = learners.Gradient(
        lambda key: jnp.zeros(1), apply, compute_loss, optax.sgd(1), num_steps=1
    )
    for learner in learners.Columns(ScaledMeanLearner(), 0), gradient_learner:
        factors["fit"], factors["predict"][0] = 1.0, 1
        assert_allclose(fit_learner(learner, x, np.ones(4)).predict(x), 1)
        factors["fit"] = 2.0
        predictor = fit_learner(learner, x, np.ones(4))
        assert_allclose(predictor.predict(x), 2)
        factors["predict"][0] = 3
        assert_allclose(predictor.predict(x), 6)


def test_divergent_gradient_training_warns():
    with pytest.warns(js.ConvergenceWarning, match="diverged"):
        fit_learner(make_network(1, lambda outputs, y: (outputs - y) ** 4), X, 1e6 * X[:, 0])


def test_gradient_training_converges_to_weighted_least_squares():
    learner = learners.Gradient(
        lambda key: jnp.zeros(2), lambda b, x: x @ b, optax.l2_loss, optax.lbfgs(), num_steps=10
    )
    expected = LinearRegression(fit_intercept=False).fit(X, Y, WEIGHTS).predict(X)
    with disable_strict_checks():
        assert_allclose(fit_learner(learner, X, Y, WEIGHTS).predict(X), expected, atol=1e-4)
