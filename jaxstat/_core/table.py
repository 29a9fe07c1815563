"""Printable tables of results."""

import dataclasses
import functools
import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, overload

import jax
import numpy as np
from jaxtyping import PyTree

from jaxstat._core.tracing import is_concrete

if TYPE_CHECKING:
    import pandas


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Named rows and columns. `table["mean"]` is a column, `table["mean", "weights[0]"]` a cell."""

    rows: tuple[str, ...]
    columns: dict[str, np.ndarray]
    formats: dict[str, str | Sequence[str]]
    """For each column a format specification, or one for each row."""

    @overload
    def __getitem__(self, key: str) -> np.ndarray: ...
    @overload
    def __getitem__(self, key: tuple[str, str]) -> np.generic: ...
    def __getitem__(self, key: str | tuple[str, str]) -> np.ndarray | np.generic:
        if isinstance(key, str):
            return self.columns[key]
        return self.columns[key[0]][self.rows.index(key[1])]

    def __len__(self) -> int:
        return len(self.rows)

    def to_pandas(self) -> "pandas.DataFrame":
        """As a DataFrame, with the rows' names as its index."""
        import pandas

        return pandas.DataFrame(self.columns, list(self.rows))

    def _format_cells(self) -> list[list[str]]:
        """Column by column, with a title first. Unprintable characters are escaped."""
        cells = [["", *self.rows]]
        for name, values in self.columns.items():
            formats = np.broadcast_to(self.formats[name], len(values))
            cells.append([name, *map(format, values, map(str, formats))])
        return [
            [cell if cell.isprintable() else ascii(cell)[1:-1] for cell in column]
            for column in cells
        ]

    def __repr__(self) -> str:
        text = []
        for index, column in enumerate(self._format_cells()):
            width = max(map(len, column))
            text.append([cell.rjust(width) if index else cell.ljust(width) for cell in column])
        return "\n".join("  ".join(row) for row in zip(*text, strict=True))

    def _repr_html_(self, caption: str = "") -> str:
        def format_row(cells: tuple[str, ...], tag: str) -> str:
            first, *others = map(html.escape, cells)
            return (
                f"<tr><th>{first}</th>{''.join(f'<{tag}>{cell}</{tag}>' for cell in others)}</tr>"
            )

        titles, *rows = zip(*self._format_cells(), strict=True)
        # The classes keep MathJax from reading dollar signs in users' names.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore">'
            f"<caption>{html.escape(caption)}</caption><thead>{format_row(titles, 'th')}</thead>"
            f"<tbody>{''.join(format_row(row, 'td') for row in rows)}</tbody></table>"
        )


class TableMixin:
    """A result with a `table`, which notebooks display and `to_pandas` converts."""

    @property
    def table(self) -> Table:
        raise NotImplementedError

    def to_pandas(self) -> "pandas.DataFrame":
        """The table as a DataFrame."""
        return self.table.to_pandas()

    def _is_unbatched(self) -> bool:
        """Whether this is one result, and not a batch of results from `vmap`."""
        raise NotImplementedError

    def _get_caption(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str | None:
        is_displayable = is_concrete(self) and self._is_unbatched()
        return self.table._repr_html_(self._get_caption()) if is_displayable else None

    def _make_table(self, rows: Iterable[object], columns: Mapping[str, object]) -> Table:
        """Return a table that shows floats with five significant digits."""
        if not self._is_unbatched():
            raise ValueError(f"This {type(self).__name__} is a batch: index it with jax.tree.map.")
        arrays = {name: np.asarray(values) for name, values in columns.items()}
        formats: dict[str, str | Sequence[str]] = {
            name: ".5g" if a.dtype.kind == "f" else "" for name, a in arrays.items()
        }
        return Table(tuple(map(str, rows)), arrays, formats)


def preserve_precision(method: Callable) -> Callable:
    """Decorate a method so that it runs under `jax.enable_x64` if the result has float64 leaves."""

    @functools.wraps(method)
    def call(result: object) -> object:
        arrays = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]
        with jax.enable_x64(jax.enable_x64.value or any(a.dtype == np.float64 for a in arrays)):
            return method(result)

    return call


def choose_number_formats(values: np.ndarray, errors: np.ndarray) -> list[str]:
    """Return formats that show each value down to the second significant digit of its error."""
    with np.errstate(divide="ignore", invalid="ignore"):
        leading_exponents, last_exponents = (
            np.floor(np.log10(np.abs(values))),
            np.floor(np.log10(errors)) - 1,
        )
    return [
        ".6g"
        if not np.isfinite(last)
        else f".{int(max(-last, 0))}f"
        if -7 < last < 6
        else f".{int(np.clip(leading - last, 1, 14))}e"
        for leading, last in zip(leading_exponents, last_exponents, strict=True)
    ]


def flatten_by_name(tree: PyTree, default: str) -> dict[str, PyTree]:
    """The leaves of a tree under their dotted paths; a bare array is called `default`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or default: leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def list_element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """`name[i, j]` for every element of a variable."""
    return [f"{name}{list(index) or ''}" for index in np.ndindex(shape)]
