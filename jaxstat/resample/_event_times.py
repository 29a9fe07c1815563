"""Validation of events' start and end times, and detection of their time grid."""

import dataclasses
import datetime

import numpy as np

from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import DataLike
from jaxstat._core.validation.arrays import check_values, validate_float_array, validate_scalar
from jaxstat._core.validation.labels import check_not_missing

# The maximum distance of a time from its grid point, as a fraction of the grid's step.
GRID_TOLERANCE = 2e-3

Duration = float | np.timedelta64 | datetime.timedelta


@dataclasses.dataclass(frozen=True)
class EventTimes:
    """Inclusive intervals as int64 or float64 host arrays, measured from the earliest time."""

    first: np.ndarray
    last: np.ndarray
    unit: np.timedelta64 | None
    """The duration that 1 represents, if the times were dates or durations."""

    def validate_duration(self, name: str, value: Duration) -> float:
        """Return `value` in the units of `first` and `last`."""
        if isinstance(value, datetime.timedelta):
            value = getattr(value, "asm8", None) or np.timedelta64(value)
        if isinstance(value, np.timedelta64):
            if self.unit is None:
                raise ValueError(f"{name} is {value}, but first and last are numbers.")
            try:
                value = value / self.unit
            except TypeError:
                raise ValueError(f"{name} is {value}, not a multiple of {self.unit}.") from None
        elif self.unit is not None and value != 0:
            raise ValueError(f"{name} must be a duration, such as np.timedelta64(1, 'D').")
        return float(validate_scalar(name, value, lambda t: (t >= 0) & (t < np.inf), "at least 0"))

    def detect_grid(self) -> tuple[np.ndarray, float]:
        """Return the `(2, N)` endpoints, and the step of their grid, which is 0 if there is none.

        Dates on a calendar grid are replaced by their indices in it.
        """
        endpoints = np.stack([self.first, self.last])
        if self.unit is None and endpoints.dtype.kind == "i":
            return endpoints, 1.0
        sorted_times = np.sort(endpoints, None)  # np.unique hashes, which is much slower.
        unique_times = sorted_times[np.append(True, sorted_times[1:] != sorted_times[:-1])]
        if self.unit is None:
            return endpoints, _estimate_grid_step(unique_times)
        if len(unique_times) > 1 and (indices := _find_calendar_indices(unique_times)) is not None:
            endpoints, unique_times = indices[np.searchsorted(unique_times, endpoints)], indices
        return endpoints, float(np.gcd.reduce(unique_times))


def validate_event_times(first: DataLike, last: DataLike) -> EventTimes:
    """Validate the arguments `first` and `last`."""
    starts, ends = _validate_times("first", first), _validate_times("last", last)
    if len(starts) != len(ends):
        raise ValueError(f"first has {len(starts)} entries, but last has {len(ends)}.")
    dtype_kinds = {starts.dtype.kind, ends.dtype.kind}
    if len(dtype_kinds) > 1 and dtype_kinds & set("mM"):
        raise ValueError(f"first has dtype {starts.dtype}, but last has dtype {ends.dtype}.")
    if (is_reversed := ends < starts).any():
        row = is_reversed.argmax()
        raise ValueError(
            f"Row {row} ends before it starts: first is {starts[row]} and last is {ends[row]}."
        )
    endpoints = np.stack([starts, ends])
    endpoints, unit = endpoints - endpoints.min(), None
    if endpoints.dtype.kind == "m":
        endpoints, unit = endpoints.astype(np.int64), np.ones(1, endpoints.dtype)[0]
    elif endpoints.dtype.kind == "f" and endpoints.max() < 2**53 and (endpoints % 1 == 0).all():
        endpoints = endpoints.astype(np.int64)
    return EventTimes(endpoints[0], endpoints[1], unit)


def _validate_times(name: str, times: DataLike) -> np.ndarray:
    """Return `times` as int64, float64, datetime64 or timedelta64."""
    if not is_concrete(times):
        raise ValueError(f"{name} determines array sizes, so it must not be traced by jit or vmap.")
    values = np.asarray(times)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"{name} must have one time per event; got shape {values.shape}.")
    check_not_missing(name, values)
    if values.dtype.kind == "O" and isinstance(values[0], datetime.date):
        return np.array([_to_datetime64(value) for value in values])
    if values.dtype.kind in "mM":
        return values
    if values.dtype.kind in "iu":
        return values.astype(np.int64)
    values = np.asarray(validate_float_array(name, values), np.float64)
    check_values(name, values, np.isfinite, "finite")
    return values


def _to_datetime64(value: datetime.date) -> np.datetime64:
    if hasattr(value, "to_datetime64"):  # pandas has nanoseconds, which NumPy would drop.
        return value.to_datetime64()
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value)


def _estimate_grid_step(unique_times: np.ndarray) -> float:
    gaps = np.diff(unique_times)
    # Equal times often differ by rounding error, as 0.1 + 0.2 and 0.3 do.
    gaps = gaps[gaps > 1e-6 * min(unique_times[-1], GRID_TOLERANCE * 1e6 * gaps.max())]
    if not len(gaps):
        return 0.0
    step = gaps.sum() / np.round(gaps / gaps.min()).sum()
    positions = unique_times / step
    return float(step) if np.abs(positions - np.round(positions)).max() < GRID_TOLERANCE else 0.0


def _find_calendar_indices(unique_times: np.ndarray) -> np.ndarray | None:
    """Index times whose steps are nearly equal, such as months or days with clock changes."""
    gaps = np.diff(unique_times)
    step = np.median(gaps[gaps < 1.2 * gaps.min()])
    num_steps = np.round(gaps / step)
    if step < 20 * np.gcd.reduce(gaps) or np.abs(gaps / step - num_steps).max() > 0.11:
        return None
    return np.append(0, np.cumsum(num_steps)).astype(np.int64)
