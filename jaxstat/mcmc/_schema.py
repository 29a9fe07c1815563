"""The tags and fields with which the types of `mcmc` are saved."""

from jaxstat._core.serialization.schema import RecordType
from jaxstat.mcmc._config import SamplingConfig
from jaxstat.mcmc._convergence import ConvergenceReport
from jaxstat.mcmc._cross_check_result import CrossCheck
from jaxstat.mcmc._online_moments import OnlineMoments
from jaxstat.mcmc._result import Run
from jaxstat.mcmc._state import SamplerState
from jaxstat.mcmc._transition import IndependentTransition

RUN_FIELDS = "draws", "convergence", "online_moments", "sampler_state", "plan"
"""The fields that every subclass of `Run` stores."""

RECORD_TYPES = (
    RecordType("mcmc.run", Run, RUN_FIELDS),
    RecordType(
        "mcmc.independent_transition",
        IndependentTransition,
        ("kernel", "keeper", "bytes_per_chain"),
        attributes={"keeper": "record_fn"},
    ),
    RecordType(
        "mcmc.sampler_state",
        SamplerState,
        ("keys", "chain_states", "data", "num_steps", "transition"),
    ),
    RecordType(
        "mcmc.sampling_config",
        SamplingConfig,
        (
            "num_chains",
            "num_superchains",
            "num_warmup",
            "num_draws",
            "thin",
            "executor",
            "num_stored",
            "target_ess",
            "target_rhat",
            "max_draws",
            "column_names",
            "fixed",
        ),
    ),
    RecordType(
        "mcmc.convergence_report",
        ConvergenceReport,
        (
            "converged",
            "max_rhat",
            "rhat_limit",
            "min_ess",
            "ess_limit",
            "is_finite",
            "worst_scalars",
            "is_stuck",
            "outlying_scalars",
        ),
    ),
    RecordType(
        "mcmc.online_moments", OnlineMoments, ("counts", "means", "sums_of_squares", "num_finite")
    ),
    RecordType(
        "mcmc.cross_check",
        CrossCheck,
        (
            "means",
            "standard_deviations",
            "scores",
            "limit",
            "detectable_shift",
            "num_divergent",
            "names",
            "inconclusive_reason",
            "discrepancy",
            "note",
        ),
    ),
)
