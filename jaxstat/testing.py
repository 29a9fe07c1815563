"""A test of the contract that every learner must satisfy."""

import pickle
from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstat.learners._user_learner import LearnerLike

__all__ = ["check_learner"]

# A randomized learner is compared by its mean prediction over this many keys.
NUM_KEYS = 64


def check_learner(learner: LearnerLike, *, num_rows: int = 60, num_columns: int = 3) -> None:
    """Check that a learner satisfies the protocol, on simulated data.

    Weights must be equivalent to repeated rows, exactly or on average over keys, and a row of
    weight zero must have no effect. The fit must work under `jit` and `vmap`, and its predictor
    must pickle.

    Args:
        learner: an object with `prepare` and `fit` methods.
        num_rows: the number of rows to simulate.
        num_columns: the number of columns to simulate.

    Raises:
        AssertionError: naming the first requirement that the learner violates.
    """
    rng = np.random.default_rng(0)
    x, new_x = rng.normal(size=(2, num_rows, num_columns)).astype(np.float32)
    y = (np.sin(2 * x[:, 0]) + x.sum(1) + rng.normal(size=num_rows)).astype(np.float32)
    is_classifier = getattr(learner, "classifies", False)
    if is_classifier:
        y = np.eye(3, dtype=np.float32)[np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))]
    # The counts sum to `num_rows`, so the repeated rows reuse the compiled program.
    counts = rng.multinomial(num_rows, rng.dirichlet(np.full(num_rows, 2)))
    weights = counts.astype(np.float32)

    def fit(seed: ArrayLike, x: Array, y: Array, weights: Array) -> object:
        return learner.fit(jax.random.key(seed), learner.prepare(x, weights), y, weights)

    def predict(predictor: object) -> Array:
        method = getattr(predictor, "predict_proba" if is_classifier else "predict", predictor)
        return cast(Callable[[np.ndarray], Array], method)(new_x)

    def is_close(actual: ArrayLike, expected: ArrayLike, sampling_error: ArrayLike = 0) -> bool:
        tolerance = 2e-3 * y.std() + sampling_error
        return bool((np.abs(np.asarray(actual) - expected) <= tolerance).all())

    predictor = fit(0, *jax.device_put((x, y, weights)))
    expected = np.asarray(predict(predictor))
    _check(expected.shape == y.shape, f"predict shape {y.shape}, not {expected.shape}")
    _check(bool(np.isfinite(expected).all()), "predict finite values")
    _check(not is_classifier or is_close(expected.sum(1), 1), "return probabilities that sum to 1")
    unpickled = pickle.loads(pickle.dumps(predictor))
    _check(is_close(predict(unpickled), expected), "predict the same values after pickling")

    fit_batch = jax.jit(jax.vmap(lambda *data: predict(fit(*data)), (0, None, None, 0)))

    def predict_over_keys(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.asarray(fit_batch(np.arange(NUM_KEYS), x, y, np.tile(weights, (NUM_KEYS, 1))))

    weighted = predict_over_keys(x, y, weights)
    _check(is_close(weighted[0], expected), "return the same fit under jit and vmap")
    is_unused = (counts == 0)[:, None]
    perturbed_y = np.where(is_unused if is_classifier else is_unused[:, 0], y[::-1], y)
    perturbed = predict_over_keys(np.where(is_unused, 3 * new_x, x), perturbed_y, weights)
    _check(is_close(perturbed, weighted), "ignore rows of weight zero")
    repeated = predict_over_keys(x.repeat(counts, 0), y.repeat(counts, 0), np.ones_like(weights))
    standard_errors = np.sqrt((weighted.var(0) + repeated.var(0)) / (NUM_KEYS - 1))
    is_equivalent = is_close(weighted.mean(0), repeated.mean(0), 5 * standard_errors)
    _check(is_equivalent, "treat weights as repeated rows")


def _check(is_satisfied: bool, requirement: str) -> None:
    if not is_satisfied:
        raise AssertionError(f"A learner must {requirement}.")
