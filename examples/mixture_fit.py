"""Fit mixtures to Old Faithful by EM, and choose among them by BIC."""

import jax
import matplotlib.pyplot as plt

import jaxstat as js

x = js.datasets.faithful()
selection = js.mixture.select(jax.random.key(0), x, num_components=range(1, 5))
print(selection)

model = selection.best.model
print("Means of the chosen model:", model.means, sep="\n")
print("Responsibilities at (3, 65):", model.responsibilities([[3, 65]]))

_, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
js.plot.selection(selection, ax=axes[0])
js.plot.ellipses(model, x, ax=axes[1])
js.plot.responsibilities(model, x, ax=axes[2])
plt.setp(axes[1:], xlabel="eruption, minutes", ylabel="wait, minutes")
plt.savefig("mixture_fit.png")
