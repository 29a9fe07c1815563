"""The tags and fields with which the types of `resample` are saved."""

from jaxstat._core.serialization.schema import RecordType
from jaxstat.resample._event_intervals import EventIntervals
from jaxstat.resample._folds import GroupFold, KFold, LeaveOneOut, PurgedFold, TimeFold
from jaxstat.resample._result import BootstrapResult
from jaxstat.resample._schemes import Bayesian, Block, Bootstrap, Grouped, Stratified, Subsample
from jaxstat.resample._sequential import Sequential

RECORD_TYPES = (
    RecordType(
        "resample.bootstrap_result",
        BootstrapResult,
        (
            "estimate",
            "replicates",
            "standard_error",
            "bias",
            "num_failed",
            "acceleration",
            "variance_ratio",
        ),
    ),
    RecordType("resample.bootstrap", Bootstrap),
    RecordType("resample.bayesian", Bayesian),
    RecordType("resample.subsample", Subsample, ("fraction",)),
    RecordType("resample.stratified", Stratified, ("codes", "order", "bounds")),
    RecordType("resample.grouped", Grouped, ("codes", "order", "bounds", "group_size")),
    RecordType("resample.block", Block, ("length",)),
    RecordType(
        "resample.event_intervals",
        EventIntervals,
        ("first_cells", "last_cells", "cell_edges", "cell_lengths", "num_cells"),
    ),
    RecordType("resample.leave_one_out", LeaveOneOut),
    RecordType("resample.kfold", KFold, ("num_folds", "shuffle", "seed")),
    RecordType("resample.group_fold", GroupFold, ("num_folds", "test_folds")),
    RecordType("resample.time_fold", TimeFold, ("num_folds", "gap")),
    RecordType(
        "resample.purged_fold",
        PurgedFold,
        ("num_folds", "test_folds", "first_later_folds", "start_ranks", "embargo_end_ranks"),
    ),
    RecordType(
        "resample.sequential",
        Sequential,
        (
            "fraction",
            "intervals",
            "time_order",
            "num_draws",
            "num_proposals",
            "typical_concurrency",
        ),
    ),
)
