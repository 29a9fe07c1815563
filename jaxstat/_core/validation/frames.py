"""pandas and Polars frames: their column names, and their columns as NumPy arrays."""

import collections
import contextlib
import numbers
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeGuard, cast

import numpy as np

ColumnNames = tuple[str | int, ...]


class Series(Protocol):
    """The members of a pandas or Polars Series that are used here. Some exist in only one."""

    name: object
    dtype: object

    def to_frame(self) -> "Frame": ...
    def isna(self) -> np.ndarray: ...
    def is_null(self) -> np.ndarray: ...
    def __iter__(self) -> Iterator[object]: ...


class Frame(Protocol):
    """The members of a pandas or Polars DataFrame that are used here. Some exist in only one."""

    columns: list[object]
    dtypes: Iterable[object]

    def items(self) -> Iterator[tuple[object, Series]]: ...
    def iter_columns(self) -> Iterator[Series]: ...
    def to_numpy(self) -> np.ndarray: ...
    def __getitem__(self, key: object) -> Series: ...
    def __len__(self) -> int: ...


def is_frame(value: object) -> TypeGuard[Frame]:
    """Whether `value` is a data frame, and not a Series or an array."""
    return hasattr(type(value), "columns") and hasattr(type(value), "dtypes")


def is_series(value: object) -> TypeGuard[Series]:
    """Whether `value` is a pandas or Polars Series."""
    return hasattr(type(value), "to_frame") and hasattr(type(value), "name")


def get_column_names(x: object) -> ColumnNames | None:
    """The column names of a frame, which must be distinct; None for other input."""
    if not is_frame(x):
        return None
    names = get_labels(x)
    _check_distinct(names, names)
    return names


def select_columns[T](x: T, names: ColumnNames | None, name: str = "x") -> T:
    """The columns `names` of a frame, in that order. Other input is returned unchanged."""
    if names is None:
        return x
    if is_series(x) and len(names) == 1 and isinstance(x.name, str) and x.name:
        select_columns(x.to_frame(), names, name)
    if not is_frame(x) or (labels := get_labels(x)) == names:
        return x
    indices = {label: index for index, label in enumerate(labels)}
    if missing := [label for label in names if label not in indices]:
        raise ValueError(
            f"{name} lacks the columns {missing!r:.200} of the fitted frame, and has "
            f"{list(labels)!r:.200}. Rename them, or pass {name}.to_numpy() to match by position."
        )
    _check_distinct(labels, names)
    return x[[x.columns[indices[label]] for label in names]]  # type: ignore[return-value]


def read_columns(name: str, frame: object) -> list[np.ndarray]:
    """Each column of a frame or Series in its own numeric dtype; float64 if values are missing."""
    if hasattr(type(frame), "collect"):
        raise ValueError(f"{name} is a lazy frame: call its collect() first.")
    if is_series(frame):
        return [_read_column(name, frame)]
    frame = cast(Frame, frame)
    columns = (
        frame.items()
        if hasattr(type(frame), "items")
        else zip(frame.columns, frame.iter_columns(), strict=True)
    )
    return [_read_column(f"Column {label!r} of {name}", column) for label, column in columns]


def read_numeric_columns(frame: Frame) -> dict[str | int, np.ndarray]:
    """The numeric columns of a frame by name. Text, time and categorical ones are omitted."""
    columns = {}
    for name, label in zip(get_column_names(frame) or (), frame.columns, strict=True):
        with contextlib.suppress(ValueError):
            columns[name] = _read_column(str(name), frame[label])
    return columns


def convert_frame(name: str, frame: object) -> np.ndarray:
    """A frame as an `(N, D)` array or a Series as `(N,)`, in the columns' common numeric dtype."""
    if is_series(frame):
        return read_columns(name, frame)[0]
    frame = cast(Frame, frame)
    # pandas converts such a frame faster, with no copy if it has one dtype.
    if hasattr(type(frame), "items") and all(map(_is_real_dtype, set(frame.dtypes))):
        return frame.to_numpy()
    columns = read_columns(name, frame)
    return np.array(columns).T if columns else np.zeros((len(frame), 0))


def get_labels(frame: Frame) -> ColumnNames:
    """The column labels of a frame: integers as they are, and other labels as text."""
    if hasattr(type(frame), "collect"):
        raise ValueError("x is a lazy frame: call its collect() first.")
    return tuple(
        int(label) if isinstance(label, numbers.Integral) else str(label) for label in frame.columns
    )


def _check_distinct(labels: ColumnNames, used: ColumnNames) -> None:
    counts = collections.Counter(labels)
    if repeated := [label for label in used if counts[label] > 1]:
        raise ValueError(f"The frame has several columns named {repeated[0]!r}: rename them.")


def _is_real_dtype(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf"


def _read_column(description: str, column: Series) -> np.ndarray:
    if str(column.dtype).lower().startswith(("categor", "enum")):
        raise ValueError(
            f"{description} is categorical, but must be numeric: encode it as indicator columns, "
            "or convert it to floats if its levels are measurements."
        )
    values = np.asarray(column)
    if values.dtype.kind in "cmM" or values.ndim != 1:
        raise ValueError(
            f"{description} contains {column.dtype} values; convert them to real numbers."
        )
    if values.dtype.kind in "biuf":
        return values
    is_missing = column.isna() if hasattr(column, "isna") else column.is_null()
    values = np.where(is_missing, np.nan, values.astype(object))
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError):
        index, item = find_non_numeric(values)
        raise ValueError(
            f"{description} must be numeric, but contains {item} in row {index[0]}; "
            "drop or encode it."
        ) from None


def unwrap_series[T](values: T) -> T | np.ndarray:
    """A Series as an array, so that categories may represent integer labels."""
    return np.asarray(values) if is_series(values) else values


def find_non_numeric(array: np.ndarray) -> tuple[tuple[int, ...], str]:
    """The index and a description of the first element that is not a real number."""
    for index, item in np.ndenumerate(array):
        try:
            float(item)
        except (TypeError, ValueError):
            return index, f"the text {str(item)!r}" if isinstance(item, str) else f"{item!r:.60}"
    return (), "a nested value"
