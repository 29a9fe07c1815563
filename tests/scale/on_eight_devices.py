"""Results on a mesh, against one device or NumPy. `test_mesh.py` runs this on eight CPU devices."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jaxstat as js
from jaxstat.mixture._model.expectation import compute_log_likelihood
from tests import support
from tests.scale import cases
from tests.support import ignore_convergence_warnings

CHAIN_MESH = jax.make_mesh((8,), ("chain",), axis_types=(AxisType.Auto,))
CHAIN_ROW_MESH = jax.make_mesh((2, 4), ("chain", "row"))


def run_kernel(num_draws=600, **options):
    """Run 13 chains, which do not divide evenly among the devices."""
    sizes = {"num_chains": 13, "num_draws": num_draws}
    return js.mcmc.run(cases.key(), cases.kernel, [0.0], data=0.5, **sizes, **options)


def test_chain_draws_are_independent_of_the_mesh():
    expected, sharded = run_kernel().draws, run_kernel(300, mesh=CHAIN_MESH)
    assert_array_equal(sharded.resume(300).draws, expected)
    assert not sharded.draws.committed
    assert_array_equal(jax.jit(lambda: run_kernel(mesh=CHAIN_ROW_MESH).draws)(), expected)
    with jax.set_mesh(CHAIN_ROW_MESH):
        assert_array_equal(run_kernel(mesh=CHAIN_ROW_MESH).draws, expected)


def test_checkpoint_of_one_device_resumes_on_a_mesh(tmp_path):
    expected = run_kernel(checkpoint=tmp_path).draws
    with jax.set_mesh(CHAIN_ROW_MESH):
        assert_array_equal(run_kernel(checkpoint=tmp_path, mesh=CHAIN_ROW_MESH).draws, expected)


def test_each_item_is_computed_on_one_device():
    calls = []

    def simulate(key, data):
        value = jax.random.normal(key, data.shape)
        jax.debug.callback(calls.append, value)
        return value

    with ignore_convergence_warnings():
        js.resample.parametric_bootstrap(
            cases.key(), jnp.mean, np.zeros(2), simulate, num_resamples=22, mesh=CHAIN_MESH
        )
    jax.effects_barrier()
    assert len(calls) == 24


@pytest.mark.parametrize(
    ("mesh", "memory_budget"), [(CHAIN_MESH, None), (CHAIN_MESH, 2**16), (CHAIN_ROW_MESH, None)]
)
def test_bootstrap_is_independent_of_the_mesh(mesh, memory_budget):
    y = np.float32(cases.make_curve()[1][:200])
    expected = js.resample.bootstrap(cases.key(), jnp.std, y, num_resamples=1001)
    if mesh is CHAIN_ROW_MESH:  # Its axes are explicit, so they are part of the array's type.
        y = jax.device_put(y, NamedSharding(mesh, PartitionSpec("row")))
    actual = js.resample.bootstrap(
        cases.key(), jnp.std, y, num_resamples=1001, mesh=mesh, memory_budget=memory_budget
    )
    assert_allclose(actual.replicates, expected.replicates, 1e-6)
    assert_allclose(actual.interval(), expected.interval(), 1e-5)


def test_bag_and_cross_validation_are_independent_of_the_mesh():
    learner, (x, y) = js.learners.Linear(), (column[::50] for column in cases.make_curve())
    expected, actual = (
        js.ensemble.bag(cases.key(), learner, x, y, num_resamples=11, mesh=mesh)
        for mesh in (None, CHAIN_MESH)
    )
    assert_allclose(actual.predict_members(x), expected.predict_members(x), 0, 1e-5)
    expected, actual = (
        js.ensemble.cross_validate(cases.key(), learner, x, y, mesh=mesh)
        for mesh in (None, CHAIN_MESH)
    )
    assert_allclose(actual.predictions, expected.predictions, 0, 1e-5)


def test_em_shards_weighted_labeled_and_incomplete_rows():
    x, options = cases.make_incomplete_clusters()
    fit = js.mixture.em(x, cases.make_start(), mesh=CHAIN_MESH, **options)
    cases.assert_em_matches_reference(fit, x, cases.make_start(), **options)


def test_em_accepts_fewer_rows_than_devices_and_sharded_input():
    x = np.float32([0.0, 1.0, 3.0, 4.0, 9.0, 2.0])
    start = js.mixture.GaussianMixture([1.0], [0.0], [1.0])
    for rows in (x, jax.device_put(x, NamedSharding(CHAIN_ROW_MESH, PartitionSpec("chain")))):
        _, means, covariances = support.get_parameters(
            js.mixture.em(rows, start, mesh=CHAIN_MESH).model
        )
        assert_allclose([means.item(), covariances.item()], [x.mean(), x.var()], 1e-6)


def differentiate_first_mean(x):
    """Return the gradient of the first mean at EM's fixed point, by complex-step differences."""
    step = 1e-20
    x = (x + 1j * step * np.eye(len(x)))[:, None]
    weights, means, variances = 0.5, np.array([[0.0], [3.0]]), 1.0
    for _ in range(100):
        joint = weights * np.exp(-((x - means) ** 2) / (2 * variances)) / np.sqrt(variances)
        responsibilities = joint / joint.sum(1, keepdims=True)
        weights = responsibilities.mean(2, keepdims=True)
        means = (responsibilities * x).mean(2, keepdims=True) / weights
        variances = (responsibilities * (x - means) ** 2).mean(2, keepdims=True) / weights
    return means[:, 0, 0].imag / step


def test_implicit_gradient_of_sharded_rows_matches_reference():
    x = np.float32(cases.make_clusters(101)[:, 0] - cases.OFFSET) / 1.5
    start = js.mixture.GaussianMixture([0.5, 0.5], [0.0, 3.0], [1.0, 1.0])
    gradient = jax.grad(lambda x: js.mixture.em(x, start, mesh=CHAIN_MESH).model.means[0, 0])
    assert_allclose(jax.jit(gradient)(x), differentiate_first_mean(x), 0, 1e-5)


@pytest.fixture(scope="module")
def reference_fit():
    return cases.run_reference_em(cases.make_clusters(), cases.make_start(), 20)


@pytest.fixture(scope="module")
def sharded_posterior():
    with ignore_convergence_warnings():
        return js.mixture.gibbs(
            cases.key(), cases.make_clusters(), 2, mesh=CHAIN_ROW_MESH, **cases.SHORT_RUN
        )


def assert_draws_close(actual, expected):
    """Rounding can change an assignment, which moves a mean by 1 / N, or a jump's acceptance."""
    errors = np.abs(actual.means - expected.means).max((2, 3))
    assert np.median(errors) < 1e-5
    assert (errors > 3e-3).sum() <= 2


def test_fit_shards_starts_and_rows(reference_fit):
    # With this `max_steps` it shares its program with the fit behind the default prior.
    fit = js.mixture.fit(cases.key(), cases.make_clusters(), 2, max_steps=300, mesh=CHAIN_ROW_MESH)
    cases.assert_fit_matches(fit, reference_fit)


def test_default_prior_uses_all_shards(sharded_posterior, reference_fit):
    weights, _, covariances = reference_fit.parameters
    harmonic_mean = np.linalg.inv(np.average(np.linalg.inv(covariances), 0, weights))
    assert_allclose(sharded_posterior.prior.scale, 4 * harmonic_mean, 0, 1e-4)


def test_gibbs_draws_are_independent_of_the_mesh(sharded_posterior):
    with ignore_convergence_warnings():
        expected = js.mixture.gibbs(
            cases.key(), cases.make_clusters(), 2, prior=sharded_posterior.prior, **cases.SHORT_RUN
        )
    assert_draws_close(sharded_posterior.draws, expected.draws)
    rows = max(jax.tree.leaves(sharded_posterior.sampler_state.data), key=np.size)
    assert {shard.data.shape for shard in rows.addressable_shards} == {(1, 2, 2251)}


def test_sharded_log_likelihood_keeps_double_word_precision(sharded_posterior):
    model = jax.tree.map(lambda leaf: np.asarray(leaf)[0, 0], sharded_posterior.draws)
    function = jax.jit(lambda model, data: compute_log_likelihood(model, data, is_batched=True))
    sharded, unpickled = (
        posterior.plan.executor.run(
            function, model, posterior.sampler_state.data.dataset
        ).to_numpy()
        for posterior in (sharded_posterior, pickle.loads(pickle.dumps(sharded_posterior)))
    )
    log_joint = support.compute_log_joint(cases.make_clusters(), *support.get_parameters(model))
    assert_allclose(unpickled, sharded, 0, 1e-6)
    assert_allclose(sharded, np.logaddexp.reduce(log_joint, 1).sum(), 0, 0.003)


def test_loaded_sharded_posterior_resumes_without_a_mesh(sharded_posterior, tmp_path):
    js.save(tmp_path / "posterior", sharded_posterior)
    with ignore_convergence_warnings():
        resumed = js.load(tmp_path / "posterior").resume(20)
        assert_draws_close(resumed.draws, sharded_posterior.resume(20).draws)
    observed = pickle.loads(pickle.dumps(sharded_posterior)).to_arviz().observed_data["x"]
    assert_allclose(observed, cases.make_clusters(), 0, 1e-6)


def test_communication_per_sweep_is_independent_of_num_rows(sharded_posterior):
    from bench.communication import count_collective_bytes

    # Three chains per device, each with two components of six float32 sums.
    assert count_collective_bytes(sharded_posterior)["sweep"] == 3 * 2 * 6 * 4


def test_additive_spline_shards_rows():
    x, y, options = cases.make_additive_data()
    fit = js.spline.fit(x, y, num_basis=8, mesh=CHAIN_MESH, **options)
    cases.assert_spline_matches_reference(fit, x, y, **options)


def test_spline_draws_are_independent_of_the_mesh():
    x, y = cases.make_curve()
    with ignore_convergence_warnings():
        expected, actual = (
            js.spline.gibbs(cases.key(), x, y, num_basis=8, mesh=mesh, **cases.SHORT_RUN)
            for mesh in (None, CHAIN_ROW_MESH)
        )
    assert_allclose(actual.draws.coefficients, expected.draws.coefficients, 0, 1e-3)
    assert_allclose(actual.to_arviz().observed_data["y"], y, 0, 1e-12)


def test_diagnostics_are_returned_on_the_device_of_the_draws():
    draws = jax.device_put(np.random.default_rng(0).normal(size=(4, 20)), jax.devices()[3])
    assert js.mcmc.rhat(draws).devices() == {jax.devices()[3]}


def test_invalid_mesh_raises():
    with pytest.raises(ValueError, match="mesh must be a jax"):
        js.mixture.fit(cases.key(), cases.make_clusters(), 2, mesh=jax.devices())
