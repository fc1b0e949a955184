"""Compiled programs on disk, in the folder of JAX's compilation cache.

JAX's own entries are found by a program's text, so they spare no tracing, and it stores no program
that calls the host. An entry here holds those calls too. It lists the source files that were loaded
when it was made, and counts only while all of them are unchanged.
"""

import dataclasses
import hashlib
import io
import logging
import os
import pickle
import re
import sys
import threading
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np
from jax._src import compilation_cache
from jaxlib import xla_client

from metaopt._utils import compiler, file_access, program_keys
from metaopt._utils.files import write_atomically

_LOG = logging.getLogger(__name__)
# How a 64-bit object file begins on Linux and on macOS.
_MACHINE_CODE = re.compile(rb"\x7fELF\x02\x01\x01|\xcf\xfa\xed\xfe[\x07\x0c]\x00\x00\x01")


class Program(NamedTuple):
    """A compiled program, with the entry of JAX's cache that it may have been loaded from."""

    compiled: jax.stages.Compiled
    origin: Path | None = None

    @classmethod
    def of(cls, lowered: jax.stages.Lowered, options: dict[str, Any] | None = None) -> "Program":
        opened, thread = [], threading.get_ident()

        def note(path: Path, _: bool) -> None:
            if threading.get_ident() == thread and path.name.endswith("-cache"):
                opened.append(path)

        with file_access.listening(note):
            return cls(lowered.compile(options or None), *opened[:1])

    def serialised(self) -> bytes:
        """XLA leaves the machine code out of a program that it has loaded, and fails to run it."""
        executable: Any = self.compiled.runtime_executable()
        code = executable.client.serialize_executable(executable)
        if self.origin and not _MACHINE_CODE.search(code):
            entry = compilation_cache.decompress_executable(self.origin.read_bytes())
            code = compilation_cache.extract_executable_and_time(entry)[0]
        if not _MACHINE_CODE.search(code):
            raise pickle.PicklingError("The program's machine code is not to be had.")
        return code


def place_of(name: str, key: str) -> Path | None:
    """The file of an entry, or None where there is no local cache of programs for a CPU."""
    options = jax.config.values
    folder = options["jax_enable_compilation_cache"] and options["jax_compilation_cache_dir"]
    if not folder or "://" in folder or jax.default_backend() != "cpu":
        return None
    processor = xla_client.get_topology_for_devices(jax.devices()).fingerprint()
    identity = key, processor, sys.version, sys.prefix, __file__, jax.__file__
    return Path(folder, f"{name}-{hashlib.sha256(repr(identity).encode()).hexdigest()}-program")


def read(path: Path) -> tuple[Any, dict[str, str]] | None:
    """The value and its `code_state`, or None if the entry is missing, outdated or damaged."""
    try:
        content = io.BytesIO(zlib.decompress(path.read_bytes()))
        stamps, state = pickle.load(content)
        if _stamps(stamps) == stamps and program_keys.is_current(state):
            return _Reader(content).load(), state
    except Exception as error:  # Whatever the cause, the program can be built again.
        _LOG.debug("%s is not used: %r", path, error)
    return None


def write(path: Path, value: Any, state: dict[str, str]) -> None:
    try:
        content = io.BytesIO()
        pickle.dump((_stamps(program_keys.source_files()), state), content)
        _Writer(content).dump(value)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, zlib.compress(content.getvalue(), 1))
    except Exception as error:  # A full disk, or a JAX that keeps its programs in another way.
        _LOG.debug("%s is not stored: %r", path, error)


def pickled(value: Any) -> bytes:
    """Equal values give equal bytes, whichever of their parts are one object."""
    content = io.BytesIO()
    writer = _Writer(content)
    writer.fast = True
    writer.dump(value)
    return content.getvalue()


def unpickled(content: bytes) -> Any:
    return _Reader(io.BytesIO(content)).load()


def _stamps(files: Iterable[str]) -> dict[str, tuple[int, int, int]]:
    stamps = {}
    for file in files:
        status = os.stat(file)  # noqa: PTH116  A thousand Paths would triple the time.
        if status.st_ctime_ns >= compiler.IMPORTED_AT:
            raise program_keys.ForeignError(f"{file} may have changed since it was imported")
        stamps[file] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


class _Writer(cloudpickle.Pickler):
    """As `jax.experimental.serialize_executable`, which cannot keep calls to the host."""

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, jax.Device):
            return "device", value.id
        if isinstance(value, xla_client.Client):
            return ("client",)
        if not isinstance(value, Program):
            return None
        compiled: Any = value.compiled
        parts = compiled._executable._unloaded_executable
        if parts.keepalive or parts.mut or compiled._params.const_args:
            raise pickle.PicklingError("The program refers to objects of this process.")
        fields = {field.name: getattr(parts, field.name) for field in dataclasses.fields(parts)}
        fields |= {"device_list": tuple(parts.device_list), "xla_executable": value.serialised()}
        arguments = jax.tree.flatten(compiled.args_info)
        return "program", type(parts), fields, arguments, compiled.out_tree


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found: Any = super().find_class(module, name)
        if any(base.__name__ == "Jittable" for base in getattr(found, "__mro__", ())):
            found.__new__(found)  # distrax registers a class as a pytree with its first instance.
        return found

    def persistent_load(self, stored: tuple[Any, ...]) -> Any:
        kind, *details = stored
        if kind == "device":
            return {device.id: device for device in jax.devices()}[details[0]]
        return jax.devices()[0].client if kind == "client" else _loaded(*details)


def _loaded(parts: type, fields: dict[str, Any], arguments: Any, out_tree: Any) -> Program:
    code, devices = fields["xla_executable"], xla_client.DeviceList(fields["device_list"])
    if b"lapack_" in code:  # JAX finds LAPACK's routines only as it first lowers a call to one.
        jax.jit(jax.numpy.linalg.cholesky).lower(np.ones((1, 1), np.float32))
    executable = fields["backend"].deserialize_executable(
        code, devices, None, fields["host_callbacks"]
    )
    loaded = parts(**fields | {"xla_executable": executable, "device_list": devices}).load()
    return Program(jax.stages.Compiled(loaded, [], jax.tree.unflatten(*arguments[::-1]), out_tree))
