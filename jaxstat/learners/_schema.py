"""The tags and fields with which the types of `learners` are saved."""

from jaxstat._core.serialization.schema import RecordType
from jaxstat.learners._column_selector import Columns, ColumnsModel
from jaxstat.learners._gradient_descent import Gradient, TrainedModel
from jaxstat.learners._learner import Features
from jaxstat.learners._linear import Linear, LinearFeatures, LinearModel
from jaxstat.learners._logistic import Logistic, LogisticFeatures, LogisticModel
from jaxstat.learners._predictor import Predictor
from jaxstat.learners._spline import Spline, SplineFeatures, SplineModel
from jaxstat.learners._target_encoding import TargetEncoding
from jaxstat.learners._tree import TreeClassifier, TreeFeatures, TreeRegressor
from jaxstat.learners._tree_model import Tree
from jaxstat.learners._tree_nodes import SortedColumns
from jaxstat.learners._user_learner import UserLearnerAdapter, UserPredictorAdapter
from jaxstat.learners._whitening import Whitening

PREDICTOR_FIELDS = (
    "model",
    "origin",
    "target_scale",
    "converged",
    "encoding",
    "num_columns",
    "allows_nan",
)
TREE_OPTIONS = ("max_depth", "min_samples_leaf", "max_features", "missing")

RECORD_TYPES = (
    RecordType(
        "learners.target_encoding",
        TargetEncoding,
        ("labels", "dtype", "num_outputs", "is_single_response"),
    ),
    RecordType("learners.predictor", Predictor, PREDICTOR_FIELDS),
    RecordType(
        "learners.features",
        Features,
        ("value", "weights", "shape", "learner_type", "column_names", "requires_float64"),
    ),
    RecordType("learners.user_learner", UserLearnerAdapter, ("learner", "classifies")),
    RecordType("learners.user_predictor", UserPredictorAdapter, ("predictor", "classifies")),
    RecordType("learners.columns", Columns, ("learner", "columns")),
    RecordType("learners.columns_model", ColumnsModel, ("model", "columns")),
    RecordType(
        "learners.gradient",
        Gradient,
        ("init", "apply", "loss", "optimizer", "num_steps", "batch_size", "classifies"),
    ),
    RecordType("learners.trained_model", TrainedModel, ("parameters", "apply", "classifies")),
    RecordType(
        "learners.whitening",
        Whitening,
        ("center", "transform", "is_retained", "penalty_transform", "total_weight"),
    ),
    RecordType("learners.linear", Linear, ("ridge",)),
    RecordType("learners.linear_features", LinearFeatures, ("rows", "whitening", "center")),
    RecordType("learners.linear_model", LinearModel, ("center", "offsets", "slopes")),
    RecordType("learners.logistic", Logistic, ("ridge",)),
    RecordType(
        "learners.logistic_features",
        LogisticFeatures,
        ("rows", "whitening", "design", "sqrt_penalty"),
    ),
    RecordType(
        "learners.logistic_model", LogisticModel, ("center", "offsets", "slopes", "converged")
    ),
    RecordType("learners.spline", Spline, ("num_basis", "tau", "noise_variance")),
    RecordType("learners.spline_features", SplineFeatures, ("x", "origin")),
    RecordType(
        "learners.spline_model",
        SplineModel,
        ("origin", "bases", "offsets", "coefficients", "converged"),
    ),
    RecordType("learners.tree_regressor", TreeRegressor, TREE_OPTIONS),
    RecordType("learners.tree_classifier", TreeClassifier, TREE_OPTIONS),
    RecordType(
        "learners.sorted_columns", SortedColumns, ("is_missing", "sort_keys", "sorted_rows")
    ),
    RecordType("learners.tree_features", TreeFeatures, ("origin", "x", "columns")),
    RecordType(
        "learners.tree",
        Tree,
        (
            "origin",
            "split_columns",
            "thresholds",
            "node_splits",
            "leaf_values",
            "importances",
            "depth",
        ),
    ),
)
