"""R-hat, ESS and MCSE against ArviZ and their definitions."""

import arviz as az
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

from jaxstat import mcmc

DIAGNOSTICS = {
    "rhat": mcmc.rhat,
    "bulk": mcmc.ess,
    "tail": lambda draws: mcmc.ess(draws, "tail"),
    "mean": lambda draws: mcmc.ess(draws, "mean"),
    "mcse": mcmc.mcse,
}
JITTED_DIAGNOSTICS = {name: jax.jit(function) for name, function in DIAGNOSTICS.items()}
ARVIZ_DIAGNOSTICS = {
    "rhat": az.rhat,
    "bulk": az.ess,
    "tail": lambda draws: az.ess(draws, method="tail", prob=(0.05, 0.95)),
    "mean": lambda draws: az.ess(draws, method="mean"),
    "mcse": az.mcse,
}


@pytest.mark.parametrize("name", DIAGNOSTICS)
@given(
    seed=st.integers(0, 2**31),
    num_draws=st.sampled_from([11, 300]),
    correlation=st.floats(-0.9, 0.99),
    disagreement=st.sampled_from([0, 1]),
    transform=st.sampled_from([np.positive, np.round, np.sinh]),
)
def test_matches_arviz(name, seed, num_draws, correlation, disagreement, transform):
    rng = np.random.default_rng(seed)
    draws = lfilter([1], [1, -correlation], rng.normal(size=(4, num_draws)))
    draws = transform(draws + disagreement * rng.normal(size=(4, 1))).astype(np.float32)
    for diagnostic in (DIAGNOSTICS[name], JITTED_DIAGNOSTICS[name]):
        assert_allclose(diagnostic(draws), ARVIZ_DIAGNOSTICS[name](draws.astype(float)), rtol=1e-3)


@pytest.mark.parametrize("name", DIAGNOSTICS)
def test_is_elementwise_and_invariant_to_a_large_offset(name):
    draws = np.random.default_rng(0).normal(size=(4, 300, 2, 3))
    expected = [[ARVIZ_DIAGNOSTICS[name](draws[:, :, i, j]) for j in range(3)] for i in range(2)]
    assert_allclose(DIAGNOSTICS[name](draws + 1.7e9), expected, rtol=1e-3)
    assert_allclose(JITTED_DIAGNOSTICS[name](draws), expected, rtol=1e-3)


@pytest.mark.parametrize("shape", [(2048, 1), (32, 7), (16, 7)])
def test_nested_rhat_matches_its_definition(shape):
    draws = np.random.default_rng(0).normal(np.arange(shape[0])[:, None] / shape[0], size=shape)
    groups = np.split(draws, 16)
    between = np.var([group.mean() for group in groups], ddof=1)
    between_chains = [group.mean(1).var(ddof=1) if len(group) > 1 else 0 for group in groups]
    within_chains = [group.var(1, ddof=1).mean() if shape[1] > 1 else 0 for group in groups]
    expected = np.sqrt(1 + between / np.mean(np.add(between_chains, within_chains)))
    assert_allclose(mcmc.nested_rhat(draws, 16), expected, rtol=1e-5)


def test_constant_stuck_and_nonfinite_draws():
    draws = np.full((4, 10, 3), 0.1)
    draws[:, :, 1] = np.arange(4)[:, None]
    draws[0, 0, 2] = np.nan
    for values in (mcmc.rhat(draws), mcmc.nested_rhat(draws, 4)):
        assert values[1] > 1e3
        assert np.isnan(values[::2]).all()
    for method in ("bulk", "tail", "mean"):
        assert np.isnan(mcmc.ess(draws, method)[::2]).all()
    assert_array_equal(mcmc.mcse(draws)[::2], [0, np.nan])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mcmc.rhat(np.zeros(9)), r"\(chain, draw, ...\)"),
        (lambda: mcmc.ess(np.zeros((9, 3))), "at least 4 draws"),
        (lambda: mcmc.ess(np.zeros((9, 9)), "median"), "method must be one of"),
        (lambda: mcmc.nested_rhat(np.zeros((9, 9)), 2), "must divide the 9 chains"),
        (lambda: mcmc.nested_rhat(np.zeros((9, 1)), 9), "below num_chains"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_tail_ess_is_the_smaller_ess_of_the_5_and_95_percent_quantiles():
    draws = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(4, 300)))
    indicators = [1.0 * (draws <= quantile) for quantile in np.quantile(draws, [0.05, 0.95])]
    expected = min(az.ess(indicator, method="mean") for indicator in indicators)
    assert_allclose(mcmc.ess(draws, "tail"), expected, rtol=1e-3)
