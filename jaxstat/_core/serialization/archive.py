"""Saved files: a NumPy archive of a value's arrays and of the JSON document that refers to them."""

import contextlib
import json
import os
import re
import secrets
import stat
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import PyTree

from jaxstat._core.serialization.decoder import Decoder, DeserializationError
from jaxstat._core.serialization.encoder import Encoder
from jaxstat._core.serialization.migrate_v1 import Version1Decoder
from jaxstat._core.serialization.schema import FORMAT_VERSION

DECODERS = {1: Version1Decoder, FORMAT_VERSION: Decoder}


def pack_value(value: object) -> dict[str, np.ndarray]:
    """Return `value` as named arrays, of which "document" is UTF-8 JSON."""
    encoder = Encoder()
    node = encoder.encode(value, "value")
    document = json.dumps({"format": "jaxstat", "version": FORMAT_VERSION, "value": node})
    return encoder.arrays | {"document": np.frombuffer(document.encode(), np.uint8)}


def unpack_value(arrays: Mapping[str, np.ndarray], code: Mapping[str, object]) -> PyTree:
    """Invert `pack_value`, for any released format version."""
    document = json.loads(arrays["document"].tobytes())
    if document["version"] not in DECODERS:
        raise DeserializationError(
            f"It has format version {document['version']}, but this jaxstat reads up to version "
            f"{FORMAT_VERSION}: upgrade jaxstat."
        )
    decoder = DECODERS[document["version"]](arrays, code)
    value = decoder.decode(document["value"])
    decoder.check_code()
    return value


def save(path: str | os.PathLike[str], value: object) -> None:
    """Write a model, a result, or dicts, lists and tuples of them and of arrays, to one file.

    An existing file is replaced atomically. Temporary files that a killed save to `path` left are
    then removed.

    Args:
        path: a local file, in a directory that exists.
        value: what to save. Of your own functions and classes, only the names are stored.

    Raises:
        ValueError: if `value` contains a type that cannot be saved, or a traced array.
        OSError: if the file cannot be written.
    """
    target = _validate_file_path(path).resolve()
    arrays = pack_value(value)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The directory {target.parent} does not exist.")
    prefix = f".jaxstat-{zlib.crc32(os.fsencode(target.name)):08x}-"
    temporary = target.with_name(f"{prefix}{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("wb") as file:
            if target.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        try:
            temporary.replace(target)
        except FileNotFoundError:
            # A concurrent save to this path finished first and removed it, and counts as later.
            if not target.exists():
                raise
    finally:
        temporary.unlink(missing_ok=True)
    for stale in target.parent.glob(f"{prefix}*.tmp"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            stale.unlink()


def load(path: str | os.PathLike[str], *, code: Mapping[str, object] | None = None) -> PyTree:
    """Read a file that `save` wrote, in this or an earlier format. It runs no code from the file.

    Args:
        path: a local file.
        code: your own functions and classes that the value refers to, by name, such as
            `{"apply": apply}` for a `Gradient` learner's.

    Returns:
        The saved value.

    Raises:
        ValueError: if the file is damaged, or `code` lacks a name, which the message then lists.
    """
    if not isinstance(code, Mapping | None):
        raise ValueError("code must be a dict of name: function or class.")
    with _validate_file_path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                if archive.zip.testzip() is not None:  # type: ignore[union-attr]
                    raise zipfile.BadZipFile
                return unpack_value(archive, code or {})
        except DeserializationError as error:
            raise ValueError(f"{path} cannot be opened. {error}") from None
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{path} is damaged, or was not written by jaxstat.save.") from error


def _validate_file_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path comes first and must name a file, not a {type(path).__name__}.")
    return validate_local_path("path", path)


def validate_local_path(name: str, path: str | os.PathLike[str]) -> Path:
    """Return `path` as a `Path`. Reject a URL, which `Path` would read as a relative path."""
    if re.match(r"[A-Za-z][\w+.-]+:/", str(path)):
        raise ValueError(
            f"{name} is the URL {str(path)!r}, but must be a local path: mount the storage, or "
            "write locally and copy the result."
        )
    return Path(path).expanduser()
