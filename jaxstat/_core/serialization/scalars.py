"""The standard library's and pandas's scalar types that labels may have, as JSON nodes."""

import datetime
import decimal
import fractions
import operator
import uuid
import zoneinfo
from collections.abc import Callable

TIME_TYPES: dict[str, type[datetime.date | datetime.time]] = {
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
}
TEXT_TYPES = {"Decimal": decimal.Decimal, "Fraction": fractions.Fraction, "UUID": uuid.UUID}
SCALAR_TAGS = "bytes", "complex", "timedelta", *TIME_TYPES, *TEXT_TYPES

# For each pandas scalar type, the arguments of its constructor.
PANDAS_ARGUMENTS: dict[str, dict[str, Callable]] = {
    "Timestamp": {
        "ts_input": operator.methodcaller("isoformat"),
        "unit": operator.attrgetter("unit"),
        "tz": lambda time: getattr(time.tzinfo, "key", None),
    },
    "Timedelta": {"value": operator.methodcaller("to_timedelta64")},
    "Period": {"ordinal": operator.attrgetter("ordinal"), "freq": operator.attrgetter("freqstr")},
    "Interval": {name: operator.attrgetter(name) for name in ("left", "right", "closed")},
}


def encode_scalar(value: object) -> dict[str, object] | None:
    """Return the node of a standard library scalar; None for other types, and for subclasses."""
    value_type = type(value)
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if type(value) is complex:
        return {"complex": [value.real, value.imag]}
    if type(value) is datetime.timedelta:
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, datetime.date | datetime.time) and value_type in TIME_TYPES.values():
        zone = getattr(getattr(value, "tzinfo", None), "key", None)
        return {value_type.__name__: value.isoformat(), "zone": zone}
    return {value_type.__name__: str(value)} if value_type in TEXT_TYPES.values() else None


def decode_scalar(tag: str, node: dict) -> object:
    """Invert `encode_scalar`."""
    match tag:
        case "bytes":
            return bytes.fromhex(node[tag])
        case "complex":
            return complex(*node[tag])
        case "timedelta":
            return datetime.timedelta(*node[tag])
        case _ if tag in TEXT_TYPES:
            return TEXT_TYPES[tag](node[tag])
    time = TIME_TYPES[tag].fromisoformat(node[tag])
    if node["zone"] is None:
        return time
    zone = zoneinfo.ZoneInfo(node["zone"])
    if isinstance(time, datetime.datetime):
        return time.astimezone(zone)
    return time.replace(tzinfo=zone)  # type: ignore[call-arg]


def get_pandas_arguments(value: object) -> dict[str, object] | None:
    """Return the constructor's arguments of a pandas scalar, or None for any other value."""
    value_type = type(value)
    if not value_type.__module__.startswith("pandas"):
        return None
    getters = PANDAS_ARGUMENTS.get(value_type.__name__)
    return None if getters is None else {name: get(value) for name, get in getters.items()}


def make_pandas_scalar(type_name: str, arguments: dict[str, object]) -> object:
    """Invert `get_pandas_arguments`."""
    import pandas

    if type_name != "Timestamp":
        return getattr(pandas, type_name)(**arguments)
    time = pandas.Timestamp(arguments["ts_input"]).as_unit(arguments["unit"])
    return time.tz_convert(arguments["tz"]) if arguments["tz"] else time
