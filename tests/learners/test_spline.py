"""The spline learner, against penalized least squares in NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxstat as js
from jaxstat.learners import Spline

X, Y = js.datasets.motorcycle()


def test_bag_members_use_smoothing_parameters_of_full_fit():
    full_fit = js.spline.fit(X, Y)
    design = np.asarray(full_fit.basis(X), float)
    penalty = np.asarray(full_fit.basis.penalty()) * float(full_fit.noise_variance / full_fit.tau)
    bag = js.ensemble.bag(jax.random.key(0), Spline(), X + 1.7e9, Y, num_resamples=4)
    for index, actual in enumerate(np.asarray(bag.predict_members(X + 1.7e9))):
        weighted = design.T * np.asarray(bag.resample(index))
        expected = design @ np.linalg.solve(weighted @ design + penalty, weighted @ Y)
        assert_allclose(actual, expected, atol=0.05)


def test_constant_column_raises():
    with pytest.raises(ValueError, match="Column 1 of x is constant"):
        Spline().prepare(np.c_[X, 0 * X])
