"""Validation of the models that `average` weights, and of their log evidences."""

import itertools
from collections.abc import Mapping, Sequence, ValuesView

import numpy as np
from jax import Array

from jaxstat import mixture, spline
from jaxstat._core.data.checksum import is_same_checksum
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.arrays import check_values, validate_float_array
from jaxstat.learners import Predictor

type PerModel[Value] = Sequence[Value] | Mapping[str, Value] | HostOrDeviceArray
"""One value per model: in the models' order, or by their keys if the models are a dict."""

MIXTURE_TYPES = mixture.GaussianMixture, mixture.Posterior, mixture.Fit


def validate_list(name: str, values: PerModel, models: PerModel) -> list:
    """Return the argument `name` as a list in the order of `models`."""
    if isinstance(values, Mapping):
        if not isinstance(models, Mapping) or set(models) != set(values):
            raise ValueError(f"{name} has the keys {list(values)}, so models must have them too.")
        values = [values[key] for key in models]
    if not isinstance(values, list | tuple | ValuesView) and not np.ndim(values):
        raise ValueError(f"{name} must be a list or a dict; got a {type(values).__name__}.")
    if not len(values):
        raise ValueError(f"{name} must not be empty.")
    if len(values) != len(models):
        raise ValueError(f"{name} must have {len(models)} entries; got {len(values)}.")
    return list(values)


def validate_scalars(name: str, values: list) -> HostOrDeviceArray:
    """Return one number or `mixture.Evidence` per model as an array."""
    scalars = [value.value if isinstance(value, mixture.Evidence) else value for value in values]
    if any(np.ndim(scalar) for scalar in scalars):
        raise ValueError(f"{name} must be one number per model: average each response separately.")
    return validate_float_array(name, scalars)


def check_models(models: list) -> None:
    """Raise `ValueError` unless `models` are all regressions or all mixtures of one data set."""
    if len({isinstance(model, MIXTURE_TYPES) for model in models}) > 1:
        raise ValueError("models must be all mixtures or all regressions, as their data differs.")
    if any(isinstance(model, Predictor) and model._is_classifier for model in models):
        raise ValueError("Labels cannot be averaged: combine classifiers with stack.")
    _check_same_observations("models", models)


def validate_log_evidences(
    models: list, log_evidences: list[ArrayLike] | None, bic: list[ArrayLike] | None
) -> HostOrDeviceArray:
    """Return comparable log evidences, from one of the arguments or from the models."""
    if bic is not None and log_evidences is not None:
        raise ValueError("Pass log_evidences or bic, not both.")
    if bic is not None:
        values = -validate_scalars("bic", bic) / 2
    elif log_evidences is None:
        values = validate_scalars("log_evidences", list(map(_get_log_evidence, models)))
        _check_improper_priors(models)
    else:
        _check_same_observations("log_evidences", log_evidences)
        values = validate_scalars("log_evidences", log_evidences)
        if _has_spline_evidence(models, values):
            _check_improper_priors(models)
    check_values("log_evidences", values, lambda v: v < np.inf, "finite or minus infinity")
    return values


def _check_same_observations(name: str, values: list) -> None:
    """Compare the data checksums of the values that have one."""
    checksums = [
        (index, checksum)
        for index, value in enumerate(values)
        if (checksum := getattr(value, "checksum", None)) is not None and is_concrete(checksum)
        if (np.asarray(checksum)[..., 0] > 0).all()  # It is not a prior's, and not NaN.
    ]
    for (index, checksum), (next_index, next_checksum) in itertools.pairwise(checksums):
        if not is_same_checksum(checksum, next_checksum):
            raise ValueError(
                f"{name}[{index}] and {name}[{next_index}] are of different observations, so "
                "their evidences cannot be compared. Fit each model to the same rows, weights "
                "and response, on the same scale."
            )


def _get_log_evidence(model: object) -> Array:
    if isinstance(model, spline.Fit):
        return model.log_evidence
    if isinstance(model, mixture.Fit):
        return -model.bic / 2
    raise ValueError(f"A {type(model).__name__} has no log evidence: pass log_evidences or bic.")


def _has_spline_evidence(models: list, log_evidences: HostOrDeviceArray) -> bool:
    """Whether any of `log_evidences` equals its spline fit's, or might because it is traced."""
    pairs = [
        (model.log_evidence, value)
        for model, value in zip(models, log_evidences, strict=True)
        if isinstance(model, spline.Fit)
    ]
    return not is_concrete(pairs) or any(np.allclose(*pair, rtol=1e-6, atol=0.01) for pair in pairs)


def _check_improper_priors(models: list) -> None:
    """An improper prior defines the evidence only up to a constant, which must cancel."""
    expected, *signatures = map(_describe_improper_prior, models)
    for index, signature in enumerate(signatures, 1):
        if signature.shape != expected.shape or (
            is_concrete(signature, expected) and not np.allclose(signature, expected, 1e-3, 0)
        ):
            raise ValueError(
                f"models[0] and models[{index}] have improper priors on different subspaces, so "
                "their evidences cannot be compared. A roughness prior is flat on the intercept "
                "and on each column's slope, and an infinite tau on all its functions. Use the "
                "same columns (tau=0 makes a term linear), or proper priors, or use stack."
            )


def _describe_improper_prior(model: object) -> HostOrDeviceArray:
    """Return a vector that identifies the subspace on which the prior is flat."""
    if not isinstance(model, spline.Fit):
        return np.zeros(0)
    if not is_concrete(model):
        return model.flat_directions.ravel()
    sqrt_taus = np.asarray(model.diagnostics.sqrt_taus).reshape(-1, len(model.bases))
    unpenalized_bases = itertools.compress(model.bases, np.isinf(sqrt_taus).any(0))
    knots = [basis.offsets for basis in unpenalized_bases]
    return np.concatenate([*sorted(np.asarray(model.flat_directions).tolist()), *knots, []])
