"""A regression whose errors are a mixture: NUTS updates the slope, and Gibbs the mixture."""

import jax
import numpy as np
import numpyro
from numpyro.distributions import Normal
from numpyro.infer import MCMC, NUTS

import jaxstat as js

rng = np.random.default_rng(0)
x = rng.normal(size=300)
y = 2 * x + np.where(rng.random(300) < 0.8, rng.normal(0, 0.2, 300), rng.normal(3, 1, 300))
prior = js.mixture.Prior(concentration=1, mean=0, mean_precision=0.01, dof=3, scale=0.3)


def compute_residuals(sites: dict[str, jax.Array]) -> jax.Array:
    return (y - sites["slope"] * x)[:, None]


def model() -> None:
    slope = numpyro.sample("slope", Normal(0, 10))
    errors = js.mixture.numpyro_prior(2, prior)
    numpyro.sample("residuals", errors.to_numpyro(), obs=compute_residuals({"slope": slope}))


kernel = js.mixture.numpyro_gibbs(NUTS(model), compute_residuals, 2, prior)
sampler = MCMC(kernel, num_warmup=300, num_samples=1000, progress_bar=False)
sampler.run(jax.random.key(0))
draws = sampler.get_samples()
print(f"Slope: mean {draws['slope'].mean():.2f}, standard deviation {draws['slope'].std():.3f}")
print("Weights of the error components:", np.sort(draws["weights"]).mean(0))
