"""The integer encoding of labels of any type."""

import numpy as np

from jaxstat._core.tracing import is_concrete


def encode_labels(
    name: str, labels: object, used: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct labels in sorted order, and the index of each row's label.

    Rows that are not `used` may contain any value, and get the label of a used row.
    """
    if not is_concrete(labels):
        raise ValueError(f"{name} sets array sizes, so it must be read outside jit and vmap.")
    values = np.asarray(labels)
    if values.dtype.kind in "SU" and isinstance(labels, list | tuple):
        values = np.asarray(labels, object)  # NumPy would make text of any number or NaN in it.
    if values.dtype.kind == "T":  # A StringDType, which may contain missing values of any type.
        values = values.astype(object)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or not len(values):
        raise ValueError(f"{name} must have one label per row, but has shape {values.shape}.")
    if used is not None:
        values = values[np.where(used, np.arange(len(values)), used.argmax())]
    check_not_missing(name, values)
    if values.dtype.kind == "O" and len(set(map(type, values))) == 1 and np.isscalar(values[0]):
        values = np.array(values.tolist())
    try:
        return np.unique(values, return_inverse=True)
    except TypeError:
        type_names = sorted({type(item).__name__ for item in values})
        raise ValueError(
            f"{name} mixes labels of types {type_names}: make them one type."
        ) from None


def check_not_missing(name: str, values: np.ndarray) -> None:
    """Raise `ValueError` at the first None, NaN, NaT or pandas NA."""
    if values.dtype.kind == "O":
        # Comparing NA gives NA, which is no bool.
        comparisons = [item is not None and item == item for item in values.ravel()]
        is_missing = np.array(
            [not (isinstance(result, bool | np.bool_) and result) for result in comparisons]
        )
    else:
        is_missing = values != values
    if is_missing.any():
        raise ValueError(
            f"{name}[{is_missing.argmax()}] is missing: give it a value or drop the row."
        )
