"""A learner that interpolates, as a full-depth tree does, but compiles ten times faster."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp


class NeighborPredictor(NamedTuple):
    sorted_x: jax.Array
    values: jax.Array

    def predict(self, x):
        indices = jnp.searchsorted(self.sorted_x, x[:, 0], side="right") - 1
        return self.values[jnp.maximum(indices, 0)]

    predict_proba = predict


@dataclasses.dataclass(frozen=True)
class NearestNeighbor:
    """Predicts the y of the nearest row of positive weight at or below x, in the first column."""

    classifies: bool = False

    def prepare(self, x, sample_weight):
        order = jnp.argsort(x[:, 0])
        return order, x[order, 0]

    def fit(self, key, features, y, sample_weight):
        order, sorted_x = features
        is_used = sample_weight[order] > 0
        neighbors = jax.lax.cummax(jnp.where(is_used, jnp.arange(len(y)), is_used.argmax()))
        return NeighborPredictor(sorted_x, y[order[neighbors]])
