"""Sample one posterior from rows sharded over many processes. It also runs in one process."""

import os

import jax
import numpy as np

import jaxstat as js

if "SLURM_STEP_ID" in os.environ:
    jax.distributed.initialize()

# Each process loads only its local rows, and its devices divide the chains.
mesh_shape = jax.process_count(), jax.local_device_count()
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), mesh_shape), ("row", "chain"))
local_rows = js.datasets.faithful()[jax.process_index() :: jax.process_count()]

# Every process uses the same key. A requeued job resumes from the checkpoint.
posterior = js.mixture.gibbs(
    jax.random.key(0), local_rows, 2, mesh=mesh, checkpoint="cluster-run", target_ess=20_000
)
if jax.process_index() == 0:
    print(posterior.summary("weights"))
    js.save("cluster.npz", posterior)
