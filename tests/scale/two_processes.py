"""One of two processes with two devices each. Arguments: process_index port output_directory."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.sharding import NamedSharding, PartitionSpec

import jaxstat as js
from tests.scale import cases
from tests.support import ignore_convergence_warnings

# The number of rows in process 0, where the two processes have different numbers.
SPLIT_INDEX = 5800


def make_even_rows():
    """Return rows that divide evenly. The second half contains both clusters."""
    return np.float32(cases.make_clusters()[:0:-1] - cases.OFFSET)


def get_error_message(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except ValueError as error:
        return str(error)


def fit_even_rows(process_index, mesh):
    """Fit the same rows in four input forms, which share one compiled program."""
    all_rows = make_even_rows()
    local_rows = np.split(all_rows, 2)[process_index]
    sharding = NamedSharding(mesh, PartitionSpec("row"))
    local_weights = np.ones(len(local_rows))
    inputs = {
        "local rows": (local_rows, local_weights),
        "replicated rows": (all_rows, np.ones(len(all_rows))),
        "global array": (
            jax.make_array_from_process_local_data(sharding, local_rows),
            local_weights,
        ),
        "zero weights in process 0": (local_rows, process_index * local_weights),
    }
    return {
        name: js.mixture.em(x, cases.make_start(offset=0), sample_weight=weights, mesh=mesh)
        for name, (x, weights) in inputs.items()
    }


def sample_posterior(process_index, x, mesh, checkpoint):
    options = {"prior": cases.make_prior(), "start": cases.make_start(), **cases.SHORT_RUN}
    with ignore_convergence_warnings():
        results = {
            name: js.mixture.gibbs(cases.key(), x, 2, mesh=mesh, checkpoint=checkpoint, **options)
            for name in ("gibbs", "resumed")
        }
    if process_index == 1:  # One process can use the result without the other.
        results["log_prob"] = results["gibbs"].log_prob(x[:3])
        results["has observed data"] = "observed_data" in results["gibbs"].to_arviz()
    return results


def collect_errors(process_index, x, mesh, chain_mesh):
    """Make calls in which one process has invalid input, or the two have different input."""

    def get_em_error(x):
        return get_error_message(js.mixture.em, x, cases.make_start(), mesh=mesh)

    def get_run_error(seed=0, kernel=cases.kernel, thin=1):
        arguments = jax.random.key(seed), kernel, [0.0]
        return get_error_message(js.mcmc.run, *arguments, data=0.5, thin=thin, mesh=chain_mesh)

    return {
        "invalid rows": get_em_error(np.where(process_index, np.inf, x)),
        "different columns": get_em_error(
            pd.DataFrame(x, columns=["b", "a"] if process_index else ["a", "b"])
        ),
        "different keys": get_run_error(seed=process_index),
        "different kernels": get_run_error(kernel=lambda key, state, _: state + process_index),
        "different options": get_run_error(thin=1 + process_index),
    }


def main(process_index, port, output_directory):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        process_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh, chain_mesh = jax.make_mesh((2, 2), ("row", "chain")), jax.make_mesh((4,), ("chain",))
    local_slice = np.s_[SPLIT_INDEX:] if process_index else np.s_[:SPLIT_INDEX]
    x, (times, y) = cases.make_clusters()[local_slice], cases.make_curve()
    mapped = cases.save_and_memory_map(output_directory / f"x{process_index}.npy", x)
    results = {
        **fit_even_rows(process_index, mesh),
        "mapped": js.mixture.em(mapped, cases.make_start(), mesh=mesh, memory_budget=10_000),
        "spline": js.spline.fit(times[local_slice], y[local_slice], mesh=mesh),
        **sample_posterior(process_index, x, mesh, output_directory / "checkpoint"),
        "bootstrap": js.resample.bootstrap(cases.key(), jnp.std, y[:201], mesh=chain_mesh),
        **collect_errors(process_index, x, mesh, chain_mesh),
    }
    js.save(output_directory / f"results{process_index}", results)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
