"""Stepwise EM: fit a stream in a single pass, by a running average of its statistics."""

from collections.abc import Iterator

import numpy as np

import jaxstat as js

TRUE_MEANS = np.array([[0.0, 0.0], [3.0, 1.0], [6.0, -2.0]])


def generate_batches() -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for _ in range(200):
        yield TRUE_MEANS[rng.choice(3, 2000, p=[0.5, 0.3, 0.2])] + rng.normal(size=(2000, 2))


batches = generate_batches()
first_batch = next(batches)
start = js.mixture.GaussianMixture(np.full(3, 1 / 3), [[-1, 0], [2, 0], [5, 0]], [np.eye(2)] * 3)
model = js.mixture.em(first_batch, start).model
prior = js.mixture.Prior(concentration=1, mean=[0, 0], mean_precision=0.01, dof=4, scale=1)
average = js.mixture.statistics(model, first_batch)

for step, batch in enumerate(batches, 2):
    # A rate that decays more slowly than 1 / step discounts the statistics of the early models.
    rate = step**-0.6
    average = (1 - rate) * average + rate * js.mixture.statistics(model, batch)
    # Scaled to all the rows so far, the statistics soon dominate the prior.
    model = prior.update(step * average).mode()

print("Weights:", np.round(np.asarray(model.weights, float), 3))
print(model.means)
