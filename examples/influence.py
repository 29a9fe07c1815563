"""Estimate a mixing weight's standard error from each row's influence, and by the bootstrap."""

import jax
import numpy as np

import jaxstat as js

x = js.datasets.faithful()
model = js.mixture.fit(jax.random.key(0), x, 2).model


def estimate_weight(rows: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the weight of the short eruptions. Starting from `model` keeps the labels."""
    return js.mixture.em(rows, model, sample_weight=weights).model.weights[0]


influence = jax.grad(estimate_weight, 1)(x, np.ones(len(x)))
print("Row with the largest influence:", x[influence.argmax()])

bootstrap = js.resample.bootstrap(
    jax.random.key(1), estimate_weight, x, num_resamples=500, weighted=True
)
print(
    f"Standard error: by influence {np.linalg.norm(influence):.3f}, "
    f"by the bootstrap {bootstrap.standard_error:.3f}"
)
