"""Write the reference files of the current format version. Those of earlier versions stay."""

import json

import jax

import jaxstat as js
from jaxstat._core.serialization.schema import FORMAT_VERSION
from tests.serialization import reference_values, supplementary_values
from tests.serialization.supplementary_values import DATA_DIRECTORY
from tests.support import ignore_convergence_warnings

jax.config.update("jax_num_cpu_devices", 2)
for module, prefix in (reference_values, "version"), (supplementary_values, "supplement_version"):
    path = DATA_DIRECTORY / f"{prefix}_{FORMAT_VERSION}.npz"
    with ignore_convergence_warnings():
        values = module.make_values()
    js.save(path, values)
    path.with_suffix(".json").write_text(json.dumps(module.compute_outputs(values)) + "\n")
