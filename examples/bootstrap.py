"""Bootstrap intervals for a correlation, and the standard error of the mean of a time series."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxstat as js

# With 15 rows the correlation's distribution is skewed, so BCa differs from the percentiles.
correlation = js.resample.bootstrap(
    jax.random.key(0), lambda x, y: jnp.corrcoef(x, y)[0, 1], js.datasets.law()
)
for method in ("percentile", "bca"):
    low, high = correlation.interval(0.95, method)
    print(f"Correlation {correlation.estimate:.3f}, {method}: {low:.2f} to {high:.2f}")

# A moving sum of 10 terms is autocorrelated. The true standard error of this mean is 0.2.
series = np.convolve(np.random.default_rng(0).normal(size=2509), np.ones(10), "valid")
for seed, scheme in enumerate([js.resample.Bootstrap(), js.resample.Block(50)], 1):
    mean = js.resample.bootstrap(jax.random.key(seed), jnp.mean, series, scheme=scheme)
    print(f"{scheme}: standard error {mean.standard_error:.3f}")

js.plot.bootstrap(correlation).set_xlabel("correlation of LSAT and grades")
plt.savefig("bootstrap.png")
