"""The validation of a mixture's rows, weights, labels and missing values."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat._core.data.partitioning import RowPartitioner
from jaxstat._core.execution import Executor, make_executor
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.tracing import get_array_namespace, is_concrete, is_on_host
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arrays import check_values, make_row_slices, validate_float_array
from jaxstat._core.validation.frames import get_column_names, is_frame, unwrap_series
from jaxstat.mixture._data.device_validation import DeviceInput, is_gpu_input, load_input


@dataclasses.dataclass(frozen=True)
class ValidatedInput:
    """This process's `(N, D)` rows, weights and labels. Its checks cover all processes."""

    rows: HostOrDeviceArray
    weights: HostOrDeviceArray | None
    labels: HostOrDeviceArray | None
    num_labels: int
    max_missing_per_row: int
    """An upper bound on the missing values of a row."""
    executor: Executor
    partitioner: RowPartitioner
    on_device: DeviceInput | None = None
    """The same arrays on the GPU, if they were checked there."""

    def get_device_arrays(
        self,
    ) -> tuple[DoubleWord, HostOrDeviceArray | None, HostOrDeviceArray | None]:
        """The rows in the working precision, the labels and the weights, for a jitted function."""
        if self.on_device is None:
            return DoubleWord.split(self.rows), self.labels, self.weights
        return self.on_device.rows, self.on_device.labels, self.on_device.weights

    def iterate_used_rows(self) -> Iterator[np.ndarray]:
        """Yield the concrete rows with positive weight, in slices of bounded size."""
        return _iterate_used_rows(self.rows, self.weights)

    def count_distinct_rows(self, limit: int) -> int:
        """Return the number of distinct rows, at most `limit`. Traced rows count as distinct."""
        if not is_concrete(self.rows, self.weights):
            return min(len(self.rows), limit)
        if self.on_device and self.on_device.summary.min_distinct_rows >= limit:
            return limit
        first_rows = slice(4 * limit + 64)
        head = jax.tree.map(lambda array: _fetch_rows(array, first_rows), (self.rows, self.weights))
        distinct_rows = head[0][:0]
        for rows in itertools.chain(_iterate_used_rows(*head), self.iterate_used_rows()):
            distinct_rows = np.unique(
                np.concatenate([distinct_rows, np.nan_to_num(rows, nan=np.inf)]), axis=0
            )
            if len(distinct_rows) >= limit:
                break
        all_rows = np.concatenate(self.partitioner.all_gather(distinct_rows[:limit]))
        return min(len(np.unique(all_rows, axis=0)), limit)

    def check_distinct_rows(self, num_components: int) -> None:
        """Raise `ValueError` if there are fewer distinct rows than components."""
        if (num_distinct := self.count_distinct_rows(num_components)) < num_components:
            raise ValueError(
                f"num_components is {num_components}, but x, of shape {self.rows.shape}, has only "
                f"{num_distinct} distinct rows: lower num_components."
            )

    def check_integer_weights(self) -> None:
        """Raise `ValueError` unless the weights are frequencies."""
        if self.on_device and self.on_device.summary.has_integer_weights:
            return
        if self.weights is not None:
            requirement = "an integer: the sampler treats weights as frequencies, unlike fit"
            with self.executor.processes.propagate_errors():
                check_values("sample_weight", self.weights, lambda w: w == np.round(w), requirement)

    def check_observed_columns(self) -> None:
        """Raise `ValueError` if a column has no observed value."""
        if self.on_device and not self.on_device.summary.has_unobserved_columns:
            return
        if self.max_missing_per_row and is_concrete(self.rows, self.weights):
            is_unobserved = np.all([np.isnan(rows).all(0) for rows in self.iterate_used_rows()], 0)
            if (is_unobserved := np.all(self.partitioner.all_gather(is_unobserved), 0)).any():
                raise ValueError(
                    f"Column {is_unobserved.argmax()} of x is NaN in every row: drop it."
                )


def _iterate_used_rows(
    rows: HostOrDeviceArray, weights: HostOrDeviceArray | None
) -> Iterator[np.ndarray]:
    for row_slice in make_row_slices(rows):
        values = _fetch_rows(rows, row_slice)
        yield values if weights is None else values[_fetch_rows(weights, row_slice) > 0]


def _fetch_rows(array: HostOrDeviceArray, indices: slice) -> np.ndarray:
    """Return some rows as a NumPy array, and copy no others from an accelerator."""
    if isinstance(array, np.ndarray) or is_on_host(array):
        return np.asarray(array)[indices]
    with jax.core.eval_context():
        return np.asarray(array[indices])


def _round_up_missing(max_missing: int, dim: int) -> int:
    """Round up to a power of two, so that similar data shares a program."""
    return max_missing and min(1 << (max_missing - 1).bit_length(), dim)


def _exclude_unobserved_rows(
    weights: HostOrDeviceArray | None, is_unobserved: HostOrDeviceArray
) -> HostOrDeviceArray:
    """Set the weights of unobserved rows to zero, in the array namespace of `is_unobserved`."""
    return get_array_namespace(is_unobserved).where(
        is_unobserved, 0, np.float32(1) if weights is None else weights
    )


def _validate_on_gpu(
    rows: HostOrDeviceArray,
    sample_weight: object,
    missing: object,
    labels: object,
    num_components: int,
    executor: Executor,
    partitioner: RowPartitioner,
) -> ValidatedInput | None:
    """Check the input on a GPU. Return None if it is invalid, or if the host must check it."""
    if (
        partitioner.is_partitioned
        or executor.processes.is_distributed
        or not is_concrete(sample_weight, labels)
    ):
        return None
    if not is_gpu_input(rows) or rows.ndim not in (1, 2) or rows.size == 0:
        return None
    weights = (
        None if sample_weight is None else validate_float_array("sample_weight", sample_weight)
    )
    with jax.core.eval_context():
        rows = rows.reshape(len(rows), -1)
        loaded = load_input(rows, weights, labels, num_components)
        if loaded is None or (missing is False and loaded.summary.max_missing):
            return None
        max_missing_per_row = _round_up_missing(loaded.summary.max_missing, rows.shape[1])
        if max_missing_per_row and loaded.summary.has_unobserved_rows:
            is_unobserved = loaded.is_unobserved
            # Host weights stay on the host, where they keep their dtype and so their digest.
            is_host_array = isinstance(weights, np.ndarray)
            weights = _exclude_unobserved_rows(
                weights, np.asarray(is_unobserved) if is_host_array else is_unobserved
            )
            loaded = dataclasses.replace(
                loaded, weights=_exclude_unobserved_rows(loaded.weights, is_unobserved)
            )
    return ValidatedInput(
        rows,
        weights,
        loaded.labels,
        num_components,
        max_missing_per_row,
        executor,
        partitioner,
        loaded,
    )


def _check_missing(missing: object) -> None:
    if missing not in (None, True, False):
        raise ValueError(f"missing must be True, False or None, not {missing!r}.")


def _has_nan(rows: HostOrDeviceArray) -> bool:
    if isinstance(rows, np.ndarray) or is_on_host(rows):
        return bool(np.isnan(np.asarray(rows).min()))
    with jax.core.eval_context():
        return bool(jnp.isnan(rows).any())


def validate_rows(
    x: object, sample_weight: object, missing: object, partitioner: RowPartitioner | None = None
) -> tuple[HostOrDeviceArray, HostOrDeviceArray | None, int]:
    """Return the rows, the weights, and an upper bound on the missing values per row."""
    _check_missing(missing)
    rows, weights = (partitioner or RowPartitioner()).validate_data(
        x, sample_weight, allow_nan=missing is not False
    )
    if not is_concrete(rows):
        return rows, weights, rows.shape[1] if missing else 0
    if missing is False or not _has_nan(rows):
        return rows, weights, 0
    used_rows = _iterate_used_rows(rows, weights if is_concrete(weights) else None)
    max_missing = max(int(np.isnan(row_slice).sum(1).max(initial=0)) for row_slice in used_rows)
    return rows, weights, _round_up_missing(max_missing, rows.shape[1])


def validate_input(
    x: object,
    sample_weight: object = None,
    missing: object = None,
    labels: object = None,
    num_components: int = 0,
    executor: Executor | None = None,
    *,
    allow_streaming: bool = False,
) -> ValidatedInput:
    """Validate the data of a fit. A row with no observed value and no label gets weight zero.

    With `allow_streaming`, large rows may stay on the host, readable while the result lives.
    """
    executor = executor or make_executor()
    partitioner = RowPartitioner.for_executor(executor, x, allow_streaming=allow_streaming)
    with executor.processes.propagate_errors():
        x, sample_weight, labels = map(partitioner.get_local_rows, (x, sample_weight, labels))
        _check_missing(missing)
        unchecked = x
        if not partitioner.is_streaming:
            array = validate_float_array("x", x)
            if validated := _validate_on_gpu(
                array, sample_weight, missing, labels, num_components, executor, partitioner
            ):
                return validated
            unchecked = x if is_frame(x) else array  # So that errors name a frame's columns.
        rows, weights, max_missing_per_row = validate_rows(
            unchecked, sample_weight, missing, partitioner
        )
        labels = None if labels is None else _validate_labels(labels, len(rows), num_components)
    partitioner.compare_processes(get_column_names(x), weights, rows, labels)
    if max_missing_per_row := max(partitioner.all_gather(max_missing_per_row)):
        xp = np if is_concrete(rows, weights, labels) else jnp
        values = xp.asarray(rows)
        row_slices = make_row_slices(values) if xp is np else [slice(None)]
        is_unobserved = xp.concatenate(
            [xp.isnan(values[row_slice]).all(1) for row_slice in row_slices]
        )
        is_unobserved &= True if labels is None else labels < 0
        if not is_concrete(is_unobserved) or any(partitioner.all_gather(bool(is_unobserved.any()))):
            weights = _exclude_unobserved_rows(weights, xp.asarray(is_unobserved))
    return ValidatedInput(
        rows, weights, labels, num_components, max_missing_per_row, executor, partitioner
    )


def _validate_labels(labels: object, num_rows: int, num_components: int) -> HostOrDeviceArray:
    labels = validate_float_array("labels", unwrap_series(labels))
    if labels.shape != (num_rows,):
        raise ValueError(f"labels has shape {labels.shape}, but x has {num_rows} rows.")
    requirement = f"a component from 0 to {num_components - 1}, or -1 for unknown"
    check_values("labels", labels, lambda z: np.isin(z, np.arange(-1, num_components)), requirement)
    return labels.astype(np.int32)
