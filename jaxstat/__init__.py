"""Bayesian inference and model averaging in pure-functional JAX."""

from importlib import import_module
from typing import TYPE_CHECKING

from jaxstat._core.validation.arguments import ConvergenceWarning

if TYPE_CHECKING:
    from jaxstat import (
        conjugate,
        datasets,
        ensemble,
        learners,
        mcmc,
        mixture,
        plot,
        random,
        resample,
        spline,
        testing,
        theory,
    )
    from jaxstat._core.serialization.archive import load, save

__all__ = [
    "ConvergenceWarning",
    "conjugate",
    "datasets",
    "ensemble",
    "learners",
    "load",
    "mcmc",
    "mixture",
    "plot",
    "random",
    "resample",
    "save",
    "spline",
    "testing",
    "theory",
]


def __getattr__(name: str) -> object:
    if name in ("load", "save"):
        return getattr(import_module(f"{__name__}._core.serialization.archive"), name)
    # The adapters need an optional dependency, so `import *` omits them.
    if name in (*__all__, "sklearn"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
