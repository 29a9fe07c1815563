"""Update a uniform prior on a coin's probability of heads with five heads, one at a time."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxstat as js

prior = posterior = js.conjugate.BetaBernoulli(1, 1)
distributions = [prior]
tosses = [1, 1, 1, 1, 1]
for toss in tosses:
    posterior = posterior.update([toss])
    distributions.append(posterior)
    print(posterior)

print(f"The next toss is a head with probability {np.exp(posterior.log_predictive(1)):.3f}")
print(f"The five heads had probability {np.exp(prior.log_evidence(tosses)):.3f} under the prior")
probabilities = posterior.sample(jax.random.key(0), 100_000)
print(f"The coin favors heads with probability {np.mean(probabilities > 0.5):.2f}")

js.plot.beliefs(distributions).set_xlabel("probability of a head")
plt.savefig("coin.png")
