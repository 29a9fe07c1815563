"""Compute the posterior over the number of clusters in the velocities of 82 galaxies."""

import jax
import numpy as np

import jaxstat as js

velocities = js.datasets.galaxies()
selection = js.mixture.select(jax.random.key(0), velocities, criterion="evidence")
print(selection)
print("Most probable number of components:", selection.chosen[0])

grid = np.arange(10, 36, 2)
for velocity, density in zip(grid, np.exp(selection.density.log_prob(grid)), strict=True):
    print(f"{velocity:2},000 km/s {'#' * int(200 * density)}")
