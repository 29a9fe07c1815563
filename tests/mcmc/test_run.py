"""`mcmc.run` on user-defined kernels, mostly the Gibbs sampler of a bivariate normal."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.random import key, normal
from numpy.testing import assert_allclose, assert_array_equal

import jaxstat as js
from jaxstat import mcmc
from tests import support


def draw_a(key, state, rho):
    return rho * state["b"] + jnp.sqrt(1 - rho**2) * normal(key)


def draw_b(key, state, rho):
    return rho * state["a"] + jnp.sqrt(1 - rho**2) * normal(key)


def run_bivariate(seed=0, **options):
    kernel = mcmc.gibbs({"a": draw_a, "b": draw_b})
    return mcmc.run(key(seed), kernel, {"a": 0, "b": 0}, **{"data": 0.8} | options)


def increment_state(key, state, data):
    return state + 1


def test_samples_the_joint_distribution():
    result = run_bivariate()
    a, b = result.draws["a"], result.draws["b"]
    mean, error = support.compute_mean_and_error(np.stack([a, b * b, a * b], -1))
    assert (np.abs(mean - [0, 1, 0.8]) < 4 * error).all()
    table = result.summary("a")
    assert_allclose(
        [table["2.5%", "a"], table["97.5%", "a"]], np.quantile(a, [0.025, 0.975]), atol=1e-5
    )
    assert_allclose(table["ess_bulk", "a"], 64_000 * (1 - 0.64) / (1 + 0.64), rtol=0.1)
    assert_array_equal(result.to_arviz().posterior["b"], b)


def test_each_block_receives_the_updates_of_earlier_blocks():
    kernel = mcmc.gibbs(
        {
            ("a", "b"): lambda key, state, data: (state["c"] + 1, data),
            ("c",): lambda key, state, data: {"c": state["a"] * state["b"]},
        }
    )
    assert kernel(key(0), {"a": 0, "b": 0, "c": 2}, 10) == {"a": 3, "b": 10, "c": 30}


def test_warmup_thinning_keep_and_resume_count_steps_exactly():
    with support.ignore_convergence_warnings():
        options = {"num_chains": 2, "num_warmup": 5, "num_draws": 2, "thin": 3}
        result = mcmc.run(key(0), increment_state, 0, keep=jnp.negative, **options).resume(2)
    assert_array_equal(result.draws, [[-8, -11, -14, -17]] * 2)


def test_chain_draws_are_independent_of_num_chains_batching_and_resumption():
    with support.ignore_convergence_warnings():
        expected = run_bivariate(num_draws=20).draws["a"]
        assert_array_equal(run_bivariate(num_draws=20, num_chains=8).draws["a"], expected[:8])
        assert_array_equal(run_bivariate(num_draws=20, memory_budget=900).draws["a"], expected)
        resumed = pickle.loads(pickle.dumps(run_bivariate(num_draws=10))).resume(10)
    assert_array_equal(resumed.draws["a"], expected)


def test_superchains_share_a_start_and_diagnose_single_draws():
    def draw_start(key):
        return {"a": 0.0, "b": 10 * normal(key), "constant": 3.0}

    kernel = mcmc.gibbs({"a": draw_a, "b": draw_b})
    options = {"data": 0.8, "num_chains": 2048, "num_superchains": 16, "num_draws": 1}
    with pytest.warns(js.ConvergenceWarning, match="chains disagree"):
        unmixed = mcmc.run(key(0), kernel, draw_start, num_warmup=0, **options)
    assert unmixed.draws["a"].reshape(16, 128).std(1).max() < 0.8
    for seed in range(20):
        assert mcmc.run(key(seed), kernel, draw_start, num_warmup=30, **options).converged


def test_unconverged_runs_warn():
    with pytest.warns(js.ConvergenceWarning, match="at least 4 draws per chain"):
        assert not run_bivariate(num_draws=1).converged
    with pytest.warns(js.ConvergenceWarning, match="NaN"):
        assert not run_bivariate(data=2.0).converged
    with pytest.warns(js.ConvergenceWarning, match="chains disagree"):
        assert not run_bivariate(data=0.99, num_draws=1000).converged


def test_default_run_extends_itself_without_compiling(compilations):
    assert run_bivariate().plan.thin == 1
    compilations.clear()
    result = run_bivariate(data=0.99)
    assert not compilations
    table, config = result.summary(), result.plan
    assert result.converged
    assert table["r_hat"].max() <= 1.01
    assert min(table["ess_bulk"].min(), table["ess_tail"].min()) >= 400
    mean, error = support.compute_mean_and_error(np.asarray(result.draws["a"] * result.draws["b"]))
    assert abs(mean - 0.99) < 4 * error
    explicit = run_bivariate(
        data=0.99, num_warmup=config.num_warmup, num_draws=1000, thin=config.thin
    )
    assert_array_equal(result.draws["a"], explicit.draws["a"])


def test_extension_discards_the_initial_transient():
    kernel = mcmc.gibbs({"a": draw_a, "b": draw_b})
    result = mcmc.run(key(0), kernel, {"a": 0, "b": 1e15}, data=0.98)
    assert result.converged
    assert np.abs(result.draws["a"]).max() < 6


def test_extension_stops_at_max_draws_and_at_nan():
    for max_draws, thin in (None, 100), (3000, 3):
        with pytest.warns(js.ConvergenceWarning, match=f"thin={thin}: raise max_draws"):
            assert not run_bivariate(data=0.9999, num_chains=8, max_draws=max_draws).converged
    with support.ignore_convergence_warnings():
        assert run_bivariate(data=2.0).plan.thin == 1


def test_new_data_compiles_nothing(compilations):
    run_bivariate()
    compilations.clear()
    run_bivariate(1, data=0.5)
    assert not compilations


def test_lists_arrays_and_series_are_converted_to_arrays():
    def kernel(key, state, data):
        return data["y"].mean() + normal(key)

    forms = [1, 2, 6], np.array([1.0, 2, 6]), pd.Series([1, 2, 6])
    means = [mcmc.run(key(0), kernel, 0, data={"y": y}).draws.mean() for y in forms]
    assert_allclose(means, 3, atol=4 / np.sqrt(64_000))


def test_frames_of_any_numeric_dtype_are_converted_to_arrays():
    def kernel(key, state, data):
        return data[0, 0] + data[1, 1] + normal(key)

    columns = {"flag": [True, False], "value": [1.5, 2.0]}
    expected = mcmc.run(key(0), kernel, 0, data=[[1.0, 1.5], [0.0, 2.0]]).draws
    frame = pd.DataFrame(columns)
    for data in frame, frame.convert_dtypes(), pl.DataFrame(columns):
        assert_array_equal(mcmc.run(key(0), kernel, 0, data=data).draws, expected)
    with pytest.raises(ValueError, match="Column 'label' of data"):
        mcmc.run(key(0), kernel, 0, data=frame.assign(label=["a", "b"]))


def test_mutated_closures_take_effect_at_the_next_call():
    settings, increment = {"start": 0, "scale": 1}, np.ones((), np.int32)
    kernel = mcmc.gibbs({"n": lambda key, state, data: state["n"] + increment})
    options = {"num_chains": 2, "num_warmup": 0, "num_draws": 2}
    options["keep"] = lambda state: settings["scale"] * state["n"]

    def draw_start(key):
        return {"n": settings["start"]}

    with support.ignore_convergence_warnings():
        first = mcmc.run(key(0), kernel, draw_start, **options)
        settings |= {"start": 10, "scale": -1}
        increment[()] = 3
        assert mcmc.run(key(0), kernel, draw_start, **options).draws[0].tolist() == [-13, -16]
        assert first.resume(2).draws[0].tolist() == [1, 2, -5, -8]


def test_run_started_under_an_explicit_mesh_resumes_outside_it():
    with support.ignore_convergence_warnings():
        with jax.set_mesh(jax.make_mesh((1,), ("data",))):
            result = mcmc.run(key(0), increment_state, 0, num_chains=2, num_warmup=0, num_draws=2)
        assert_array_equal(result.resume(2).draws, [[1, 2, 3, 4]] * 2)


def test_state_may_contain_random_keys():
    def kernel(key, state, data):
        key, state_key = jax.random.split(key)
        return {"key": state_key, "x": normal(key)}

    result = mcmc.run(key(0), kernel, {"key": key(1), "x": 0.0})
    assert result.converged
    assert result.summary().rows == ("x",)
    assert result.draws["key"].shape == (64, 1000)
    assert len(np.unique(jax.random.key_data(result.draws["key"]).reshape(-1, 2), axis=0)) == 64_000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mcmc.run(key(0), mcmc.gibbs({"a": draw_a}), {"b": 0.0}), r"no value for \['a'\]"),
        (lambda: mcmc.run(key(0), lambda k, s, d: jnp.zeros(2), 0.0), "shaped like start"),
        (lambda: mcmc.run(key(0), {"a": draw_a}, 0.0), "kernel must be a function"),
        (lambda: mcmc.run(key(0), lambda k, s, d: s.at[0].set(normal(k)), [0, 0]), "as floats"),
        (lambda: run_bivariate(fixed="c"), r"\['c'\] are not among"),
        (lambda: run_bivariate(keep=lambda state: None), "result of keep must contain"),
        (lambda: run_bivariate(data=np.array([3_000_000_000, 1])), "3000000000"),
        (lambda: run_bivariate(data=1.7e9 + np.arange(50)), "or rescale"),
        (lambda: mcmc.gibbs({"a": 3}), "must be a function"),
        (lambda: run_bivariate(num_chains=10**7, num_draws=10**6), "GiB"),
        (lambda: run_bivariate().summary(["c"]), r"among \['a', 'b'\]"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_drift_is_detected_with_superchains():
    def decay_slowly(key, state, data):
        return 0.999 * state + 0.01 * normal(key)

    with pytest.warns(js.ConvergenceWarning, match="chains disagree"):
        assert not mcmc.run(
            key(0), decay_slowly, 100.0, num_superchains=8, num_draws=1000
        ).converged


def test_identity_kernel_has_not_converged():
    with pytest.warns(js.ConvergenceWarning, match="never move"):
        assert not mcmc.run(key(0), lambda key, state, data: state, 1.0).converged


def test_mutated_kernel_object_takes_effect_and_lambdas_can_be_pickled():
    @dataclasses.dataclass
    class Kernel:
        scale: float

        def __call__(self, key, state, data):
            return {"a": self.scale * normal(key), "b": state["a"]}

    kernel = Kernel(1)
    for kernel.scale in (1, 10):
        result = mcmc.run(key(0), kernel, {"a": 0, "b": 0}, keep=lambda state: state["b"])
        assert_allclose(
            pickle.loads(pickle.dumps(result)).resume(9).draws.std(), kernel.scale, rtol=0.02
        )


def test_state_may_be_a_jaxstat_model():
    def shift_means(key, model, data):
        return jax.tree.map(lambda leaf: jnp.where(leaf >= 100, leaf + 1, leaf), model)

    start = js.mixture.GaussianMixture([1], [100], [1])
    with pytest.warns(js.ConvergenceWarning):
        result = mcmc.run(key(0), shift_means, start, num_warmup=0, num_draws=3)
    assert result.draws.means[0].ravel().tolist() == [101, 102, 103]
