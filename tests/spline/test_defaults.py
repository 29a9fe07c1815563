"""The default knots and basis size, against the true curve."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose

import jaxstat as js
from jaxstat.spline import fit

# The number of rows in the motorcycle data, which the other spline tests compile for.
NUM_ROWS, NOISE_STD = 133, 0.1
BATCH_SIZE = 151


@pytest.fixture(scope="module")
def lowered_batch_fit():
    """`fit` under `jit` and `vmap`, where the basis cannot grow."""
    batch = jax.ShapeDtypeStruct((BATCH_SIZE, NUM_ROWS), np.float32)
    return jax.jit(jax.vmap(fit)).lower(batch, batch)


@pytest.fixture(scope="module")
def fit_batch(lowered_batch_fit):
    compiled = lowered_batch_fit.compile()
    shape = BATCH_SIZE, NUM_ROWS
    return lambda x, y: compiled(*(np.broadcast_to(np.float32(values), shape) for values in (x, y)))


def make_uneven_columns(rng):
    """Return x and the true curve at x, by the name of the distribution of x."""
    uniform, normal = rng.random(NUM_ROWS), rng.normal(size=NUM_ROWS)
    sine, cauchy = np.sin(6 * uniform), rng.standard_cauchy(NUM_ROWS)
    is_selected, counts = rng.random(NUM_ROWS) < 0.4, rng.zipf(1.7, NUM_ROWS).astype(float)
    zero_inflated = is_selected * np.exp(2 * normal)
    outliers = [1e2, -1e2, 1e5, -1e5, 1e9, -1e9]
    return {f"outlier {value:g}": (np.r_[value, uniform[1:]], sine) for value in outliers} | {
        "log-normal": (np.exp(2 * normal), 2 * normal),
        "Pareto": (1 / uniform, np.log(uniform)),
        "Cauchy": (cauchy, np.arcsinh(cauchy)),
        "two clusters": (uniform + 1e3 * is_selected, sine + is_selected),
        "counts": (counts, np.log(counts)),
        "zero-inflated": (zero_inflated, np.log1p(zero_inflated)),
    }


def make_periodic_data(num_cycles):
    rng = np.random.default_rng(0)
    x = rng.random(NUM_ROWS)
    true_curve = np.sin(2 * np.pi * num_cycles * x)
    return x, true_curve + NOISE_STD * rng.normal(size=NUM_ROWS), true_curve


def measure_accuracy(result, x, true_curve):
    """Return the RMSE of the curve and the coverage of its 95% band."""
    errors = np.asarray(result.predict(x)) - true_curve
    return np.sqrt(np.mean(errors**2)), np.mean(np.abs(errors) < 1.96 * np.asarray(result.std(x)))


def test_uneven_x_gives_accurate_curves_and_calibrated_bands():
    scores = {}
    for rng in map(np.random.default_rng, range(40)):
        for name, (x, true_curve) in make_uneven_columns(rng).items():
            result = fit(x, true_curve + NOISE_STD * rng.normal(size=NUM_ROWS), num_basis=20)
            assert result.converged, name
            scores.setdefault(name, []).append(measure_accuracy(result, x, true_curve))
    for name, values in scores.items():
        error, coverage = np.mean(values, 0)
        # Least squares on 20 functions that span the true curve has an RMSE of 0.39 * NOISE_STD.
        assert error < 0.5 * NOISE_STD, name
        assert coverage > 0.85, name


@given(
    seed=st.integers(0, 2**31),
    shift=st.floats(-1e3, 1e3),
    log_scale=st.floats(-10, 10),
    sign=st.sampled_from([-1, 1]),
)
def test_predictions_are_invariant_to_affine_changes_of_x(seed, shift, log_scale, sign):
    rng = np.random.default_rng(seed)
    columns = list(make_uneven_columns(rng).values())
    x, true_curve = columns[seed % len(columns)]
    y = true_curve + NOISE_STD * rng.normal(size=NUM_ROWS)
    original, transformed = (
        fit(column, y, num_basis=20).predict(column)
        for column in (x, sign * 10**log_scale * (x + shift))
    )
    assert_allclose(transformed, original, atol=0.02 * NOISE_STD)


def test_adaptive_knots_treat_weights_as_frequencies():
    rng = np.random.default_rng(0)
    x, true_curve = make_uneven_columns(rng)["log-normal"]
    weights = rng.multinomial(NUM_ROWS, np.full(NUM_ROWS, 1 / NUM_ROWS))
    y = true_curve + NOISE_STD * rng.normal(size=NUM_ROWS)
    weighted = fit(np.where(weights, x, np.nan), y, sample_weight=1.0 * weights, num_basis=20)
    repeated_x = np.repeat(x, weights)
    repeated = fit(repeated_x, np.repeat(y, weights), num_basis=20)
    assert_allclose(weighted.predict(repeated_x), repeated.predict(repeated_x), atol=1e-3)


def test_basis_grows_until_the_lack_of_fit_test_passes(fit_batch):
    x, y, true_curve = make_periodic_data(12)
    result = fit(x, y)
    error, coverage = measure_accuracy(result, x, true_curve)
    assert result.converged
    assert error < NOISE_STD
    assert coverage > 0.85
    assert fit(x, y, num_basis=20).converged
    assert not np.asarray(fit_batch(x, y).converged).any()


def test_noise_outliers_and_repeated_rows_do_not_grow_the_basis(fit_batch):
    datasets = [js.datasets.motorcycle()]
    for rng in map(np.random.default_rng, range(30)):
        x, normal = rng.random(NUM_ROWS), rng.normal(size=NUM_ROWS)
        noises = normal, normal * np.exp(5 * x), rng.standard_cauchy(NUM_ROWS), 0
        datasets += [(x, np.sin(6 * x) + NOISE_STD * noise) for noise in noises]
        indices = rng.integers(40, size=NUM_ROWS)
        datasets.append((x[indices], normal[indices]))
    eager_fits = [fit(x, y) for x, y in datasets]
    assert all(result.basis.num_basis == 20 for result in eager_fits)

    fits, grid = fit_batch(*np.stack(datasets, 1)), np.linspace(0, 1, NUM_ROWS)
    assert np.asarray(fits.converged).all()
    intervals = np.asarray(fits.interval(grid))
    assert_allclose(intervals[:, 1], eager_fits[1].interval(grid), atol=1e-3)


def test_no_lapack_call_is_batched(lowered_batch_fit):
    """Batched LAPACK calls can deadlock on a CPU."""
    mixture_fit = jax.jit(jax.vmap(lambda x: js.mixture.fit(key(0), x, 2)))
    for lowered in (lowered_batch_fit, mixture_fit.lower(np.ones((BATCH_SIZE, 50, 5)))):
        calls = [line for line in lowered.as_text().splitlines() if "@lapack_" in line]
        assert calls
        assert not [line for line in calls if f"tensor<{BATCH_SIZE}x" in line]


def test_posterior_has_the_knots_and_basis_size_of_the_fit():
    x, y, true_curve = make_periodic_data(6)
    x[0], y[0], true_curve[0] = 1e6, 0, 0
    posterior = js.spline.gibbs(key(0), x, y)
    assert posterior.basis.num_basis > 20
    assert_allclose(posterior.basis.knots, fit(x, y).basis.knots)
    error, coverage = measure_accuracy(posterior, x, true_curve)
    assert error < 0.7 * NOISE_STD
    assert coverage > 0.85


def test_bag_grows_the_basis():
    x, y, true_curve = make_periodic_data(12)
    bag = js.ensemble.bag(key(0), js.learners.Spline(), x, y, num_resamples=4)
    assert bag.converged
    assert np.sqrt(np.mean((np.asarray(bag.predict(x)) - true_curve) ** 2)) < 2 * NOISE_STD


def test_column_that_is_constant_in_a_fold_is_dropped_in_that_fold():
    x, y, _ = make_periodic_data(1)
    indicator, folds = np.arange(NUM_ROWS) == 3, js.resample.KFold(5, shuffle=False)
    is_in_first_fold = np.arange(NUM_ROWS) < 27
    expected = np.asarray(fit(x, y, sample_weight=1.0 * ~is_in_first_fold).predict(x))
    for columns in (np.c_[1e6 * indicator, x], np.c_[x, indicator]):
        result = js.ensemble.cross_validate(key(0), js.learners.Spline(), columns, y, folds=folds)
        assert np.asarray(result.converged).all()
        predictions = np.asarray(result.predictions)
        assert_allclose(predictions[is_in_first_fold], expected[is_in_first_fold], atol=1e-3)
