"""Validate a learner with its data once, and train on the result. The ensembles use these."""

from typing import NamedTuple

import jax
from jax import Array

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat.learners._learner import (
    InputSchema,
    Learner,
    fit_prepared,
    has_failed,
    increase_capacity,
    prepare_features,
)
from jaxstat.learners._predictor import Predictor
from jaxstat.learners._target_encoding import TargetEncoding, encode_targets
from jaxstat.learners._user_learner import LearnerLike, validate_learner


class LearningProblem(NamedTuple):
    """A learner with its validated `(D, N)` rows and `(K, N)` targets."""

    learner: Learner
    rows: DoubleWord
    targets: DoubleWord
    weights: HostOrDeviceArray | None
    encoding: TargetEncoding
    schema: InputSchema


def validate_problem(
    learner: LearnerLike, x: DataLike, y: DataLike, sample_weight: DataLike | None
) -> LearningProblem:
    """Validate a learner and its data, and transfer the data to the device."""
    adapted, rows, weights, schema = validate_learner(learner)._validate_input(x, sample_weight)
    targets, encoding = encode_targets(y, rows.high.shape[1], weights, adapted.classifies)
    adapted = adapted._refresh_cache_key(rows.high.shape, encoding.num_outputs)
    return LearningProblem(adapted, rows, targets, weights, encoding, schema)


@jax.jit(static_argnames="encoding")
def train_predictor(
    key: Array,
    learner: Learner,
    rows: DoubleWord,
    targets: DoubleWord,
    weights: HostOrDeviceArray | None,
    encoding: TargetEncoding,
) -> Predictor:
    """Prepare and fit validated data in one program."""
    features = prepare_features(learner, rows, weights)
    return fit_prepared(key, learner, features, targets, weights, encoding, len(rows.high))


def find_larger_learner(
    learner: Learner,
    converged: Array,
    rows: DoubleWord,
    targets: DoubleWord,
    weights: HostOrDeviceArray | None,
) -> Learner | None:
    """Return the learner with which to repeat eager fits that have not `converged`, if any."""
    if not has_failed(converged):
        return None
    return increase_capacity(learner, prepare_features(learner, rows, weights), targets, weights)
