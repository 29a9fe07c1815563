"""Plot the density and the log-likelihood as EM converges from a poor start."""

import matplotlib.pyplot as plt

import jaxstat as js

durations = js.datasets.faithful()[:, 0]
start = js.mixture.GaussianMixture(weights=[0.5, 0.5], means=[3.0, 4.0], covariances=[1.0, 1.0])
fit = js.mixture.em(durations, start)
print(fit.table)

_, (top, bottom) = plt.subplots(2, figsize=(7, 7), layout="constrained")
js.plot.em_densities(durations, start, steps=(0, 3, 6, 9, 30), ax=top)
top.set_xlabel("eruption, minutes")
js.plot.em_trace(fit, ax=bottom)
plt.savefig("em_steps.png")
