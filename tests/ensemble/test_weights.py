"""Weights against R's solvers, SciPy's, and the optimality conditions."""

import arviz as az
import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.datasets import load_diabetes

from jaxstat.ensemble import log_score_weights, stacking_weights
from tests.support import load_reference

CONSTRAINTS = "simplex", "nonnegative", "none"
jitted_stacking_weights = jax.jit(stacking_weights, static_argnames="constraint")
jitted_log_score_weights = jax.jit(log_score_weights)


def simulate_predictions(rng, num_rows=200, num_models=6, noise=0.5):
    y = rng.normal(size=num_rows)
    common_signal = 0.8 * y + 0.5 * rng.normal(size=num_rows)
    model_errors = noise * rng.normal(size=(num_rows, num_models)) * rng.random(num_models)
    return common_signal[:, None] + model_errors, y


def assert_optimal(predictions, y, weights, constraint, tolerance=1e-5):
    """Assert that no feasible direction lowers the squared error, to first order."""
    weights, directions = np.asarray(weights, float), predictions
    if constraint == "simplex":
        directions = predictions - predictions[:, [weights.argmax()]]
    residuals, norms = y - predictions @ weights, np.linalg.norm(directions, axis=0) + 1e-300
    cosines = residuals @ directions / np.linalg.norm(residuals) / norms
    is_free = (weights > 0) | (constraint == "none")
    assert constraint == "none" or weights.min() >= 0
    assert constraint != "simplex" or abs(weights.sum() - 1) < 1e-6
    assert (np.where(is_free, np.abs(cosines), cosines) < tolerance).all()


@given(st.integers(0, 2**32 - 1), st.sampled_from(CONSTRAINTS), st.booleans())
def test_stacking_weights_satisfy_the_optimality_conditions(seed, constraint, use_jit):
    predictions, y = simulate_predictions(np.random.default_rng(seed))
    solve = jitted_stacking_weights if use_jit else stacking_weights
    assert_optimal(predictions, y, solve(predictions, y, constraint=constraint), constraint)


@pytest.mark.parametrize("constraint", CONSTRAINTS)
@pytest.mark.parametrize("case", ["identical", "correlated", "shifted", "tiny", "average"])
def test_ill_conditioned_predictions_reach_the_optimum(case, constraint):
    noise = 0.014 if case == "correlated" else 0.5
    predictions, y = simulate_predictions(np.random.default_rng(0), noise=noise)
    if case == "identical":
        predictions[:, 1::2] = predictions[:, ::2]
    if case == "average":
        predictions[:, 0] = predictions[:, 1:3].mean(1)
    shift, scale = 1e6 * (case == "shifted"), 1e-20 if case == "tiny" else 1
    predictions, y = (predictions + shift) * scale, (y + shift) * scale

    def compute_residual_std(weights):
        return np.std(y - predictions @ weights)

    weights = np.asarray(stacking_weights(predictions, y, constraint=constraint), float)
    assert np.abs(weights).max() < 100
    assert_optimal(predictions, y, weights, constraint)
    if case == "identical":
        assert_allclose(weights[::2], weights[1::2])
    if constraint != "simplex":
        solve = optimize.nnls if constraint == "nonnegative" else np.linalg.lstsq
        expected = solve(predictions / scale, y / scale)[0]
        assert_allclose(compute_residual_std(weights), compute_residual_std(expected), rtol=1e-5)
    # On shifted data, float32 resolves the weights only if they sum to 1.
    if case != "shifted" or constraint == "simplex":
        traced = np.asarray(jitted_stacking_weights(predictions, y, constraint=constraint), float)
        traced /= traced.sum() if case == "shifted" else 1
        assert_allclose(compute_residual_std(traced), compute_residual_std(weights), rtol=1e-3)


def test_sample_weight_repeats_rows_and_unpredicted_rows_are_ignored():
    rng = np.random.default_rng(0)
    (predictions, y), counts = simulate_predictions(rng), rng.integers(0, 3, 200)
    expected = stacking_weights(predictions.repeat(counts, 0), y.repeat(counts))
    predictions[counts == 0] = np.nan
    assert_allclose(
        stacking_weights(predictions, y, sample_weight=np.maximum(counts, 1)), expected, atol=1e-6
    )
    predictions[3, :2], predictions[3, 2] = 0, np.nan
    with pytest.raises(ValueError, match=r"predictions\[3, 2\] is nan"):
        stacking_weights(predictions, y)
    with pytest.raises(ValueError, match="must have shapes"):
        stacking_weights(predictions.T, y)


@pytest.mark.parametrize("method", [*CONSTRAINTS, "stacking", "pseudo_bma"])
def test_gradients_match_finite_differences(method):
    rng = np.random.default_rng(1)
    point = [*simulate_predictions(rng, noise=1), 1 + rng.random(200)]
    directions = [rng.normal(size=array.shape) for array in point]

    def compute_output(step):
        predictions, y, row_weights = (a + step * d for a, d in zip(point, directions, strict=True))
        if method in CONSTRAINTS:
            weights = stacking_weights(predictions, y, constraint=method, sample_weight=row_weights)
        else:
            log_densities = -((predictions - y[:, None]) ** 2) / (1 if method == "stacking" else 30)
            weights = log_score_weights(log_densities, method=method, sample_weight=row_weights)
        return weights @ np.arange(6.0)

    with jax.enable_x64():
        expected = float(compute_output(1e-5) - compute_output(-1e-5)) / 2e-5
    assert abs(expected) > 0.01
    assert_allclose(jax.jit(jax.grad(compute_output))(0.0), expected, rtol=2e-3)


def compute_diabetes_log_densities():
    """Return the leave-one-out Student-t log densities of the reference's linear models."""
    data = load_diabetes(scaled=False, as_frame=True)
    y, columns = data.target.to_numpy(), []
    for names in load_reference("stacking")["diabetes"]["models"].values():
        design = np.c_[np.ones(len(y)), data.data[names]]
        hat_matrix, dof = design @ np.linalg.pinv(design), len(y) - 1 - design.shape[1]
        residuals, leverages = y - hat_matrix @ y, np.diag(hat_matrix)
        loo_residuals = residuals / (1 - leverages)
        variances = (residuals @ residuals - residuals * loo_residuals) / dof / (1 - leverages)
        columns.append(stats.t.logpdf(loo_residuals, dof, scale=np.sqrt(variances)))
    return np.stack(columns, 1)


def test_log_score_weights_match_r():
    reference = load_reference("stacking")["diabetes"]["log_score"]
    log_densities = compute_diabetes_log_densities()
    assert_allclose(log_densities.sum(0), reference["elpd"], rtol=1e-8)
    for solve in log_score_weights, jitted_log_score_weights:
        assert_allclose(solve(log_densities), reference["stacking_optimum"]["weights"], atol=1e-4)
    weights = log_score_weights(log_densities, method="pseudo_bma")
    assert_allclose(weights, reference["pseudo_bma"], atol=1e-7)
    weights = np.asarray(log_score_weights(log_densities, method="pseudo_bma_plus", key=key(0)))
    expected = reference["pseudo_bma_plus"]
    standard_errors = np.hypot(np.array(expected["sd_at_1000_draws"]) / 2, expected["mcse"])
    assert (np.abs(weights - expected["weights"]) < 4 * standard_errors + 1e-5).all()


@given(seed=st.integers(0, 2**32 - 1), scale=st.sampled_from([0.01, 1, 30]), use_jit=st.booleans())
@example(seed=68045, scale=30, use_jit=True)  # One row determines a small weight.
def test_log_score_weights_of_tiny_densities_are_optimal(seed, scale, use_jit):
    rng = np.random.default_rng(seed)
    log_densities = scale * (rng.normal(size=(300, 50)) - rng.random(50)) - 1e4
    log_densities[:, 1] = log_densities[:, 0]
    log_densities[0, 2:] = log_densities[1, :2] = -np.inf
    log_densities = log_densities.astype(np.float32)
    solve = jitted_log_score_weights if use_jit else log_score_weights
    weights = np.asarray(solve(log_densities), float)
    densities = special.softmax(log_densities.astype(float), 1)
    ratios = (densities / (densities @ weights)[:, None]).mean(0)
    assert_allclose(weights.sum(), 1, atol=1e-6)
    assert weights.min() >= 0
    assert weights[0] == weights[1] > 0
    assert ratios.max() < 1 + 1e-4
    assert_allclose(ratios[weights > 0], 1, atol=1e-4)


def test_pointwise_arviz_results_are_accepted():
    rng = np.random.default_rng(0)
    y, results = rng.normal(size=40), {}
    for center in -0.5, 0.4:
        means = center + 0.05 * rng.normal(size=(2, 500))
        groups = {
            "posterior": {"mean": means},
            "log_likelihood": {"y": stats.norm.logpdf(y, means[..., None])},
        }
        data = az.from_dict(groups)
        results[f"at {center}"] = az.loo(data, pointwise=True)
    expected = log_score_weights(stats.norm.logpdf(y[:, None], [-0.5, 0.4]))
    assert 0.1 < expected[0] < 0.9
    assert_allclose(log_score_weights(results), expected, atol=0.02)
    assert_allclose(log_score_weights(list(results.values())), log_score_weights(results))
    with pytest.raises(ValueError, match="pointwise=True"):
        log_score_weights([az.loo(data, pointwise=False)] * 2)


@pytest.mark.parametrize(
    ("log_densities", "options", "message"),
    [
        ([[0, np.nan], [0, 0]], {}, r"log_densities\[0, 1\] is nan"),
        ([[0, 0], [-np.inf, -np.inf]], {}, "every model gives that row zero"),
        ([[0, -np.inf], [-np.inf, 0]], {"method": "pseudo_bma"}, "only .stacking. allows"),
        (np.zeros((2, 2)), {"method": "pseudo_bma_plus"}, "requires key"),
        ([np.zeros(9), np.zeros(9)], {}, "as a dict, or as columns"),
        ([0, 1], {}, r"\(rows, models\)"),
    ],
)
def test_invalid_log_densities_raise(log_densities, options, message):
    with pytest.raises(ValueError, match=message):
        log_score_weights(log_densities, **options)
