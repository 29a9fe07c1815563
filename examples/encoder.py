"""Train an encoder so that a mixture fitted to its output classifies a few labeled rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxstat as js
from jaxstat.mixture import GaussianMixture

rng = np.random.default_rng(0)
groups = np.arange(400) % 2
x = rng.normal(size=(400, 5))
x[:, 0] += 8 * groups
x[:, 1:] *= 10  # The groups differ in one column; the others are high-variance noise.
labeled_indices = np.arange(40)

optimizer = optax.adam(0.01)


def compute_loss(encoder: jax.Array, model: GaussianMixture) -> tuple[jax.Array, GaussianMixture]:
    codes = x @ encoder
    model = js.mixture.em(codes, model, covariance="tied", max_steps=20).model
    probabilities = model.responsibilities(codes)[labeled_indices, groups[labeled_indices]]
    return -jnp.log(probabilities).mean(), model


@jax.jit
def run_training_step(
    encoder: jax.Array, optimizer_state: optax.OptState, model: GaussianMixture
) -> tuple[jax.Array, optax.OptState, GaussianMixture]:
    gradient, model = jax.grad(compute_loss, has_aux=True)(encoder, model)
    updates, optimizer_state = optimizer.update(gradient, optimizer_state)
    return encoder + updates, optimizer_state, model


encoder = jnp.array([0.5, 0.1, 0.1, 0.1, 0.1])
model = GaussianMixture([0.5, 0.5], [0, 4], [4, 4])
optimizer_state = optimizer.init(encoder)
for _ in range(200):
    encoder, optimizer_state, model = run_training_step(encoder, optimizer_state, model)

print("Encoder:", encoder.round(2))
print(f"Accuracy on all rows: {np.mean(model.predict(x @ encoder) == groups):.2f}")
