"""Figures. Each function draws on `ax`, or on a new figure, and returns the axes.

Invalid input raises `ValueError` before a figure is opened.
"""

from jaxstat.plot._ensemble import (
    bias_variance,
    blend,
    bootstrap,
    members,
    out_of_bag,
    weights,
)
from jaxstat.plot._mixture import (
    density,
    ellipses,
    em_densities,
    em_trace,
    responsibilities,
    selection,
)
from jaxstat.plot._posterior import band, beliefs, curves, gibbs_path, term
from jaxstat.plot._theory import variance_of_mean, vote_accuracy

__all__ = [
    "band",
    "beliefs",
    "bias_variance",
    "blend",
    "bootstrap",
    "curves",
    "density",
    "ellipses",
    "em_densities",
    "em_trace",
    "gibbs_path",
    "members",
    "out_of_bag",
    "responsibilities",
    "selection",
    "term",
    "variance_of_mean",
    "vote_accuracy",
    "weights",
]
