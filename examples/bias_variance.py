"""Bagging halves the variance of a tree. A linear model has little variance but a large bias."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxstat as js


def compute_mean(x: jax.Array) -> jax.Array:
    return jnp.sin(2 * jnp.pi * x)


def simulate_responses(key: jax.Array, x: jax.Array) -> jax.Array:
    return compute_mean(x) + 0.3 * jax.random.normal(key, x.shape)


x, tree = np.linspace(0, 1, 50), js.learners.TreeRegressor()
learners = {
    "tree": tree,
    "bagged trees": js.ensemble.Bagged(tree, num_resamples=25),
    "linear": js.learners.Linear(),
}
decompositions = {}
for name, learner in learners.items():
    decompositions[name] = terms = js.ensemble.bias_variance(
        jax.random.key(0), learner, x, simulate_responses, truth=compute_mean
    )
    print(
        f"{name}: bias² {terms.bias_squared.mean():.2f} + variance {terms.variance.mean():.3f}"
        f" + noise {terms.noise.mean():.2f}, error {terms.error.mean():.2f}"
    )

js.plot.bias_variance(decompositions)
plt.savefig("bias_variance.png")
