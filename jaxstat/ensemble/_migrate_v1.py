"""The types of `ensemble` in format 1, and their migration to the current schema."""

import jax
import numpy as np
from jax import Array

from jaxstat._core.execution import map_items
from jaxstat._core.serialization.migrate_v1 import Migration, migrate_budget
from jaxstat._core.serialization.schema import Fields
from jaxstat.learners._migrate_v1 import LINEAR_MODEL_RENAMES, PREDICTOR_RENAMES
from jaxstat.resample import Scheme


def _migrate_members(fields: dict) -> Fields:
    """Format 1 stored only a key, so draw its resamples again under JAX's default settings."""
    key_data, key_type = fields.pop("key"), fields.pop("key_type")
    executor = fields["executor"] = migrate_budget(fields.pop("budget"))
    shared_values = fields["shared_values"].items()
    fields["shared_values"] = {LINEAR_MODEL_RENAMES.get(name, name): v for name, v in shared_values}
    if "rbg" in key_type:  # These draws depended on the batch size, which was not stored.
        return fields | {"counts": None, "copies": None}

    def sample_resamples(
        key_data: Array, scheme: Scheme, weights: Array | None
    ) -> tuple[Array, Array | None]:
        copies = None if weights is None else scheme._count_copies(weights)

        def sample_counts(member: Array) -> Array:
            key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl=key_type), member)
            return scheme._sample_counts(key, fields["num_rows"], copies)

        counts = map_items(sample_counts, fields["num_members"], executor, description="resamples")
        return counts, copies

    for _ in key_data.shape[:-1]:
        sample_resamples = jax.vmap(sample_resamples)
    is_float64 = fields["probe_rows"].high.dtype == np.float64
    with jax.threefry_partitionable(True), jax.enable_x64(is_float64):
        counts, copies = jax.jit(sample_resamples)(key_data, fields["scheme"], fields["weights"])
    return fields | {"counts": counts, "copies": copies}


MIGRATIONS = {
    "ensemble.Average": Migration("ensemble.average"),
    "ensemble.OutOfBag": Migration("ensemble.out_of_bag", PREDICTOR_RENAMES),
    "ensemble.CrossValidation": Migration("ensemble.cross_validation", PREDICTOR_RENAMES),
    "ensemble.Members": Migration(
        "ensemble.bag_members",
        {"shared": "shared_values", "probes": "probe_rows", "count": "num_members"},
        _migrate_members,
    ),
    "ensemble.Diversity": Migration("ensemble.diversity"),
    "ensemble.Bag": Migration("ensemble.bag", PREDICTOR_RENAMES),
    "ensemble.Bagged": Migration("ensemble.bagged"),
    "ensemble.Decomposition": Migration("ensemble.decomposition"),
    "ensemble.Blend": Migration("ensemble.weighted_ensemble"),
    "ensemble.Stack": Migration(
        "ensemble.stack",
        PREDICTOR_RENAMES | {"outputs": "held_out_outputs", "leeway": "weight_scale"},
        lambda fields: fields | {"brier_scores": None},
    ),
    "ensemble.Subsets": Migration(
        "ensemble.subsets", PREDICTOR_RENAMES | {"factor": "covariance_factor"}
    ),
}
