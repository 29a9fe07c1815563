"""B-spline bases, curves and regression statistics."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import interpolate

from jaxstat._core.execution import RowPartition
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat.spline import BSpline, Curve, statistics
from jaxstat.spline._statistics import compute_statistics

# Most tests share these sizes, so that they share compiled programs.
NUM_ROWS, NUM_BASIS = 200, 10


@pytest.mark.parametrize("degree", [0, 1, 2, 3, 5])
@given(seed=st.integers(0, 2**31), is_clamped=st.booleans())
def test_values_and_derivatives_match_scipy(degree, seed, is_clamped):
    rng = np.random.default_rng(seed)
    knots = np.cumsum(rng.uniform(0.2, 2, NUM_BASIS + degree + 1))
    lower, upper = knots[degree], knots[-degree - 1]
    knots = np.clip(knots, lower, upper) if is_clamped else knots
    x = np.r_[lower, upper, rng.uniform(lower, upper, NUM_ROWS - 2)]
    scipy_basis = interpolate.BSpline(knots, np.eye(NUM_BASIS), degree)
    for order in range(3):
        expected = scipy_basis(x, order)
        tolerance = 2e-5 * max(1, np.abs(expected).max())
        assert_allclose(BSpline(knots, degree)(x, order), expected, atol=tolerance)


def test_curve_extrapolates_linearly():
    basis = BSpline.from_data(np.linspace(0, 1, NUM_ROWS), NUM_BASIS)
    coefficients = np.random.default_rng(0).normal(size=(NUM_BASIS, 2))
    curve, expected = Curve(basis, coefficients), interpolate.BSpline(basis.knots, coefficients, 3)
    endpoints, x = np.array([0, 1]), np.array([-2, 4])
    slopes = expected(endpoints, 1)
    assert_allclose(curve(x), expected(endpoints) + (x - endpoints)[:, None] * slopes, rtol=1e-4)
    assert_allclose(curve(x, 1), slopes, rtol=1e-4)
    assert not np.asarray(curve(x, 2)).any()


def test_quantile_knots_match_numpy_with_frequency_weights():
    rng = np.random.default_rng(0)
    x, weights = 1.7e9 + rng.exponential(size=NUM_ROWS), rng.integers(3, size=NUM_ROWS)
    basis = BSpline.from_data(
        np.where(weights, x, np.nan), NUM_BASIS, spacing="quantile", sample_weight=weights
    )
    expected = np.quantile(np.repeat(x, weights), np.linspace(0, 1, NUM_BASIS - 2))
    assert_allclose(basis.knots[3:-3] - 1.7e9, expected - 1.7e9, atol=1e-5)


@pytest.mark.parametrize(
    "nonzero_values", [np.linspace(0.1, 1, 60), np.ones(60)], ids=["61 values", "2 values"]
)
def test_quantile_knots_are_distinct_with_ties(nonzero_values):
    x = np.r_[np.zeros(NUM_ROWS - 60), nonzero_values]
    basis = BSpline.from_data(x, NUM_BASIS, spacing="quantile")
    knots = np.asarray(basis.knots)
    assert (np.diff(knots[3:-3]) > 0).all()
    assert_allclose(basis(x), interpolate.BSpline(knots, np.eye(NUM_BASIS), 3)(x), atol=1e-6)


def test_quantile_knots_are_differentiable_in_the_weights():
    x, direction = np.random.default_rng(0).random((2, NUM_ROWS))

    def compute_knots(step):
        weights = 1 + step * direction
        return BSpline.from_data(x, NUM_BASIS, spacing="quantile", sample_weight=weights).knots

    expected = (np.asarray(compute_knots(3e-4)) - np.asarray(compute_knots(-3e-4))) / 6e-4
    assert_allclose(jax.jit(jax.jacfwd(compute_knots))(0.0), expected, atol=3e-3)


@pytest.mark.parametrize("degree", [0, 1, 3])
def test_penalty_is_second_differences_on_uniform_knots(degree):
    differences = np.diff(np.eye(NUM_BASIS), 2, axis=0)
    basis = BSpline.from_data(np.linspace(3, 70, NUM_ROWS), NUM_BASIS, degree=degree)
    assert_allclose(basis.penalty(), differences.T @ differences, atol=1e-4)


def test_penalty_null_space_is_the_linear_functions_on_uneven_knots():
    x = np.random.default_rng(0).exponential(size=NUM_ROWS)
    basis = BSpline.from_data(x, NUM_BASIS, spacing="quantile")
    linear_coefficients = np.linalg.lstsq(np.asarray(basis(x), float), 2 * x - 1)[0]
    penalty = np.asarray(basis.penalty(), float)
    assert np.abs(penalty @ linear_coefficients).max() < 1e-5 * np.abs(penalty).max()
    scales = np.sqrt(np.diag(penalty))
    assert np.linalg.matrix_rank(penalty / np.outer(scales, scales), 1e-6) == NUM_BASIS - 2


def test_curve_gradient_reaches_coefficients_but_not_knots():
    x = np.linspace(0, 1, NUM_ROWS)
    y, basis = np.sin(6 * x) / 4, BSpline.from_data(x, NUM_BASIS)
    compute_gradient = jax.jit(jax.grad(lambda curve: ((curve(x) - y) ** 2).sum() / 2))
    gradient = jax.device_get(compute_gradient(Curve(basis, np.zeros(NUM_BASIS))))
    assert_allclose(gradient.coefficients, -y @ np.asarray(basis(x)), atol=1e-5)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient.basis))


def test_statistics_are_additive_over_rows():
    rng, num_rows = np.random.default_rng(0), 70_001
    x, y, weights = rng.random(num_rows), 5 + rng.normal(size=num_rows), rng.random(num_rows)
    knots = np.arange(-3, NUM_BASIS + 1) / (NUM_BASIS - 3)
    basis, is_in_first = BSpline(knots), np.arange(num_rows) < 50
    first = statistics(basis, x, y, sample_weight=is_in_first * weights / 2)
    total = 2 * first + statistics(basis, x, y, sample_weight=~is_in_first * weights)
    design = interpolate.BSpline(knots, np.eye(NUM_BASIS), 3)(x)
    assert_allclose(total.gram, design.T * weights @ design, rtol=1e-4, atol=1e-3)
    assert_allclose(total.cross, design.T @ (weights * y), rtol=1e-5)
    assert_allclose([total.count, total.squares], [weights.sum(), weights @ y**2], rtol=1e-5)


def test_gpu_data_pass_matches_float64(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    # The number of rows is not a multiple of the chunk length, and some rows are exactly on knots.
    rng, num_rows = np.random.default_rng(0), 1301
    x, y = rng.integers(0, 65, (2, num_rows)) / 8, rng.normal(size=num_rows)
    weights, coefficients = rng.poisson(1, num_rows).astype(float), rng.normal(size=19)
    knots, degrees = [np.arange(-3.0, 12), np.arange(0.0, 9)], [3, 0]
    bases = tuple(map(BSpline, knots, degrees))
    data = RowPartition((DoubleWord.split(x), y), weights=weights)
    result = jax.jit(compute_statistics, static_argnums=3)(bases, data, coefficients, "gpu")
    matrices = map(interpolate.BSpline.design_matrix, x, knots, degrees)
    design = np.hstack([matrix.toarray() for matrix in matrices])
    residuals = y - design @ coefficients
    assert_allclose(result.count, weights.sum(), rtol=0)
    assert_allclose(result.gram, design.T * weights @ design, rtol=1e-5)
    assert_allclose(
        result.residual_cross_product, design.T * weights @ residuals, rtol=1e-5, atol=1e-4
    )
    assert_allclose(result.residual_sum_of_squares, weights @ residuals**2, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BSpline([0, 1, 2]), "full knot vector"),
        (lambda: BSpline([0, 2, 1, 3], 1), r"knots\[2\] is 1.0.*non-decreasing"),
        (lambda: BSpline(np.ones(8)), "span a non-empty range"),
        (lambda: BSpline([0, 0, 1, 1, 2, 2], 1).penalty(), "discontinuous"),
        (lambda: BSpline.from_data([0, 1], 3), "num_basis must be an integer of at least 4"),
        (lambda: BSpline.from_data([0, 1], 9, spacing="log"), "spacing must be one of"),
        (lambda: BSpline.from_data(np.eye(3), 9), "one column"),
        (lambda: Curve(BSpline(np.arange(13)), np.ones(8)), "9 functions"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
