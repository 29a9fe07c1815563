"""The types of `mixture` in format 1, and their migration to the current schema."""

from jaxstat._core.execution import RowPartition
from jaxstat._core.serialization.migrate_v1 import Migration
from jaxstat.mcmc._migrate_v1 import migrate_run

DATASET_RENAMES = {
    "seen": "observed_mask",
    "order": "original_indices",
    "total": "total_weight",
    "size": "effective_num_rows",
    "middle": "median",
    "spread": "iqr",
    "reach": "max_abs_deviation",
    "grain": "min_std",
    "ridge": "ridge_std",
    "constant": "is_constant",
    "dependent": "is_dependent",
    "finite": "is_finite",
    "whole": "has_integer_weights",
    "named": "labeled_components",
    "most_missing": "max_missing_per_row",
    "rounding": "input_epsilon",
    "gap": None,
    "platform": None,
}


def _convert_dataset(fields: dict) -> dict[str, object]:
    tables = fields.pop("rows"), fields.pop("labels"), fields.pop("observed_mask")
    in_memory = RowPartition(tables, fields.pop("original_indices"), fields.pop("weights"))
    source = fields.pop("parts") or in_memory
    # Only a sampler's dataset is saved, and samplers do not read `grid_step`.
    return fields | {"source": source, "grid_step": None}


MIGRATIONS = {
    "mixture.GaussianMixture": Migration(
        "mixture.gaussian_mixture", {"centres": "locations", "factors": "cholesky_factors"}
    ),
    "mixture.Statistics": Migration(
        "mixture.statistics",
        {"first": "first_moment", "second": "second_moment", "frame": "transform"},
    ),
    "mixture.Conditional": Migration(
        "mixture.conditional", {"centres": "locations", "root": "scale_cholesky"}
    ),
    "mixture.Data": Migration("mixture.dataset", DATASET_RENAMES, convert=_convert_dataset),
    "mixture.Fixed": Migration("mixture.fixed_parameters"),
    "mixture.Prior": Migration("mixture.prior", {"centre": "location", "root": "scale_cholesky"}),
    "mixture.Fit": Migration("mixture.fit", convert=lambda fields: {**fields, "checksum": None}),
    "mixture.Target": Migration(
        "mixture.posterior_target",
        {"data": "dataset", "spelled_prior": "broadcast_prior", "held": "fixed"},
        convert=lambda fields: fields | {"redundancy": None},
    ),
    "mixture.Posterior": Migration("mixture.posterior", convert=migrate_run),
    "mixture._States": Migration(
        "mixture.gibbs_state", {"pool": "proposal_pool", "far_jumps": "mode_change_excess"}
    ),
    "mixture._Sweeps": Migration("mixture.gibbs_transition", {"budget": None}),
    "mixture.Evidence": Migration(
        "mixture.evidence",
        {"total": "double_word_value"},
        convert=lambda fields: fields | {"checksum": None},
    ),
    "mixture.Selection": Migration("mixture.selection", {"averaged": "averaged_density"}),
    "mixture.Unconstrained": Migration("mixture.unconstrained", {"shapes": "log_cholesky_factors"}),
}
