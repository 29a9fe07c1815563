"""The tags and fields with which the types of `spline` are saved."""

from jaxstat._core.serialization.schema import RecordType, get_platform
from jaxstat.spline._basis import BSpline, Curve
from jaxstat.spline._curve_distribution import CurveDistribution
from jaxstat.spline._data_summary import DataSummary
from jaxstat.spline._diagnostics import FitDiagnostics
from jaxstat.spline._diagonalization import DiagonalizedModel, DiagonalizedTerm
from jaxstat.spline._fit_result import Fit
from jaxstat.spline._posterior import Draws, Posterior
from jaxstat.spline._predictions import Band
from jaxstat.spline._prior import PenaltyStructure
from jaxstat.spline._problem import SplineProblem
from jaxstat.spline._reduction import ReducedLeastSquares
from jaxstat.spline._sweep import ChainState, record_draw, run_sweep

RECORD_TYPES = (
    RecordType("spline.bspline", BSpline, ("origin", "offsets", "degree")),
    RecordType("spline.curve", Curve, ("basis", "coefficients")),
    RecordType(
        "spline.curve_distribution",
        CurveDistribution,
        ("origin", "scale", "mean", "factor", "noise_std", "basis_means", "is_sampled"),
    ),
    RecordType(
        "spline.data_summary",
        DataSummary,
        (
            "x_extremes",
            "y_extremes",
            "x_sample",
            "y_sample",
            "total_weight",
            "x_means",
            "mean_noise_stds",
            "checksum",
        ),
    ),
    RecordType(
        "spline.penalty_structure",
        PenaltyStructure,
        (
            "transform",
            "factor",
            "log_determinants",
            "variances",
            "constant_coordinates",
            "num_flat",
            "ranks",
        ),
    ),
    RecordType(
        "spline.problem",
        SplineProblem,
        (
            "rows",
            "responses",
            "weights",
            "bases",
            "penalty",
            "sqrt_taus",
            "noise_stds",
            "source",
            "summary",
            "is_single_response",
        ),
        derived={"platform": get_platform},
    ),
    RecordType(
        "spline.reduced_least_squares",
        ReducedLeastSquares,
        (
            "statistics",
            "design",
            "target",
            "min_sum_of_squares",
            "total_weight",
            "origin",
            "scale",
            "log_noise",
            "log_taus",
            "origin_coordinates",
            "penalty",
        ),
    ),
    RecordType(
        "spline.band", Band, ("bases", "distribution", "is_single_response", "has_noise_variance")
    ),
    RecordType(
        "spline.fit_diagnostics",
        FitDiagnostics,
        ("sqrt_taus", "edf", "log_evidence", "converged", "is_identified", "residual_dof"),
    ),
    RecordType(
        "spline.fit",
        Fit,
        (
            "bases",
            "distribution",
            "diagnostics",
            "flat_directions",
            "row_noise_stds",
            "checksum",
            "is_single_response",
            "has_noise_variance",
        ),
    ),
    RecordType(
        "spline.diagonalized_term",
        DiagonalizedTerm,
        (
            "transform",
            "design",
            "data_precision",
            "prior_precision",
            "prior_mean",
            "log_tau_scale",
            "log_tau",
        ),
    ),
    RecordType(
        "spline.diagonalized_model",
        DiagonalizedModel,
        (
            "terms",
            "flat_transform",
            "flat_mean",
            "target",
            "reduced",
            "log_y_variance",
            "log_noise",
            "fitted_coefficients",
            "diagnostics",
            "problem",
        ),
    ),
    RecordType(
        "spline.chain_state", ChainState, ("coefficients", "log_noise", "log_taus", "coordinates")
    ),
    RecordType(
        "spline.draws",
        Draws,
        ("standardized_coefficients", "log_taus", "log_noise", "double_word_coefficients", "scale"),
    ),
    RecordType(
        "spline.posterior",
        Posterior,
        (
            "draws",
            "convergence",
            "online_moments",
            "sampler_state",
            "plan",
            "bases",
            "distribution",
            "is_single_response",
            "has_noise_variance",
        ),
    ),
    RecordType("spline.record_draw", record_draw),
    RecordType("spline.sweep", run_sweep),
)
