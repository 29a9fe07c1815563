"""The first call in a new process on Old Faithful, timed after the imports."""

from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

import jaxstat as js
from bench.timing import Measurement, time_call


def _measure_first_call(call: Callable[[], ArrayLike]) -> Measurement:
    weights, timing = time_call(call, min_repeats=0)
    return Measurement(timing, np.sort(np.asarray(weights)))


def measure_fit() -> Measurement:
    x, fit = js.datasets.faithful(), js.mixture.fit
    return _measure_first_call(lambda: fit(jax.random.key(0), x, 2).model.weights)


def measure_gmmx() -> Measurement:
    """Fit from one k-means start."""
    from gmmx import EMFitter, GaussianMixtureModelJax

    x = js.datasets.faithful()
    return _measure_first_call(
        lambda: EMFitter().fit(x, GaussianMixtureModelJax.from_k_means(x, 2)).gmm.weights_numpy
    )


def measure_gibbs() -> Measurement:
    x, gibbs = js.datasets.faithful(), js.mixture.gibbs
    return _measure_first_call(lambda: gibbs(jax.random.key(0), x, 2).summary()["mean"][:2])


def measure_nuts() -> Measurement:
    """Run a typical NumPyro model with four chains, and NumPyro's summary."""
    import numpyro
    from numpyro import distributions as dist
    from numpyro.diagnostics import summary
    from numpyro.infer import MCMC, NUTS

    x = js.datasets.faithful()
    x = (x - x.mean(0)) / x.std(0)

    def model() -> None:
        weights = numpyro.sample("weights", dist.Dirichlet(np.ones(2)))
        with numpyro.plate("component", 2):
            means = numpyro.sample("means", dist.Normal(0, 3).expand([2]).to_event(1))
            scales = numpyro.sample("scales", dist.HalfNormal(1).expand([2]).to_event(1))
            factors = scales[..., None] * numpyro.sample("correlations", dist.LKJCholesky(2))
        components = dist.MultivariateNormal(means, scale_tril=factors)
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)

    def estimate_weights() -> np.ndarray:
        options = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
        sampler = MCMC(NUTS(model), chain_method="vectorized", progress_bar=False, **options)
        sampler.run(jax.random.key(0))
        draws = sampler.get_samples(group_by_chain=True)
        summary(draws)
        return np.sort(draws["weights"]).mean((0, 1))

    return _measure_first_call(estimate_weights)
