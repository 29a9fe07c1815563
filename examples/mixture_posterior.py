"""Sample the posterior of a mixture for Old Faithful, and export it to ArviZ."""

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxstat as js

x = js.datasets.faithful()
posterior = js.mixture.gibbs(jax.random.key(0), x, num_components=2)
print(posterior.prior)
print(az.summary(posterior.to_arviz(), var_names=["weights"]))

# Any function of the draws has a posterior too.
mean_durations = np.asarray(posterior.draws.means[..., 0])
interval = np.quantile(np.diff(mean_durations), [0.025, 0.975])
print("95% interval of the difference of the mean durations:", interval.round(2))

js.plot.density(posterior, x).set_xlabel("eruption, minutes")
plt.savefig("mixture_posterior.png")
