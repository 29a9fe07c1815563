"""Constant and linearly dependent columns, against dense linear algebra."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxstat.mixture import GaussianMixture, Prior
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.validation import validate_input
from jaxstat.mixture._gaussian.conversion import convert_covariance
from jaxstat.mixture._gaussian.redundancy import find_redundancy, reject_traced_redundancy

NUM_ROWS = 3000


def make_rows(seed):
    """Return rows whose columns 1 and 3 are free, and the `(5, 2)` slopes of every column."""
    rng = np.random.default_rng(seed)
    slopes = np.array([[0, 0], [1, 0], [rng.uniform(1, 9), 0], [0, 1], rng.uniform(-9, -1, 2)])
    origin = rng.normal(size=5) * 10.0 ** rng.integers(7)
    return origin + rng.normal(size=(NUM_ROWS, 2)) @ slopes.T, slopes


def find_row_redundancy(x, covariance="full", prior=None):
    validated_input = validate_input(x)
    return find_redundancy(validated_input, build_dataset(validated_input), covariance, prior)


@given(st.integers(0, 2**31))
def test_restored_mixtures_are_the_affine_image_of_the_retained_columns(seed):
    x, slopes = make_rows(seed)
    redundancy, covariance = find_row_redundancy(x), np.array([[2, 1], [1, 3]])
    assert redundancy.retained == (1, 3)
    model = GaussianMixture([0.5, 0.5], x[:2, [1, 3]], [covariance] * 2)
    restored = redundancy.restore_model(model)
    assert_allclose(restored.locations.to_numpy(), x[:2], 0, 1e-4)
    assert_allclose(restored.covariances[0], slopes @ covariance @ slopes.T, 1e-5, 1e-3)
    assert not np.triu(restored.cholesky_factors, 1).any()
    assert_array_equal(
        redundancy.select_retained(restored).cholesky_factors, model.cholesky_factors
    )
    assert_allclose(redundancy.restore_rows(x[:, [1, 3]]), x, 0, 1e-4)


def test_marginals_of_starts_and_priors_are_submatrices():
    x, _ = make_rows(0)
    redundancy, scale, retained_scale = find_row_redundancy(x), np.eye(5) + 1, np.eye(2) + 1
    model = redundancy.marginalize_model(GaussianMixture([1], x[:1], [scale]))
    assert_allclose(model.covariances[0], retained_scale, 1e-5)
    prior = redundancy.marginalize_prior(Prior(1, x[0], 0.1, 9, scale))
    assert_allclose(prior.scale, retained_scale, 1e-5)
    assert prior.dof == 6
    assert find_row_redundancy(x, prior=redundancy.restore_prior(prior)).retained == (1, 3)
    assert find_row_redundancy(x, prior=Prior(1, x[0], 0.1, 9, scale)) is None


def test_diagonal_model_excludes_only_constant_columns():
    x, _ = make_rows(0)
    redundancy = find_row_redundancy(x, "diag")
    model = convert_covariance(GaussianMixture([1], x[:1, 1:], [4 * np.eye(4)]), "diag")
    restored = redundancy.restore_model(model)
    assert_allclose(restored.covariances[0], np.diag([1e-6, 4, 4, 4, 4]), 1e-5)
    assert_allclose(restored.locations.to_numpy(), x[:1])


def test_column_is_retained_if_one_row_violates_its_relation():
    for row in range(4):
        x, _ = make_rows(0)
        x[row, 4] += 1
        assert find_row_redundancy(x).retained == (1, 3, 4)


def test_traced_data_with_a_redundant_column_is_invalid():
    x, _ = make_rows(0)
    dataset = build_dataset(validate_input(x))
    is_valid = jax.jit(
        lambda dataset, prior: reject_traced_redundancy(dataset, "full", prior).is_valid
    )
    assert not is_valid(dataset, find_row_redundancy(x).restore_prior(Prior(1, [0, 0], 1, 4, 1)))
    assert is_valid(dataset, Prior(1, x[0], 1, 7, 1))
