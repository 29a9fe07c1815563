"""The tags and fields with which the types of `ensemble` are saved."""

from jaxstat._core.serialization.schema import RecordType
from jaxstat.ensemble._bag_members import BagMembers
from jaxstat.ensemble._bag_result import Bag, Diversity
from jaxstat.ensemble._bagging import Bagged
from jaxstat.ensemble._bias_variance import Decomposition
from jaxstat.ensemble._held_out import CrossValidation, OutOfBag
from jaxstat.ensemble._model_averaging import Average
from jaxstat.ensemble._stack_result import Stack, WeightedEnsemble
from jaxstat.ensemble._subset_result import Subsets
from jaxstat.learners._schema import PREDICTOR_FIELDS

HELD_OUT_FIELDS = "error", "outputs", "target_scale", "encoding"

RECORD_TYPES = (
    RecordType("ensemble.average", Average, ("models", "log_weights", "features", "names")),
    RecordType("ensemble.out_of_bag", OutOfBag, (*HELD_OUT_FIELDS, "num_members")),
    RecordType(
        "ensemble.cross_validation", CrossValidation, (*HELD_OUT_FIELDS, "fold_errors", "converged")
    ),
    RecordType(
        "ensemble.bag_members",
        BagMembers,
        (
            "models",
            "shared_values",
            "counts",
            "copies",
            "scheme",
            "weights",
            "probe_rows",
            "converged",
            "num_members",
            "num_rows",
            "executor",
        ),
    ),
    RecordType("ensemble.diversity", Diversity, ("variance", "correlation")),
    RecordType("ensemble.bag", Bag, PREDICTOR_FIELDS),
    RecordType("ensemble.bagged", Bagged, ("learner", "num_resamples", "scheme", "memory_budget")),
    RecordType(
        "ensemble.decomposition",
        Decomposition,
        ("error", "variance", "bias_and_noise", "bias_squared", "noise"),
    ),
    RecordType("ensemble.weighted_ensemble", WeightedEnsemble, ("members", "weights", "slack")),
    RecordType(
        "ensemble.stack",
        Stack,
        (
            *PREDICTOR_FIELDS,
            "error",
            "member_errors",
            "brier_scores",
            "held_out_outputs",
            "weight_scale",
            "folds",
            "member_names",
        ),
    ),
    RecordType(
        "ensemble.subsets",
        Subsets,
        (
            *PREDICTOR_FIELDS,
            "inclusion",
            "inclusion_error",
            "coefficient_std",
            "noise_std",
            "top_models",
            "top_probabilities",
            "covariance_factor",
        ),
    ),
)
