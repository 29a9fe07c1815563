"""Validation of the arguments of `fit`, `gibbs` and `numpyro_model`."""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.data.partitioning import RowPartitioner
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_type, validate_integer
from jaxstat._core.validation.arrays import (
    check_values,
    fill_unused_rows,
    make_row_slices,
    validate_float_array,
)
from jaxstat._core.validation.frames import get_column_names
from jaxstat.spline._basis import BSpline, check_columns_vary, get_basis_sizes
from jaxstat.spline._data_summary import run_on_source, summarize_data
from jaxstat.spline._knots import DEFAULT_DEGREE, DEFAULT_NUM_BASIS, make_default_bases
from jaxstat.spline._prior import drop_terms, validate_prior
from jaxstat.spline._problem import SplineOptions, SplineProblem
from jaxstat.spline._statistics import validate_pairs


def build_problem(
    x: DataLike,
    y: DataLike,
    options: SplineOptions,
    sample_weight: DataLike | None = None,
    partitioner: RowPartitioner | None = None,
    *,
    drop_constant: bool = False,
) -> SplineProblem:
    """Validate the data and options, and choose the knots.

    With `drop_constant`, which needs the default basis and prior, a constant column's term is zero.
    """
    partitioner, noise_stds = partitioner or RowPartitioner(), None
    with partitioner.mesh.processes.propagate_errors():
        x, y = partitioner.get_local_rows(x), partitioner.get_local_rows(y)
        sample_weight = partitioner.get_local_rows(sample_weight)
        data = validate_pairs(x, y, sample_weight, partitioner.validate_data)
        (num_rows, num_terms), num_responses = data.x.shape, data.y.shape[1]
        if options.noise_variance is not None:
            noise_stds = validate_noise_variance(
                partitioner.get_local_rows(options.noise_variance),
                num_rows,
                num_responses,
                data.weights,
            )
    row_noise_stds = noise_stds.T if noise_stds is not None and noise_stds.shape[1] > 1 else None
    names, weights = get_column_names(x), data.weights
    partitioner.compare_processes(
        (names, get_column_names(y)), weights, data.x, data.y, row_noise_stds
    )
    bases, sizes = _validate_bases(options, num_terms)
    check_device_memory(
        32 * num_responses * sum(sizes) ** 2 * get_float_dtype().itemsize,
        f"{sum(sizes):,} basis functions for {num_responses:,} responses",
        "Lower num_basis, or fit one response at a time. Each row of x must be one observation.",
        data.x,
    )
    _check_precision_ratio(weights, row_noise_stds, sum(sizes), partitioner)

    source = summary = None
    if partitioner.is_partitioned:
        source = partitioner.partition_rows((data.x, data.y), row_noise_stds, weights)
        summary = run_on_source(source, summarize_data, source)
        rows, responses, weights = summary.x_extremes, summary.y_extremes, None
        if summary.mean_noise_stds is not None:
            noise_stds = summary.mean_noise_stds[:, None].repeat(rows.high.shape[1], 1)
    else:
        rows, responses = DoubleWord.split(data.x.T), DoubleWord.split(data.y.T)
    if bases is None:
        sample = None if summary is None else summary.x_sample
        bases, is_varying = make_default_bases(rows, weights, sample, sizes)
        if not drop_constant:
            check_columns_vary(is_varying, names)
    penalty = validate_prior(options.prior, bases)
    return SplineProblem(
        rows=rows,
        responses=responses,
        weights=cast(Array | None, weights),  # A NumPy array until it enters a compiled program.
        bases=bases,
        penalty=drop_terms(penalty, ~is_varying) if drop_constant else penalty,
        sqrt_taus=None if options.tau is None else _validate_tau(options.tau, num_terms),
        noise_stds=noise_stds,
        source=source,
        summary=summary,
        platform=partitioner.mesh.get_device(data.x).platform,
        is_single_response=len(np.shape(y)) == 1,
    )


def _validate_bases(
    options: SplineOptions, num_terms: int
) -> tuple[tuple[BSpline, ...] | None, tuple[int, ...]]:
    """Return the user's bases, or None for the default ones, and the size of each."""
    if options.basis is None:
        num_basis = DEFAULT_NUM_BASIS if options.num_basis is None else options.num_basis
        sizes = _broadcast_to_terms("num_basis", num_basis, num_terms)
        return None, tuple(
            validate_integer("num_basis", entry, DEFAULT_DEGREE + 1) for entry in sizes
        )
    if options.num_basis is not None:
        raise ValueError("Pass num_basis or basis, not both.")
    bases = _broadcast_to_terms("basis", options.basis, num_terms)
    for basis in bases:
        check_type("basis", basis, BSpline)
    return bases, get_basis_sizes(bases)


def _broadcast_to_terms[T](name: str, value: T | Sequence[T], num_terms: int) -> tuple[T, ...]:
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        return (cast(T, value),) * num_terms
    entries = tuple(cast(Sequence[T], value))
    if len(entries) != num_terms:
        raise ValueError(f"{name} has {len(entries)} entries, but x has {num_terms} columns.")
    return entries


def _validate_tau(tau: ArrayLike, num_terms: int) -> HostOrDeviceArray:
    """Return the square root of each term's τ."""
    taus = validate_float_array("tau", tau)
    if taus.shape not in ((), (1,), (num_terms,)):
        raise ValueError(f"tau has shape {taus.shape}, but x has {num_terms} columns.")
    check_values("tau", taus, lambda values: values >= 0, "at least 0")
    return _compute_sqrt(taus).reshape(-1).repeat(num_terms // taus.size)


def validate_noise_variance(
    noise_variance: DataLike,
    num_rows: int,
    num_responses: int,
    weights: HostOrDeviceArray | None = None,
) -> HostOrDeviceArray:
    """Return noise standard deviations, with a shape that broadcasts to `(responses, rows)`."""
    values = validate_float_array("noise_variance", noise_variance)
    if values.shape in ((num_rows,), (num_rows, 1), (num_rows, num_responses)):
        variances = values.reshape(num_rows, -1)
    elif values.shape in ((), (num_responses,), (1, num_responses)):
        variances, weights = values.reshape(1, -1), None
    else:
        raise ValueError(
            f"noise_variance must be a scalar, or have one entry for each of the {num_rows} rows "
            f"or of the {num_responses} responses; got shape {values.shape}."
        )
    variances = fill_unused_rows(variances, weights, 1)
    if is_concrete(weights):
        check_values(
            "noise_variance",
            variances.reshape(values.shape),
            lambda entries: (entries > 0) & (entries < np.inf),
            "positive and finite",
        )
    return _compute_sqrt(variances).T


def _compute_sqrt(variances: HostOrDeviceArray) -> HostOrDeviceArray:
    if is_concrete(variances):
        return np.sqrt(np.asarray(variances, np.float64))
    # An infinite τ has no gradient, and must not make those of the others NaN.
    is_finite = jnp.isfinite(variances)
    finite_stds = jnp.sqrt(jnp.where(is_finite, variances, 1))
    return jnp.where(is_finite, finite_stds, lax.stop_gradient(variances))


def _check_precision_ratio(
    weights: HostOrDeviceArray | None,
    noise_stds: HostOrDeviceArray | None,
    num_functions: int,
    partitioner: RowPartitioner,
) -> None:
    """Raise `ValueError` if the rounding errors of a few high-precision rows exceed the others."""
    if (weights is None and noise_stds is None) or not is_concrete(weights, noise_stds):
        return
    frequencies = np.atleast_2d(1.0 if weights is None else np.asarray(weights, np.float64))
    for precisions in frequencies / (1 if noise_stds is None else np.asarray(noise_stds).T ** 2):
        largest, remainder = [], 0.0
        for rows in make_row_slices(precisions):
            ordered = np.partition(precisions[rows], -min(num_functions, len(precisions[rows])))
            largest.extend(ordered[-num_functions:].tolist())
            remainder += float(ordered[:-num_functions].sum())
        processes = partitioner.all_gather((largest, remainder, int(np.count_nonzero(precisions))))
        largest_by_process, remainders, used_row_counts = zip(*processes, strict=True)
        # As many rows as there are functions can be interpolated, whatever their precision.
        num_excluded = min(num_functions, sum(used_row_counts) // 2)
        ordered = np.sort(np.concatenate(largest_by_process))
        other_sum = ordered[:-num_excluded].sum() + sum(remainders) if num_excluded else np.inf
        if ordered[-1] * jnp.finfo(get_float_dtype()).eps * num_functions > 0.05 * other_sum:
            is_local = precisions.max() == ordered[-1]
            row = f"row {precisions.argmax()}" if is_local else "a row of another process"
            raise ValueError(
                f"The precision of {row} (sample_weight / noise_variance) is "
                f"{ordered[-1] / other_sum:.2g} times the total of nearly all other rows, which "
                f"{get_float_dtype()} cannot resolve. Lower it, or set jax_enable_x64."
            )
