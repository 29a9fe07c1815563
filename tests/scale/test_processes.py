"""Results of two processes that share a mesh, which `two_processes.py` computes."""

import socket
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxstat as js
from tests import support
from tests.scale import cases
from tests.scale.two_processes import SPLIT_INDEX, make_even_rows


@pytest.fixture(scope="module")
def process_results(tmp_path_factory):
    """The results of each of two processes that communicate on the loopback interface."""
    output_directory = tmp_path_factory.mktemp("processes")
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
    command = [sys.executable, "-m", "tests.scale.two_processes"]
    processes = [
        subprocess.Popen(
            [*command, index, str(port), output_directory], cwd=Path(__file__).parents[2]
        )
        for index in "01"
    ]
    try:
        assert [process.wait(560) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [js.load(output_directory / f"results{index}") for index in "01"]


@pytest.mark.parametrize("name", ["local rows", "replicated rows", "global array"])
def test_em_uses_each_row_once(process_results, name):
    for results in process_results:
        cases.assert_em_matches_reference(results[name], make_even_rows(), cases.make_start(0))


def test_em_allows_a_process_with_only_zero_weights(process_results):
    _, used_rows = np.split(make_even_rows(), 2)
    for results in process_results:
        fit = results["zero weights in process 0"]
        cases.assert_em_matches_reference(fit, used_rows, cases.make_start(0))


def test_em_streams_files_of_different_lengths(process_results):
    for results in process_results:
        fit = results["mapped"]
        cases.assert_em_matches_reference(fit, cases.make_clusters(), cases.make_start())


def test_spline_uses_the_rows_of_both_processes(process_results):
    for results in process_results:
        cases.assert_spline_matches_reference(results["spline"], *cases.make_curve())


def test_gibbs_draws_match_one_device(process_results):
    x, (primary, secondary) = cases.make_clusters(), process_results
    options = {"prior": cases.make_prior(), "start": cases.make_start(), **cases.SHORT_RUN}
    with support.ignore_convergence_warnings():
        expected = js.mixture.gibbs(cases.key(), x, 2, **options)
    for results in process_results:
        draws = results["gibbs"].draws
        cases.assert_parameters_close(draws, support.get_parameters(expected.draws), atol=3e-3)
        assert np.median(np.abs(draws.means - expected.draws.means)) < 1e-5
        assert_array_equal(results["resumed"].draws.means, primary["gibbs"].draws.means)
    assert_allclose(secondary["log_prob"], expected.log_prob(x[SPLIT_INDEX:][:3]), 1e-4)
    assert not secondary["has observed data"]
    with pytest.raises(ValueError, match="several processes"):
        primary["gibbs"].resume(10)


def test_bootstrap_matches_one_device(process_results):
    _, y = cases.make_curve()
    expected = js.resample.bootstrap(cases.key(), jnp.std, y[:201])
    assert_allclose(process_results[1]["bootstrap"].replicates, expected.replicates, 1e-6)


def test_error_in_one_process_is_raised_in_both(process_results):
    primary, secondary = process_results
    assert secondary["invalid rows"].startswith("x[0, 0] is inf")
    assert primary["invalid rows"] == "In process 1: " + secondary["invalid rows"]


@pytest.mark.parametrize("name", ["keys", "kernels", "options", "columns"])
def test_processes_with_different_input_raise(process_results, name):
    for results in process_results:
        assert "Every process must" in results[f"different {name}"]
