"""Write a Gibbs sampler for a normal's mean and variance, and check it against NumPyro."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpyro
from jax.typing import ArrayLike
from numpyro import distributions

import jaxstat as js

# The priors are independent: mean ~ N(0, 100²) and variance ~ InverseGamma(2, 10).
waits = js.datasets.faithful()[:, 1]


def draw_mean(key: jax.Array, state: dict[str, jax.Array], y: jax.Array) -> jax.Array:
    precision = 1 / 100**2 + len(y) / state["variance"]
    return y.sum() / state["variance"] / precision + jax.random.normal(key) / jnp.sqrt(precision)


def draw_variance(key: jax.Array, state: dict[str, jax.Array], y: jax.Array) -> jax.Array:
    return (10 + jnp.sum((y - state["mean"]) ** 2) / 2) / js.random.gamma(key, 2 + len(y) / 2)


def model(y: jax.Array) -> None:
    mean = numpyro.sample("mean", distributions.Normal(0, 100))
    variance = numpyro.sample("variance", distributions.InverseGamma(2, 10))
    numpyro.sample("y", distributions.Normal(mean, jnp.sqrt(variance)), obs=y)


run_key, check_key = jax.random.split(jax.random.key(0))
kernel = js.mcmc.gibbs({"mean": draw_mean, "variance": draw_variance})
run = js.mcmc.run(run_key, kernel, {"mean": 0, "variance": 1}, data=waits)
print(run.summary())
print(js.mcmc.cross_check(check_key, run.draws, model, waits))


def compute_log_density(mean: ArrayLike, variance: ArrayLike) -> jax.Array:
    sum_of_squares = len(waits) * (waits.var() + (waits.mean() - mean) ** 2)
    log_prior = -((mean / 100) ** 2) / 2 - 3 * jnp.log(variance) - 10 / variance
    return log_prior - len(waits) * jnp.log(variance) / 2 - sum_of_squares / variance / 2


js.plot.gibbs_path({name: run.draws[name] for name in ("mean", "variance")}, compute_log_density)
plt.savefig("own_model.png")
