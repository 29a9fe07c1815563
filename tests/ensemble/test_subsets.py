"""Averages over subsets against R's BMS and a loop in NumPy."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose
from scipy import special

import jaxstat as js
from jaxstat.ensemble import average_subsets
from tests.support import load_reference

CRIME = pd.read_csv(Path(__file__).parents[1] / "data" / "uscrime_log.csv")
X, Y, REFERENCE = CRIME.drop(columns="y"), CRIME["y"], load_reference("subsets")


def average_by_enumeration(x, y, g, probability, new_x):
    """Return the inclusion probabilities, and the posterior mean and std at `new_x`."""
    (num_rows, num_columns), shrinkage = x.shape, g / (1 + g)
    centered_x, centered_new_x, centered_y = x - x.mean(0), new_x - x.mean(0), y - y.mean()
    log_weight_per_column, terms = special.logit(probability) - np.log1p(g) / 2, []
    for mask in map(np.array, itertools.product([False, True], repeat=num_columns)):
        design, new_design = centered_x[:, mask], centered_new_x[:, mask]
        if mask.any() and np.linalg.matrix_rank(design, rtol=1e-8) < mask.sum():
            continue
        pseudoinverse = np.linalg.pinv(design)
        coefficients = shrinkage * pseudoinverse @ centered_y
        rss = centered_y @ (centered_y - design @ coefficients)
        log_weight = mask.sum() * log_weight_per_column - (num_rows - 1) / 2 * np.log(rss)
        leverages = 1 / num_rows + shrinkage * ((new_design @ pseudoinverse) ** 2).sum(1)
        mean, variance = new_design @ coefficients, rss / (num_rows - 3) * leverages
        terms.append((log_weight, mask, mean, variance + mean**2))
    log_weights, *values = map(np.array, zip(*terms, strict=True))
    inclusion, mean, second_moment = (special.softmax(log_weights) @ term for term in values)
    return inclusion, y.mean() + mean, np.sqrt(second_moment - mean**2)


def test_us_crime_matches_bms():
    result = jax.device_get(average_subsets(X, Y))
    assert_allclose(result.inclusion, REFERENCE["inclusion_probability"], atol=1e-7)
    assert_allclose(result.coefficients, REFERENCE["coefficient_mean"], atol=1e-7)
    assert_allclose(result.coefficient_std, REFERENCE["coefficient_sd"], atol=1e-7)
    top = zip(result.top_models, result.top_probabilities, REFERENCE["top_models"], strict=False)
    for mask, probability, expected in top:
        assert X.columns[np.asarray(mask)].tolist() == expected["predictors"]
        assert_allclose(probability, expected["probability"], rtol=1e-6)
    assert_allclose(
        result.predict(X.iloc[:, ::-1]), result.intercept + X @ result.coefficients, rtol=1e-5
    )
    assert result.table["inclusion", "Ineq"] > 0.99
    inclusion = average_subsets(X, Y, model_prior="beta_binomial").inclusion
    assert_allclose(inclusion, REFERENCE["inclusion_probability_beta_binomial_prior"], atol=1e-7)


def test_sampling_matches_enumeration():
    exact = jax.device_get(average_subsets(X, Y))
    result = jax.device_get(average_subsets(X, Y, method="gibbs", key=key(0)))
    assert (np.abs(result.inclusion - exact.inclusion) < 4 * result.inclusion_error).all()
    assert result.inclusion_error.max() < 0.01
    assert (np.abs(result.coefficients - exact.coefficients) < 0.03 * exact.coefficient_std).all()
    assert_allclose(result.coefficient_std, exact.coefficient_std, rtol=0.04)
    assert_allclose(result.std(X), exact.std(X), rtol=0.1)
    assert (result.top_models == exact.top_models).all()
    assert_allclose(result.top_probabilities, exact.top_probabilities, rtol=0.1)
    with pytest.warns(js.ConvergenceWarning, match="chains disagree"):
        average_subsets(X, Y, method="gibbs", key=key(0), num_steps=30, num_chains=4)


@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from(["regular", "duplicate", "sum", "noiseless", "few rows", "constant"]),
)
def test_degenerate_designs_match_a_loop_over_subsets(seed, case):
    rng = np.random.default_rng(seed)
    x, counts = rng.normal(size=(30, 6)), rng.integers(0, 3, 30)
    x[:, 5] = {"duplicate": x[:, 0], "sum": x[:, 0] + x[:, 1], "constant": 3}.get(case, x[:, 5])
    y = x[:, 0] + 0.3 * x[:, 1] + (case != "noiseless") * rng.normal(size=30)
    counts = (np.arange(30) < 5) * 1 if case == "few rows" else counts
    g, probability = 10 ** rng.uniform(0, 3), rng.uniform(0.1, 0.9)
    scales = 10 ** rng.uniform(-6, 6, 6)
    inclusion, mean, std = average_by_enumeration(
        x.repeat(counts, 0), y.repeat(counts), g, probability, x
    )
    transformed_x, y[counts == 0] = (x + 1e4) * scales, np.nan
    result = average_subsets(
        transformed_x, y + 1e6, g=g, model_prior=probability, sample_weight=counts, num_top=64
    )
    assert_allclose(result.inclusion, inclusion, atol=1e-6)
    assert_allclose(result.top_probabilities.sum(), 1, atol=1e-6)
    assert_allclose(result.predict(transformed_x) - 1e6, mean, atol=1e-4)
    assert_allclose(result.std(transformed_x), std, rtol=1e-3)


def test_nearly_collinear_columns_match_a_loop_over_the_subsets():
    rng = np.random.default_rng(0)
    x, lengths = rng.normal(size=(40, 10)), rng.uniform(0, 60, 40)
    x[:, 0] = 1.7e9 + rng.uniform(0, 3e7, 40)
    x[:, 9], x[:, 8] = x[:, 0] + lengths, x[:, 1]
    y = lengths / 20 + x[:, 1] + rng.normal(size=40)
    standardized_x = (x - x.mean(0)) / x.std(0)
    inclusion, mean, std = average_by_enumeration(standardized_x, y, 40, 0.5, standardized_x)
    result = average_subsets(x, y)
    assert inclusion[0] > 0.9
    assert_allclose(result.inclusion, inclusion, atol=1e-6)
    assert_allclose(result.predict(x), mean, atol=1e-4)
    assert_allclose(result.intercept + x @ result.coefficients, mean, atol=1e-4)
    assert_allclose(result.std(x), std, rtol=1e-3)
    with pytest.raises(ValueError, match="float32, which cannot resolve"):
        jax.eval_shape(result.predict, x)
    with pytest.raises(ValueError, match="too collinear for float32"):
        jax.eval_shape(lambda y: average_subsets(x, y), y)

    sampled = jax.device_get(average_subsets(x, y, method="gibbs", key=key(0), num_steps=1000))
    assert (np.abs(sampled.inclusion - inclusion) < 4 * sampled.inclusion_error).all()
    assert_allclose(sampled.std(x), std, rtol=0.1)


def test_22_orthogonal_columns_match_the_closed_form():
    """With equal effects a subset's weight depends only on its two column counts."""
    basis = np.linalg.qr(np.c_[np.ones(100), np.random.default_rng(0).normal(size=(100, 23))])[0]
    x, y = basis[:, 1:23], 0.25 * basis[:, 1:24:2].sum(1) + 0.75 * basis[:, 23]
    num_active, num_null = np.arange(12)[:, None], np.arange(12)
    rss = 1 - num_active / 16 / (y @ y)
    log_weights = -(num_active + num_null) / 2 * np.log(101) - 99 / 2 * np.log1p(100 * rss)
    num_subsets = special.comb(11, num_active) * special.comb(11, num_null)
    probabilities = special.softmax(log_weights + np.log(num_subsets))
    mean_counts = (probabilities * num_active).sum(), (probabilities * num_null).sum()
    expected = np.tile(mean_counts, 11) / 11
    assert_allclose(average_subsets(x, y).inclusion, expected, atol=1e-6)


def test_duplicate_columns_split_inclusion_and_chain_capacity_grows(monkeypatch):
    # The 10 active columns exceed this capacity.
    monkeypatch.setattr("jaxstat.ensemble._subset_averaging.INITIAL_CAPACITY", 8)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 15))
    x[:, 14] = x[:, 0]
    y = x[:, :10].sum(1) + 0.1 * rng.normal(size=200)
    result = jax.device_get(average_subsets(x, y, method="gibbs", key=key(0)))
    assert_allclose(result.inclusion[[0, 14]], 0.5, atol=4 * result.inclusion_error[0])
    assert result.inclusion[1:10].min() > 0.99 > 0.2 > result.inclusion[10:14].max()


def test_more_columns_than_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 40))
    y = 3 * x[:, 7] + 0.3 * rng.normal(size=20)
    result = jax.device_get(average_subsets(x, y, key=key(0), model_prior="beta_binomial"))
    assert result.top_models[0].nonzero()[0].tolist() == [7]
    assert result.inclusion[7] > 0.99 > 0.2 > np.delete(result.inclusion, 7).max()


def test_gradients_and_float32_under_jit():
    x, y, direction = X.to_numpy()[:, :4], Y.to_numpy(), np.random.default_rng(0).normal(size=47)

    def compute_output(step):
        result = average_subsets(x, y + step * direction)
        return result.inclusion[0] + result.predict(x[:1])[0] + result.std(x[:1])[0]

    traced_value, gradient = jax.jit(jax.value_and_grad(compute_output))(0.0)
    assert_allclose(traced_value, compute_output(0), rtol=1e-5)
    assert_allclose(gradient, (compute_output(3e-3) - compute_output(-3e-3)) / 6e-3, rtol=0.01)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, 0 * Y, {}, "y is constant"),
        (X, Y, {"sample_weight": np.full(47, 1 / 47)}, "total weight of 1"),
        (np.c_[X, X], Y, {}, "requires key"),
        (np.c_[X, X, X], Y, {"method": "exact"}, "too many to enumerate"),
        (X, Y, {"model_prior": 1.5}, "between 0 and 1"),
        (X, Y, {"g": 0}, "g is 0.0"),
        (X, X, {}, "one response"),
    ],
)
def test_invalid_input_raises(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        average_subsets(x, y, **options)
