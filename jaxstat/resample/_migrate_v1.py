"""The types of `resample` in format 1, and their migration to the current schema."""

from jaxstat._core.serialization.migrate_v1 import Migration

MIGRATIONS = {
    "resample.BootstrapResult": Migration("resample.bootstrap_result"),
    "resample.Bootstrap": Migration("resample.bootstrap"),
    "resample.Bayesian": Migration("resample.bayesian"),
    "resample.Subsample": Migration("resample.subsample"),
    "resample.Stratified": Migration("resample.stratified"),
    "resample.Grouped": Migration("resample.grouped"),
    "resample.Block": Migration("resample.block"),
    "resample.Spans": Migration(
        "resample.event_intervals",
        {
            "first": "first_cells",
            "last": "last_cells",
            "edges": "cell_edges",
            "sizes": "cell_lengths",
        },
    ),
    "resample.LeaveOneOut": Migration("resample.leave_one_out"),
    "resample.KFold": Migration("resample.kfold"),
    "resample.GroupFold": Migration("resample.group_fold", {"tested_in": "test_folds"}),
    "resample.TimeFold": Migration("resample.time_fold"),
    "resample.PurgedFold": Migration(
        "resample.purged_fold",
        {
            "tested_in": "test_folds",
            "clear_from": "first_later_folds",
            "place": "start_ranks",
            "reach": "embargo_end_ranks",
        },
    ),
    "resample.Sequential": Migration(
        "resample.sequential",
        {"spans": "intervals", "by_time": "time_order", "overlap": "typical_concurrency"},
    ),
}
