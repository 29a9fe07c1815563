"""An additive model recovers a sine, a parabola and a column that has no effect."""

import matplotlib.pyplot as plt
import numpy as np

import jaxstat as js

rng = np.random.default_rng(0)
x = rng.uniform(-1, 1, (500, 3))
y = np.sin(4 * x[:, 0]) + 2 * x[:, 1] ** 2 + rng.normal(0, 0.5, 500)

# Each column has its own τ, so the third term is smoothed to a line.
fit = js.spline.fit(x, y)
print(fit.table)
print(f"Noise standard deviation: {np.sqrt(fit.noise_variance):.2f}")

_, axes = plt.subplots(1, 3, figsize=(12, 3.5), sharey=True, layout="constrained")
for column, ax in enumerate(axes):
    js.plot.term(fit, x, column, ax=ax)
plt.savefig("additive.png")
