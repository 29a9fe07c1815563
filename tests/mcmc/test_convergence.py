"""The convergence check, on draws with known properties and on runs with known faults."""

import re

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.random import key, normal
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats

import jaxstat as js
from jaxstat import mcmc
from jaxstat._core.execution import make_executor
from jaxstat.mcmc._convergence import ConvergenceCriteria, compute_rhat_limit, diagnose_draws

MARGINALS = {
    "normal": np.positive,
    "cauchy": lambda z: stats.cauchy.ppf(stats.norm.cdf(z)),
    "log_normal": lambda z: np.exp(3 * z),
    "counts": lambda z: np.exp(z).astype(np.int32),
    "rare_indicator": lambda z: z > 2.5,
    "spike_and_slab": lambda z: np.where(z > 2, 1e3 * z, 0),
}


def sample_autoregression(seed, shape, correlation=0.3):
    """Return stationary chains with standard normal marginals."""
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=1)


def diagnose(draws, num_superchains=None):
    rhat_limit = compute_rhat_limit(*draws.shape[:2], num_superchains)
    criteria = ConvergenceCriteria(rhat_limit, 400.0, num_superchains)
    return diagnose_draws([draws], np.zeros(draws[0, 0].size, bool), criteria, make_executor())


def get_outlying_chains(report):
    return np.flatnonzero(np.asarray(report.outlying_scalars) >= 0).tolist()


@given(seed=st.integers(0, 2**31), shape=st.sampled_from([(4, 2000), (32, 500), (500, 200)]))
def test_mixed_chains_converge_for_any_marginal(seed, shape):
    draws = sample_autoregression(seed, shape)
    for name, transform in MARGINALS.items():
        assert diagnose(transform(draws)).converged, name


def test_superchains_of_one_draw_converge_for_any_marginal():
    for name, transform in MARGINALS.items():
        assert diagnose(transform(sample_autoregression(0, (2048, 1, 5))), 16).converged, name


@given(
    seed=st.integers(0, 2**31),
    marginal=st.sampled_from(["normal", "cauchy", "log_normal"]),
    affected=st.sampled_from([np.s_[:], np.s_[:40], np.s_[-40:]]),
    scale=st.sampled_from([-1e-8, 1, 1e8]),
)
def test_outlying_chains_are_identified_in_any_units(seed, marginal, affected, scale):
    draws = MARGINALS[marginal](sample_autoregression(seed, (1000, 200), 0))
    chains = sorted(np.random.default_rng(seed).choice(1000, 3, replace=False))
    draws[chains, affected] += 1e8
    report = diagnose(scale * draws)
    assert not report.converged
    assert get_outlying_chains(report) == chains


def test_outlying_chains_are_identified_among_few_or_very_many():
    for shape, num_superchains, chains, offset in [
        ((4, 500), None, [2], 100),
        ((32, 500), None, list(range(12)), 100),
        ((1000, 200), None, [5], 20),
        ((20_000, 20), None, [19_999], 1e6),
        ((2048, 1), 16, [7], 1e6),
    ]:
        draws = sample_autoregression(0, shape, 0)
        draws[chains] += offset
        report = diagnose(draws, num_superchains)
        assert not report.converged
        assert get_outlying_chains(report) == chains


@given(
    seed=st.integers(0, 2**31),
    case=st.sampled_from([((32, 2000), 0.9), ((64, 1000), 0.82), ((1, 3000), 0.76)]),
)
def test_borderline_results_match_arviz_on_all_draws(seed, case):
    draws = sample_autoregression(seed, *case).astype(np.float32)
    exact = draws.astype(float)
    rhat = az.rhat(exact) if len(draws) > 1 else mcmc.rhat(draws)  # ArviZ needs two chains.
    ess = min(az.ess(exact), az.ess(exact, method="tail", prob=(0.05, 0.95)))
    assert diagnose(draws).converged == (rhat <= 1.01 and ess >= 400)


def test_faults_among_very_many_chains_are_detected_eagerly_and_under_jit():
    draws = sample_autoregression(0, (20_000, 20), 0).astype(np.float32)
    shifted, with_nan, outlying = draws.copy(), draws.copy(), draws.copy()
    shifted[-2000:] += 3
    with_nan[-1, 3] = np.nan
    outlying[-1] += 1e6
    for function in (diagnose, jax.jit(diagnose)):
        for values in (draws, shifted):
            assert_allclose(function(values).max_rhat, az.rhat(values.astype(float)), rtol=0.01)
        assert function(draws).converged
        assert np.isnan(function(with_nan).max_rhat)
        assert get_outlying_chains(function(outlying)) == [19_999]
        assert function(0 * draws).is_stuck.all()


def test_constant_element_is_stuck_unless_its_variable_is_discrete_and_moves():
    draws = sample_autoregression(0, (32, 500, 2))
    draws[..., 1] = 0
    assert_array_equal(diagnose(draws).is_stuck, [False, True])
    for dtype in (bool, np.int32, np.float32):
        assert diagnose((draws > 0).astype(dtype)).converged
        assert diagnose((draws > 9).astype(dtype)).is_stuck.all()


def step_with_fault(key, state, fault):
    """Draw N(0, 1) twice, but set x[1] to `value` from `step` on in the chains with a low `tag`."""
    is_faulty = (state["tag"] < fault["fraction"]) & (state["step"] + 1 >= fault["step"])
    x = normal(key, (2,))
    x = x.at[1].set(jnp.where(is_faulty, fault["value"] + fault["scale"] * x[1], x[1]))
    return state | {"x": x, "step": state["step"] + 1}


def draw_start(key):
    return {"x": jnp.zeros(2), "step": 0, "tag": jax.random.uniform(key)}


def keep_x(state):
    return {"x": state["x"]}


def run_with_fault(fraction, value, step=0, scale=0, **options):
    fault = {"fraction": fraction, "value": value, "step": step, "scale": scale}
    fault = {name: np.float32(value) for name, value in fault.items()}
    sizes = {"num_chains": 1000, "num_warmup": 50, "num_draws": 200}
    return mcmc.run(key(0), step_with_fault, draw_start, data=fault, keep=keep_x, **sizes | options)


def get_faulty_chains(run):
    return np.flatnonzero(
        run.sampler_state.chain_states["tag"] < run.sampler_state.data["fraction"]
    )


def test_warning_names_outlying_chains():
    for num_stored in (None, 4):
        assert run_with_fault(0, 0, num_stored=num_stored).converged
        with pytest.warns(js.ConvergenceWarning, match=r"far from the others in x\[1\]") as caught:
            run = run_with_fault(0.003, 1e6, scale=1, num_stored=num_stored)
        assert not run.converged
        assert f"chain {', '.join(map(str, get_faulty_chains(run)))}." in str(caught[0].message)


def test_stuck_parameter_is_named_unless_it_is_declared_fixed():
    for num_stored, ess_name in [(None, "ess_bulk"), (4, "ess_mean")]:
        with pytest.warns(js.ConvergenceWarning, match=r"never move in x\[1\]\."):
            run = run_with_fault(1, 0.1, num_stored=num_stored)
        assert not run.converged
        for column in ("r_hat", ess_name):
            assert_array_equal(np.isnan(run.summary()[column]), [False, True])
        for fixed in ("x", ["x[1]"]):
            run = run_with_fault(1, 0.1, num_stored=num_stored, fixed=fixed)
            assert run.converged
            assert run.summary()["r_hat", "x[1]"] == 1
    with pytest.raises(ValueError, match=r"\['x\[2\]'\] are not among"):
        run_with_fault(1, 0.1, fixed="x[2]")


def test_warning_names_nonfinite_chains_with_their_variable_and_first_step():
    for value, step, stage, options in [
        (np.nan, 17, "in warm-up", {}),
        (np.inf, 123, "draw 72", {}),
        (np.nan, 123, "draw 24", {"thin": 3}),
        (np.nan, 223, "draw 172", {"num_stored": 4}),
    ]:
        with pytest.warns(js.ConvergenceWarning, match="NaN or infinite") as caught:
            run = run_with_fault(0.003, value, step, **options)
        assert not run.converged
        pattern = rf"chain (\d+) in x, first at step {step} \({stage}\)"
        assert re.findall(pattern, str(caught[0].message)) == list(map(str, get_faulty_chains(run)))
