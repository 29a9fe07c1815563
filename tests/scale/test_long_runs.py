"""Checkpoints, interrupts, progress bars, targets and online summaries."""

import gc
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxstat as js
from jaxstat._core.execution import scheduler
from jaxstat.mcmc import _checkpoint, _loop
from jaxstat.mcmc._checkpoint import Checkpoint
from tests.scale import cases
from tests.support import ignore_convergence_warnings, load_reference

ROOT = Path(__file__).parents[2]
MISMATCH_MESSAGE = "another key, other data or other settings"
# A quarter or less of the draws of `run_kernel`, and of `run_mixture`.
KERNEL_SEGMENT_BYTES, MIXTURE_SEGMENT_BYTES = 4000, 200_000

# It saves after every chunk, so a signal is likely to arrive during a write.
CHECKPOINTED_SCRIPT = """
import signal, sys
# A background job starts with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
import jax
from jaxstat import mcmc
from jaxstat.mcmc import _checkpoint, _loop
_loop.SEGMENT_BYTES = 4000
_checkpoint.Checkpoint.is_due = lambda self: True
def kernel(key, state, data):
    return data * state + jax.random.normal(key, state.shape)
options = {"data": 0.5, "num_chains": 8, "num_warmup": 10, "num_draws": 4000}
mcmc.run(jax.random.key(0), kernel, [0.0], checkpoint=sys.argv[1], **options)
"""


def run_kernel(seed=0, kernel=cases.kernel, start=(0.0,), **options):
    options = {"data": 0.5, "num_chains": 8, "num_warmup": 10, "num_draws": 400} | options
    return js.mcmc.run(jax.random.key(seed), kernel, list(start), **options)


def run_mixture(**options):
    prior = js.mixture.Prior(1.0, [3.5, 70.0], 0.01, 4.0, np.diag([0.5, 140.0]))
    options = {"prior": prior, "num_chains": 4, "num_warmup": 100, "num_draws": 1500} | options
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_loop, "SEGMENT_BYTES", MIXTURE_SEGMENT_BYTES)
        return js.mixture.gibbs(cases.key(), js.datasets.faithful(), 2, **options)


def make_shifted_kernel(index):
    """Return a kernel that adds 1 by way of a large constant array, which depends on `index`."""
    shifts = np.arange(5000.0) == index
    return lambda key, state, data: cases.kernel(key, state, data) + jnp.asarray(shifts).sum()


def snapshot_directory(directory):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in directory.rglob("*")
    }


def get_saved_step(directory):
    names = os.listdir(directory) if directory.exists() else []
    matches = (re.fullmatch(r"step_(\d+)", name) for name in names)
    return max((int(match[1]) for match in matches if match), default=-1)


def assert_runs_equal(actual, expected):
    assert_array_equal(actual.draws, expected.draws)
    assert repr(actual.summary()) == repr(expected.summary())


@pytest.fixture(scope="module")
def posterior():
    return run_mixture()


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(_loop, "SEGMENT_BYTES", KERNEL_SEGMENT_BYTES)


@pytest.fixture
def interrupt_run():
    """A function that starts a run, and interrupts it once it has saved `min_step` steps."""
    save = Checkpoint.save

    def interrupt(min_step, run, **options):
        def save_and_interrupt(self, step, *arguments):
            save(self, step, *arguments)
            if step >= min_step:
                raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Checkpoint, "is_due", lambda self: True)
            patch.setattr(Checkpoint, "save", save_and_interrupt)
            with pytest.raises(KeyboardInterrupt):
                run(**options)

    return interrupt


def test_run_resumes_after_repeated_signals(tmp_path, small_segments):
    directory = tmp_path / "run"
    for signal_number, step in [(signal.SIGKILL, 1), (signal.SIGINT, 200), (signal.SIGKILL, 700)]:
        command = [sys.executable, "-c", CHECKPOINTED_SCRIPT, directory]
        with subprocess.Popen(command, cwd=ROOT) as process:
            while get_saved_step(directory) < step and process.poll() is None:
                time.sleep(0.01)
            time.sleep(0.03)
            process.send_signal(signal_number)
        assert process.returncode == -signal_number
        assert step <= get_saved_step(directory) < 4010
    assert_runs_equal(run_kernel(num_draws=4000, checkpoint=directory), run_kernel(num_draws=4000))
    assert [name for name in os.listdir(directory) if re.search("step|tmp", name)] == ["step_4010"]


@pytest.mark.parametrize(
    ("step", "options"), [(200, {"thin": 3}), (200, {"num_stored": 7}), (900, {"target_ess": 3000})]
)
def test_interrupted_run_resumes(tmp_path, small_segments, interrupt_run, step, options):
    expected = run_kernel(**options)
    interrupt_run(step, run_kernel, checkpoint=tmp_path, **options)
    for _ in range(2):
        assert_runs_equal(run_kernel(checkpoint=tmp_path, memory_budget=2**20, **options), expected)


@pytest.mark.parametrize("num_stored", [None, 7])
def test_self_extending_run_resumes_in_any_stage(tmp_path, interrupt_run, monkeypatch, num_stored):
    monkeypatch.setattr(_loop, "SEGMENT_BYTES", 12_000)
    options = {"data": 0.99, "num_stored": num_stored}
    expected = run_kernel(num_draws=None, **options)
    num_warmup = expected.plan.num_warmup
    # In the first stage, at its end, in the last warm-up, and among the last draws.
    for step in 500, 1010, num_warmup // 1.5 + 10, num_warmup + 1:
        interrupt_run(step, run_kernel, num_draws=None, checkpoint=tmp_path, **options)
    assert_runs_equal(run_kernel(num_draws=None, checkpoint=tmp_path, **options), expected)
    with pytest.raises(ValueError, match="omit num_draws"):
        run_kernel(num_draws=1000, checkpoint=tmp_path, **options)


@pytest.mark.parametrize(("name", "num_stored"), [("kernel", None), ("summarized kernel", 7)])
def test_format_1_checkpoint_resumes_at_its_saved_step(tmp_path, monkeypatch, name, num_stored):
    shutil.unpack_archive(ROOT / "tests/data/checkpoints_version_1.zip", tmp_path)
    options = {"checkpoint": tmp_path / name, "num_stored": num_stored}
    with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        run_kernel(seed=1, **options)

    saved_steps, save = [], Checkpoint.save

    def record_and_save(self, step, *arguments):
        saved_steps.append(step)
        save(self, step, *arguments)

    monkeypatch.setattr(Checkpoint, "is_due", lambda self: True)
    monkeypatch.setattr(Checkpoint, "save", record_and_save)
    expected = load_reference("checkpoints_version_1")[name]
    for _ in range(2):  # The second call reads entries of both formats.
        run = run_kernel(**options)
        actual = run.draws[:2] if num_stored is None else run.summary()["mean"]
        assert_allclose(actual, expected, 0, 1e-6)
    assert min(saved_steps) > 200


def test_spline_checkpoint_resumes_and_depends_on_the_data(tmp_path, interrupt_run):
    x, y = js.datasets.motorcycle()

    def run_spline(x=x, y=y, **options):
        with ignore_convergence_warnings():
            return js.spline.gibbs(
                cases.key(), x, y, num_basis=8, num_chains=4, num_draws=30, **options
            )

    interrupt_run(210, run_spline, checkpoint=tmp_path)
    resumed = run_spline(x=list(x), checkpoint=tmp_path)
    assert_array_equal(resumed.draws.coefficients, run_spline().draws.coefficients)
    with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        run_spline(y=y + 1e-9, checkpoint=tmp_path)


def test_mixture_checkpoint_resumes_and_depends_on_the_options(tmp_path, interrupt_run, posterior):
    for step in (1, 200, 700):
        interrupt_run(step, run_mixture, checkpoint=tmp_path)
    jax.tree.map(assert_array_equal, run_mixture(checkpoint=tmp_path).draws, posterior.draws)
    for change in ({"covariance": "tied"}, {"sample_weight": np.full(272, 2)}, {"prior": None}):
        with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
            run_mixture(checkpoint=tmp_path, **change)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"data": 0.6},
        {"start": [1.0]},
        {"num_warmup": 11},
        {"num_draws": 401},
        {"keep": jnp.sin},
        {"kernel": make_shifted_kernel(2500)},
    ],
)
def test_checkpoint_of_another_run_raises_and_is_not_modified(tmp_path, change):
    options = {"kernel": make_shifted_kernel(2501), "checkpoint": tmp_path}
    run_kernel(**options)
    snapshot = snapshot_directory(tmp_path)
    with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        run_kernel(**options | change)
    assert snapshot_directory(tmp_path) == snapshot


@pytest.mark.parametrize(("step", "num_stored"), [(1, None), (200, None), (200, 7)])
def test_checkpoint_of_another_jaxstat_version_resumes_if_its_draws_are_reproduced(
    tmp_path, small_segments, interrupt_run, monkeypatch, step, num_stored
):
    # Different programs with the same result, as two versions of the library may trace.
    old_kernel, new_kernel = make_shifted_kernel(2501), make_shifted_kernel(2500)
    options = {"checkpoint": tmp_path, "num_stored": num_stored}
    with monkeypatch.context() as patch:
        patch.setattr(_checkpoint, "_compute_source_checksum", lambda: "another version")
        interrupt_run(step, run_kernel, kernel=old_kernel, **options)
    with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        run_kernel(seed=1, kernel=new_kernel, **options)
    expected = run_kernel(kernel=new_kernel, num_stored=num_stored)
    assert_runs_equal(run_kernel(kernel=new_kernel, **options), expected)


def test_checkpoint_depends_on_the_results_of_callbacks(tmp_path):
    def make_kernel(shift):
        def kernel(key, state, data):
            state = jax.pure_callback(lambda a: a + shift, state, state, vmap_method="expand_dims")
            return cases.kernel(key, state, data)

        return kernel

    expected = run_kernel(kernel=make_kernel(0), checkpoint=tmp_path)
    assert_runs_equal(run_kernel(kernel=make_kernel(0), checkpoint=tmp_path), expected)
    with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        run_kernel(kernel=make_kernel(100), checkpoint=tmp_path)


def test_checkpoint_depends_on_the_random_number_generator(tmp_path):
    run_kernel(checkpoint=tmp_path)
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        run_kernel(checkpoint=tmp_path)


# After one failed read, Orbax leaves its other reads to the garbage collector.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_corruption_of_any_file_is_detected_or_has_no_effect(tmp_path):
    expected, messages = run_kernel(checkpoint=tmp_path), []
    for path in filter(Path.is_file, sorted(tmp_path.rglob("*"))):
        original = path.read_bytes()
        flipped = bytearray(original)
        flipped[len(original) // 2] ^= 1
        for corrupted in (original[: len(original) // 2], flipped):
            path.write_bytes(corrupted)
            snapshot = snapshot_directory(tmp_path)
            try:
                assert_array_equal(run_kernel(checkpoint=tmp_path).draws, expected.draws)
            except ValueError as error:
                messages.append(str(error))
            assert snapshot_directory(tmp_path) == snapshot
        path.write_bytes(original)
    gc.collect()
    assert len(messages) > 10
    assert all("is corrupt" in message for message in messages)


def test_invalid_checkpoint_path_raises(tmp_path):
    (tmp_path / "notes.txt").write_text("unrelated")
    with pytest.raises(ValueError, match="contains other files"):
        run_kernel(checkpoint=tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        run_kernel(checkpoint=tmp_path / "notes.txt")
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(lambda: run_kernel(checkpoint=tmp_path / "new").draws)()
    assert os.listdir(tmp_path) == ["notes.txt"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream_type", "delay", "is_shown"),
    [(Terminal, -1, True), (Notebook, -1, True), (io.StringIO, -1, False), (Terminal, 1e9, False)],
)
def test_progress_is_shown_for_long_interactive_jobs(monkeypatch, stream_type, delay, is_shown):
    monkeypatch.setattr(scheduler, "PROGRESS_DELAY_SECONDS", delay)
    monkeypatch.setattr(sys, "stderr", stream_type())
    run_kernel()
    js.resample.bootstrap(cases.key(), jnp.mean, np.arange(50.0), memory_budget=2**16)
    text = sys.stderr.getvalue()
    pattern = r"/410 \[.*<.* steps/s.*/2000 \[.*<.* replicates/s"
    assert re.search(pattern, text, re.S) if is_shown else not text


def test_num_draws_doubles_until_the_targets_are_met():
    run = run_kernel(data=0.9, target_ess=1000, target_rhat=1.005)
    num_draws, table = run.draws.shape[1], run.summary()
    assert run.converged
    assert min(table["ess_bulk"], table["ess_tail"]) >= 1000
    assert table["r_hat"] <= 1.005
    # The ESS per draw of this AR(1) process is (1 - 0.9) / (1 + 0.9).
    assert num_draws in (3200, 6400)
    assert_array_equal(run.draws, run_kernel(data=0.9, num_draws=num_draws).draws)


def test_max_draws_stops_a_run_with_a_warning_and_can_be_raised(tmp_path):
    options = {"target_ess": 1e6, "checkpoint": tmp_path}
    with pytest.warns(js.ConvergenceWarning, match="stopped at 1,000 draws"):
        capped = run_kernel(max_draws=1000, **options)
    assert not capped.converged
    expected = run_kernel(num_draws=1600).draws
    for extend in (
        lambda: capped.resume(600),
        lambda: run_kernel(max_draws=1600, **options),
        lambda: run_kernel(max_draws=500, **options),
    ):
        with pytest.warns(js.ConvergenceWarning, match="stopped at 1,600 draws"):
            assert_array_equal(extend().draws, expected)


@pytest.mark.parametrize("num_superchains", [None, 4])
def test_online_summary_covers_all_draws(small_segments, num_superchains):
    options = {"keep": lambda state: 1e4 + state, "num_superchains": num_superchains}
    draws = np.asarray(run_kernel(**options).draws, float)[..., 0]
    summarized = run_kernel(num_stored=4, **options)
    assert_array_equal(summarized.draws[..., 0], draws[:, 99::100])
    table, halves = summarized.summary(), np.concatenate(np.split(draws, 2, 1))
    group_means = draws.reshape(num_superchains or 8, -1).mean(1)
    between, within = halves.mean(1).var(ddof=1), halves.var(1, ddof=1).mean()
    assert_allclose(table["mean"], draws.mean(), 0, 1e-6)
    assert_allclose(table["sd"], draws.std(ddof=1), 1e-6)
    assert_allclose(table["mcse_mean"], group_means.std(ddof=1) / np.sqrt(len(group_means)), 1e-4)
    assert_allclose(table["r_hat"] ** 2, 199 / 200 + between / within, 1e-6)


def test_online_summary_detects_drift():
    with pytest.warns(js.ConvergenceWarning, match="chains disagree"):
        assert not run_kernel(data=1.0, num_stored=1).converged


def test_online_summary_of_a_mixture_is_relabeled(posterior):
    summarized = run_mixture(num_stored=3)
    for column in ("mean", "sd"):
        assert_allclose(summarized.summary()[column], posterior.summary()[column], 1e-4)
    assert_array_equal(summarized.draws.means, posterior.draws.means[:, 499::500])


def test_summary_and_predictions_are_independent_of_memory_budget(posterior):
    actual, x = run_mixture(memory_budget=2**17), js.datasets.faithful()
    assert repr(actual.summary()) == repr(posterior.summary())
    assert_allclose(actual.log_prob(x), posterior.log_prob(x), 1e-5)


def test_run_that_exceeds_device_memory_raises():
    with pytest.raises(ValueError, match=r"[\d,.]+ GiB.*thin.*num_stored"):
        run_mixture(num_chains=10**6, num_draws=10**6)
    with pytest.raises(ValueError, match=r"states of 10,000,000 chains.* GiB"):
        run_kernel(start=np.zeros(10**5), keep=lambda s: s[0], num_chains=10**7, num_draws=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_draws": 10}, "omit num_draws, or pass target_ess or target_rhat"),
        ({"target_rhat": 1}, "must be above 1"),
        ({"target_ess": 10, "num_stored": 2}, "use thin"),
        ({"num_stored": 401}, "at most num_draws"),
    ],
)
def test_invalid_stopping_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        run_kernel(**options)
