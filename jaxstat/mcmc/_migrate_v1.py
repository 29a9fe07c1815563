"""The types of `mcmc` in format 1, and their migration to the current schema."""

import math

import jax
import numpy as np

from jaxstat._core.serialization.migrate_v1 import Migration, migrate_budget
from jaxstat._core.serialization.schema import Fields, find_record_type
from jaxstat._core.user_code.callables import StaticValue
from jaxstat.mcmc._convergence import ConvergenceReport


def migrate_run(fields: dict) -> Fields:
    """Convert the fields of `Run` or of a subclass, and leave a subclass's other fields unchanged.

    The saved convergence result is retained. It has an ESS only if the run had a target.
    """
    fields = dict(fields)
    max_rhat, rhat_limit = fields.pop("max_rhat"), fields.pop("rhat_limit")
    min_ess, ess_limit = fields.pop("min_ess"), fields["plan"].target_ess or 0
    shape, dtype = max_rhat.shape, max_rhat.dtype
    min_ess = np.full(shape, np.nan, dtype) if min_ess is None else np.asarray(min_ess)
    report = ConvergenceReport(
        converged=np.asarray(np.less_equal(max_rhat, rhat_limit) & ~(min_ess < ess_limit)),
        max_rhat=max_rhat,
        rhat_limit=rhat_limit,
        min_ess=min_ess,
        ess_limit=np.full(shape, ess_limit, dtype),
        is_finite=np.asarray(~np.isnan(max_rhat)),
        worst_scalars=np.zeros((*shape, 2), np.int32),
        is_stuck=np.zeros((*shape, 0), bool),
        outlying_scalars=np.full((*shape, fields["plan"].num_chains), -1, np.int32),
    )
    fields["online_moments"], fields["sampler_state"] = fields.pop("running"), fields.pop("chains")
    return fields | {"convergence": jax.device_put(report)}


def _migrate_transition(fields: dict) -> Fields:
    """Format 1 stored users' functions without a `StaticValue`."""
    functions = {
        name: StaticValue(function) if function and find_record_type(function) is None else function
        for name, function in fields.items()
    }
    return functions | {"bytes_per_chain": None}


def _migrate_config(fields: dict) -> Fields:
    return fields | {"executor": migrate_budget(fields["executor"]), "fixed": ()}


def _migrate_online_moments(fields: dict) -> Fields:
    """Format 1 shows only in which half of a chain a value was first non-finite."""
    means = fields["means"]
    is_finite = np.isfinite(means).reshape(*means.shape[:2], -1).all(2)
    return fields | {"num_finite": fields["counts"] @ np.cumprod(is_finite, 0)}


def _migrate_cross_check(fields: dict) -> Fields:
    return fields | {"detectable_shift": math.nan, "discrepancy": ""}


MIGRATIONS = {
    "mcmc.Run": Migration("mcmc.run", convert=migrate_run),
    "mcmc.Independent": Migration(
        "mcmc.independent_transition", {"batch_size": None}, _migrate_transition
    ),
    "mcmc.Chains": Migration("mcmc.sampler_state", {"states": "chain_states"}),
    "mcmc.Plan": Migration(
        "mcmc.sampling_config",
        {"budget": "executor", "team": None, "columns": "column_names"},
        _migrate_config,
    ),
    "mcmc.Running": Migration(
        "mcmc.online_moments", {"squares": "sums_of_squares"}, _migrate_online_moments
    ),
    "mcmc.CrossCheck": Migration(
        "mcmc.cross_check",
        {"deviations": "standard_deviations", "doubt": "inconclusive_reason"},
        _migrate_cross_check,
    ),
}
