"""Bagging reduces the variance of a tree, and leaves a linear model unchanged."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxstat as js

times, accelerations = js.datasets.motorcycle()
np.set_printoptions(precision=1, suppress=True)

_, axes = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
for index, learner in enumerate([js.learners.TreeRegressor(), js.learners.Linear()]):
    bag = js.ensemble.bag(jax.random.key(index), learner, times, accelerations, num_resamples=200)
    diversity = bag.diversity(times, accelerations)
    print(type(learner).__name__)
    print(f"  five members at 20 ms: {bag.predict_members(20)[:5, 0]} g")
    print(f"  bag: {bag.predict(20)} ± {bag.std(20)} g")
    print(f"  correlation of the members' errors: {diversity.correlation:.2f}")
    print(f"  out-of-bag RMSE: {bag.out_of_bag(times, accelerations).error ** 0.5:.0f} g")
    top = js.plot.members(bag, times, accelerations, ax=axes[0, index])
    top.set(title=type(learner).__name__, xlabel="time, ms", ylabel="acceleration, g")
    js.plot.out_of_bag(bag, times, accelerations, ax=axes[1, index])
plt.savefig("trees_and_lines.png")
