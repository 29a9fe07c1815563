"""The types of `spline` in format 1, and their migration to the current schema."""

from jaxstat._core.pytree import replace
from jaxstat._core.serialization.migrate_v1 import Migration
from jaxstat._core.serialization.schema import Fields
from jaxstat.mcmc._migrate_v1 import migrate_run
from jaxstat.spline._data_summary import DataSummary
from jaxstat.spline._sweep import ChainState

PREDICTION_RENAMES = {
    "belief": "distribution",
    "one_response": "is_single_response",
    "noise_is_known": "has_noise_variance",
}


def _migrate_problem(fields: dict) -> Fields:
    """Format 1 stored the row source and its summary in one record."""
    record = fields["summary"]
    if record is None:
        return fields | {"source": None}
    (x_extremes, y_extremes), (x_sample, y_sample) = record.corners, record.sample
    summary = DataSummary(
        x_extremes, y_extremes, x_sample, y_sample, record.count, record.means, record.typical, None
    )
    return fields | {"source": record.parts, "summary": summary}


def _migrate_posterior(fields: dict) -> Fields:
    """Format 1 stored the chain states in a dict."""
    sampler_state = fields["chains"]
    states = sampler_state.chain_states
    chain_states = ChainState(
        states["coefficients"], states["log_noise"], states["log_taus"], states["phi"]
    )
    return migrate_run(fields) | {
        "sampler_state": replace(sampler_state, chain_states=chain_states)
    }


MIGRATIONS = {
    "spline.BSpline": Migration("spline.bspline"),
    "spline.Curve": Migration("spline.curve"),
    "spline.Belief": Migration(
        "spline.curve_distribution",
        {"unit": "scale", "noise": "noise_std", "averages": "basis_means", "sampled": "is_sampled"},
    ),
    "spline.Outline": Migration("core.namespace"),
    "spline.Layout": Migration(
        "spline.penalty_structure", {"penalty": "factor", "constant": "constant_coordinates"}
    ),
    "spline.Problem": Migration(
        "spline.problem",
        {
            "layout": "penalty",
            "tau_roots": "sqrt_taus",
            "noise_roots": "noise_stds",
            "outline": "summary",
            "one_response": "is_single_response",
            "platform": None,
        },
        _migrate_problem,
    ),
    "spline.Reduced": Migration(
        "spline.reduced_least_squares",
        {
            "rows": "design",
            "rest": "min_sum_of_squares",
            "count": "total_weight",
            "unit": "scale",
            "shift": "origin_coordinates",
            "layout": "penalty",
        },
    ),
    "spline.Band": Migration("spline.band", PREDICTION_RENAMES),
    "spline.Report": Migration(
        "spline.fit_diagnostics",
        {"tau_roots": "sqrt_taus", "settled": "converged", "determined": "is_identified"},
    ),
    "spline.Fit": Migration(
        "spline.fit",
        PREDICTION_RENAMES
        | {"report": "diagnostics", "flat": "flat_directions", "row_noise": "row_noise_stds"},
        lambda fields: fields | {"checksum": None},
    ),
    "spline.Term": Migration(
        "spline.diagonalized_term",
        {
            "axes": "transform",
            "effects": "design",
            "information": "data_precision",
            "stiffness": "prior_precision",
            "centre": "prior_mean",
            "log_scale": "log_tau_scale",
        },
    ),
    "spline.Model": Migration(
        "spline.diagonalized_model",
        {
            "flat_axes": "flat_transform",
            "log_spread": "log_y_variance",
            "centre": "fitted_coefficients",
            "report": "diagnostics",
        },
    ),
    "spline.Draws": Migration(
        "spline.draws",
        {
            "scaled": "standardized_coefficients",
            "located": "double_word_coefficients",
            "unit": "scale",
        },
    ),
    "spline.Posterior": Migration("spline.posterior", PREDICTION_RENAMES, _migrate_posterior),
    "spline._kept": Migration("spline.record_draw"),
    "spline._sweep": Migration("spline.sweep"),
}
