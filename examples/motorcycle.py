"""Smooth a helmet's acceleration in a crash with a small, an estimated and an infinite τ."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxstat as js

times, accelerations = js.datasets.motorcycle()
test_times = np.array([10, 20, 30, 40])
np.set_printoptions(precision=1, suppress=True)

# A small τ gives nearly a line; an infinite one is least squares on all 20 functions.
_, axes = plt.subplots(2, 2, figsize=(10, 7), sharex=True, sharey=True, layout="constrained")
for tau, ax in zip((1, None, np.inf), axes.flat, strict=False):
    fit = js.spline.fit(times, accelerations, tau=tau)
    print(f"tau = {fit.tau:.0f}: {fit.edf:.1f} effective degrees of freedom")
    print(f"  at {test_times} ms: {fit.predict(test_times)} ± {fit.std(test_times)} g")
    js.plot.curves(jax.random.key(1), fit, times, accelerations, ax=ax)
    ax.set_title(f"Posterior curves at τ = {fit.tau:.0f}")

posterior = js.spline.gibbs(jax.random.key(0), times, accelerations)
print(posterior.summary(["tau", "noise_variance"]))
print("95% band with τ and the noise integrated out:", *posterior.interval(test_times))

js.plot.band(posterior, times, accelerations, ax=axes[1, 1]).set_title("τ integrated out")
plt.setp(axes, xlabel="time, ms", ylabel="acceleration, g", ylim=(-160, 100))
plt.savefig("motorcycle.png")
