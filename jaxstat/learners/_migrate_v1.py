"""The types of `learners` in format 1, and their migration to the current schema."""

from types import SimpleNamespace

import jax.numpy as jnp
from jaxtyping import PyTree

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.serialization.migrate_v1 import Migration
from jaxstat._core.serialization.schema import Fields
from jaxstat.learners._linear import LinearFeatures
from jaxstat.learners._logistic import LogisticFeatures
from jaxstat.learners._spline import SplineFeatures
from jaxstat.learners._tree import TreeFeatures
from jaxstat.learners._tree_nodes import SortedColumns
from jaxstat.learners._whitening import Whitening

PREDICTOR_RENAMES = {"spread": "target_scale", "coding": "encoding", "takes_nan": "allows_nan"}
LINEAR_MODEL_RENAMES = {"centre": "center", "levels": "offsets"}


class _DeferredMigration(Migration):
    """Leaves the fields in a namespace, which the migration of the enclosing value converts."""

    def apply(self, fields: Fields) -> object:
        return SimpleNamespace(**fields)


def _migrate_features(fields: Fields) -> Fields:
    return fields | {"value": _migrate_prepared(fields["value"]), "requires_float64": False}


def _migrate_prepared(value: PyTree) -> PyTree:
    """Convert the plain tuple that a learner prepared, which only its contents identify."""
    match value:
        case (rows, Whitening() as whitening, center):
            return LinearFeatures(rows, whitening, center)
        case (rows, Whitening() as whitening, design, sqrt_penalty):
            return LogisticFeatures(rows, whitening, design, sqrt_penalty)
        case (origin, SimpleNamespace(values=values, keys=keys, order=order)):
            columns = SortedColumns(jnp.isnan(values), keys, order)
            return TreeFeatures(origin, values[..., :-1], columns)
        case (x, DoubleWord() as origin) if origin.high.ndim < getattr(x, "ndim", 0):
            return SplineFeatures(x, origin)
        case (inner_value, DoubleWord() as rows):  # `ensemble.Bagged`.
            return _migrate_prepared(inner_value), rows
    return value


MIGRATIONS = {
    "learners.Coding": Migration(
        "learners.target_encoding", {"one_response": "is_single_response"}
    ),
    "learners.Predictor": Migration("learners.predictor", PREDICTOR_RENAMES),
    "learners.Features": Migration(
        "learners.features", {"maker": "learner_type", "names": "column_names"}, _migrate_features
    ),
    "learners.Own": Migration("learners.user_learner"),
    "learners.OwnModel": Migration("learners.user_predictor"),
    "learners.Columns": Migration("learners.columns"),
    "learners.ColumnsModel": Migration("learners.columns_model"),
    "learners.Gradient": Migration("learners.gradient"),
    "learners.TrainedModel": Migration("learners.trained_model"),
    # Format 1 had no relative penalty, so the penalty applied to the columns' own coefficients.
    "learners.Whitening": Migration(
        "learners.whitening",
        {"centre": "center", "kept": "is_retained", "total": "total_weight"},
        lambda fields: fields | {"penalty_transform": fields["transform"]},
    ),
    "learners.Linear": Migration("learners.linear"),
    "learners.LinearModel": Migration("learners.linear_model", LINEAR_MODEL_RENAMES),
    "learners.Logistic": Migration("learners.logistic"),
    "learners.LogisticModel": Migration("learners.logistic_model", LINEAR_MODEL_RENAMES),
    "learners.Spline": Migration("learners.spline"),
    "learners.SplineModel": Migration("learners.spline_model", {"levels": "offsets"}),
    "learners.TreeRegressor": Migration("learners.tree_regressor"),
    "learners.TreeClassifier": Migration("learners.tree_classifier"),
    "learners.SortedColumns": _DeferredMigration("learners.sorted_columns"),
    "learners.Tree": Migration(
        "learners.tree",
        {"columns": "split_columns", "slots": "node_splits", "values": "leaf_values"},
    ),
}
