"""Values as a JSON tree of tagged nodes, and the plain arrays to which the nodes refer."""

import collections
import dataclasses
import enum

import jax
import numpy as np
from jax.tree_util import Partial

from jaxstat._core.serialization.scalars import encode_scalar, get_pandas_arguments
from jaxstat._core.serialization.schema import Fields, find_record_type
from jaxstat._core.tracing import is_concrete, is_key
from jaxstat._core.user_code.callables import MissingCallable, StaticValue

JSON_TYPES = type(None), bool, int, float, str


class Encoder:
    """Encodes one value, and collects its arrays in `arrays`."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.user_code: dict[str, object] = {}

    def encode(self, value: object, field_name: str) -> object:
        """Return the node of `value`. `field_name` names it in errors and in `load(code=...)`."""
        value_type = type(value)
        if value_type in JSON_TYPES:
            return value
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return self._encode_array(value, field_name)
        if type(value) is list or type(value) is tuple:
            return {value_type.__name__: [self.encode(item, field_name) for item in value]}
        if type(value) is dict or type(value) is collections.OrderedDict:
            pairs = [
                [self.encode(key, field_name), self.encode(item, str(key))]
                for key, item in value.items()
            ]
            return {value_type.__name__.lower(): pairs}
        if (node := encode_scalar(value)) is not None:
            return node
        if (arguments := get_pandas_arguments(value)) is not None:
            return {"pandas": value_type.__name__, "fields": self._encode_fields(arguments)}
        if isinstance(value, enum.Enum):
            enum_type = self._encode_code(value_type, value_type.__name__)
            return {"enum": enum_type, "value": self.encode(value.value, field_name)}
        if isinstance(value, StaticValue):
            return {"static": self._encode_code(value.value, field_name)}
        if isinstance(value, Partial):
            parts = value.func, value.args, value.keywords
            return {"partial": [self.encode(part, field_name) for part in parts]}
        if (record_type := find_record_type(value_type)) is not None:
            fields = self._encode_fields(record_type.get_fields(value))
            return {"record": record_type.tag, "fields": fields}
        return self._encode_user_value(value, field_name)

    def _encode_user_value(self, value: object, field_name: str) -> object:
        value_type, is_leaf = type(value), jax.tree_util.all_leaves([value])
        type_name = value_type.__name__
        if callable(value) and is_leaf:
            return self._encode_code(value, field_name)
        fields = None
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            fields = value._asdict()
            members = {name for name in vars(value_type) if name == "__call__" or name[0] != "_"}
            if members <= set(fields) and value_type.__bases__ == (tuple,):
                return {"namedtuple": type_name, "fields": self._encode_fields(fields)}
        elif dataclasses.is_dataclass(value) and not is_leaf:
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if fields is None or value_type.__module__.startswith("jaxstat."):
            raise ValueError(
                f"{field_name} is a {type_name}, which cannot be saved. Use arrays, numbers or "
                "text, in dicts, lists, tuples or dataclasses that are pytrees."
            )
        user_type = self._encode_code(value_type, type_name)
        return {"instance": user_type, "fields": self._encode_fields(fields)}

    def _encode_fields(self, fields: Fields) -> Fields:
        return {name: self.encode(value, name) for name, value in fields.items()}

    def _encode_code(self, code: object, field_name: str) -> dict[str, str]:
        """Return a reference to a function or class. Code itself is never stored."""
        if isinstance(code, MissingCallable):
            return {"code": code.name, "qualified_name": code.qualified_name}
        if (record_type := find_record_type(code)) is not None:
            return {"function": record_type.tag}
        name, suffix = field_name, 1
        while self.user_code.setdefault(name, code) is not code:
            name = f"{field_name}_{(suffix := suffix + 1)}"
        qualified_name = getattr(code, "__qualname__", type(code).__qualname__)
        return {"code": name, "qualified_name": qualified_name}

    def _encode_array(self, value: jax.Array | np.ndarray | np.generic, field_name: str) -> Fields:
        if not is_concrete(value):
            raise ValueError("A value can be saved only outside jit, vmap and grad.")
        if isinstance(value, jax.Array) and is_key(value):
            key_data = self.encode(jax.random.key_data(value), field_name)
            return {"key": key_data, "impl": str(jax.random.key_impl(value))}
        if np.ma.isMaskedArray(value):
            raise ValueError(
                f"{field_name} is a masked array, which cannot be saved: fill it first."
            )
        array = np.asarray(value)
        if array.dtype.kind in "OT":
            items = self.encode(array.ravel().tolist(), field_name)
            return {"objects": items, "shape": array.shape}
        if array.dtype.names:
            raise ValueError(f"{field_name} is a structured array, which cannot be saved.")
        location = "scalar" if isinstance(value, np.generic) else "host"
        # JAX's extra dtypes, such as bfloat16, have no NumPy type string.
        is_numpy_dtype = array.dtype.kind != "V" and array.dtype.isbuiltin != 2
        name = f"a{len(self.arrays)}" if array.size else None
        if name is not None:
            is_numeric = is_numpy_dtype and array.dtype.kind in "biufc"
            self.arrays[name] = array if is_numeric else array.ravel().view(np.uint8)
        return {
            "array": name,
            "shape": array.shape,
            "dtype": array.dtype.str if is_numpy_dtype else array.dtype.name,
            "location": "device" if isinstance(value, jax.Array) else location,
        }
