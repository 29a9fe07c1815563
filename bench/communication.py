"""Count the bytes that devices exchange in a sharded Gibbs run: `python -m bench.communication`."""

import re

import jax

import jaxstat as js
from bench.gpu_program.hlo import count_bytes
from bench.synthetic_data import make_clusters
from jaxstat.mcmc._device_loop import fill_segment
from jaxstat.mcmc._state import SamplerState, allocate_segment

COLLECTIVE = re.compile(
    r'= (?P<shape>.*) all-(?:reduce|gather)(?:-start)?\(.*op_name="(?P<scope>.*?)"'
)


def count_collective_bytes(posterior: js.mixture.Posterior) -> dict[str, int]:
    """Return the bytes that one device receives per "sweep", per "jump" and per "chunk".

    Each collective in the compiled loop counts once, so a device's chains must fit in one batch.
    """
    executor = posterior.plan.executor

    @jax.jit
    def run_chunk(state: SamplerState) -> object:
        arguments = allocate_segment(state, 1), state, 0, 10**6, 1
        return executor.mesh.run_donating(
            fill_segment, *arguments, executor=executor, max_chunk_length=1
        )

    hlo = run_chunk.lower(executor.mesh.replicate(posterior.sampler_state)).compile().as_text()
    num_bytes = dict.fromkeys(("sweep", "jump", "chunk"), 0)
    for collective in COLLECTIVE.finditer(hlo):
        scope = collective["scope"]
        region = "jump" if "/cond/" in scope else "sweep" if "/while/" in scope else "chunk"
        num_bytes[region] += count_bytes(collective["shape"])
    return num_bytes


def main() -> None:
    """Print a table for eight devices, which are virtual unless there are eight GPUs."""
    jax.config.update("jax_num_cpu_devices", 8)
    devices = jax.devices() if jax.device_count() == 8 else jax.devices("cpu")
    print("| Rows | Sharded axis | Bytes per sweep | Bytes per chunk |\n|---|---|---|---|")
    for num_rows, axis in [(10**4, "row"), (10**6, "row"), (10**4, "chain")]:
        x, _ = make_clusters(num_rows, 8, 8)
        mesh = jax.make_mesh((8,), (axis,), devices=devices)
        posterior = js.mixture.gibbs(
            jax.random.key(0), x, 8, num_chains=16, num_warmup=0, num_draws=4, mesh=mesh
        )
        num_bytes = count_collective_bytes(posterior)
        print(f"| {num_rows:,} | {axis} | {num_bytes['sweep']} | {num_bytes['chunk']} |")


if __name__ == "__main__":
    main()
