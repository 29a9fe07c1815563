"""The inverse of `encoder`. It constructs only the schema's types and those passed in `code`."""

import collections
import functools
import importlib.util
from collections.abc import Mapping

import jax
import numpy as np
from jax.tree_util import Partial

from jaxstat._core.pytree import construct_unchecked
from jaxstat._core.serialization.scalars import (
    PANDAS_ARGUMENTS,
    SCALAR_TAGS,
    decode_scalar,
    make_pandas_scalar,
)
from jaxstat._core.serialization.schema import Fields, get_record_type
from jaxstat._core.user_code.callables import MissingCallable, StaticValue

# A run needs these functions only to resume.
OPTIONAL_CODE_NAMES = "kernel", "keeper"


class DeserializationError(ValueError):
    """An undamaged file cannot be loaded with these arguments or settings."""


class Decoder:
    """Decodes one value, given its `arrays` and the user's functions and classes in `code`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], code: Mapping[str, object]) -> None:
        self.arrays, self.code = arrays, code
        self.required_code: dict[str, str] = {}
        """The qualified name of each function or class that the value refers to."""

    def decode(self, node: object) -> object:
        """Return the value of `node`, whose first key is its tag."""
        if not isinstance(node, dict):
            return node
        fields = {name: self.decode(value) for name, value in node.get("fields", {}).items()}
        return self._decode_node(next(iter(node)), node, fields)

    def check_code(self) -> None:
        """After decoding, raise if `code` lacks a required name or has an unused one."""
        missing = {name: text for name, text in self.required_code.items() if name not in self.code}
        if not all(name.rstrip("_0123456789") in OPTIONAL_CODE_NAMES for name in missing):
            entries = ", ".join(f"{name!r}: {text}" for name, text in missing.items())
            raise DeserializationError(
                f"The value refers to your own code, which is not stored: pass code={{{entries}}}."
            )
        if unused := sorted(self.code.keys() - self.required_code.keys()):
            raise DeserializationError(
                f"code has {unused}, but the file takes {sorted(self.required_code)}."
            )

    def _decode_node(self, tag: str, node: dict, fields: Fields) -> object:
        content = node[tag]
        match tag:
            case "array":
                return self._decode_array(**node)
            case "key":
                return jax.random.wrap_key_data(self.decode(content), impl=node["impl"])  # type: ignore[arg-type]
            case "objects":
                items = map(self.decode, content["list"])
                return np.fromiter(items, object).reshape(node["shape"])
            case "list":
                return list(map(self.decode, content))
            case "tuple":
                return tuple(map(self.decode, content))
            case "dict" | "ordereddict":
                pairs = [(self.decode(key), self.decode(value)) for key, value in content]
                return dict(pairs) if tag == "dict" else collections.OrderedDict(pairs)
            case _ if tag in SCALAR_TAGS:
                return decode_scalar(tag, node)
            case "pandas" if content in PANDAS_ARGUMENTS:
                if importlib.util.find_spec("pandas") is None:
                    raise DeserializationError(
                        f"The value contains a pandas.{content}: install pandas."
                    )
                return make_pandas_scalar(content, fields)
            case "static":
                return StaticValue(self.decode(content))
            case "partial":
                function, arguments, keywords = map(self.decode, content)
                return Partial(function, *arguments, **keywords)  # type: ignore[arg-type,misc]
            case "record":
                return get_record_type(content).construct(fields)
            case "function":
                return get_record_type(content).python_type
            case "namedtuple":
                return _make_namedtuple_type(content, tuple(fields))(**fields)
            case "enum" | "instance":
                return self._construct_user_value(self.decode(content), node, fields)
            case "code":
                self.required_code[content] = node["qualified_name"]
                return self.code.get(content, MissingCallable(content, node["qualified_name"]))
        raise KeyError(tag)

    def _construct_user_value(self, user_type: object, node: dict, fields: Fields) -> object:
        if isinstance(user_type, MissingCallable):
            return user_type
        if not isinstance(user_type, type):
            raise DeserializationError(f"code must give a class, but gives {user_type!r}.")
        if "enum" in node:
            return user_type(self.decode(node["value"]))
        if issubclass(user_type, tuple):
            return user_type(**fields)
        return construct_unchecked(user_type, **fields)

    def _decode_array(self, array: str | None, shape: list, dtype: str, location: str) -> object:
        values = np.zeros(0, dtype) if array is None else self.arrays[array]
        values = np.asarray(values).view(dtype).reshape(shape)
        if location != "device":
            return values[()] if location == "scalar" else values
        if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
            raise DeserializationError(
                "The value was saved in 64 bits, which would be lost: turn on jax_enable_x64."
            )
        return jax.device_put(values)


@functools.cache
def _make_namedtuple_type(name: str, field_names: tuple[str, ...]) -> type:
    return collections.namedtuple(name, field_names)
