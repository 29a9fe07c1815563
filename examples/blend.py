"""Stack a linear model and a step function; then weight a line and a spline by their evidence."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxstat as js

# The mean has a trend and a discontinuity, so neither learner fits it alone.
rng = np.random.default_rng(0)
x = rng.uniform(0, 1, 133)
y = 2 * x**2 + 1.5 * (x > 0.5) + rng.normal(0, 0.3, len(x))

learners = {"linear": js.learners.Linear(), "step": js.learners.TreeRegressor(max_depth=1)}
stack = js.ensemble.stack(jax.random.key(0), learners, x, y)
print(stack)

# With tau = 0 a spline is a line with the same improper prior, so the evidences are comparable.
average = js.ensemble.average([js.spline.fit(x, y, tau=tau) for tau in (0, 0.5)])
print(f"Posterior probability of the spline: {average.weights[1]:.2f}")

_, (left, right) = plt.subplots(1, 2, figsize=(10, 4), width_ratios=(2, 1), layout="constrained")
js.plot.blend(stack, x, y, ax=left)
js.plot.weights(stack, ax=right)
plt.savefig("blend.png")
