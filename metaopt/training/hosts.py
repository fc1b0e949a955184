"""Several processes that train one run: what they exchange, and how they fail together.

Process 0, the leader, alone reads and writes the run folder. Every process must call the
functions that exchange values, and in the same order.
"""

import contextlib
import ctypes
import itertools
import json
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt.runs import named_arrays
from metaopt.training.signals import Interrupted

T = TypeVar("T")

EXCHANGE_BYTES = 64 * 2**20  # The most that an exchange puts on a device at once.
_SMALLEST_PIECE = 2**12
_POLL_SECONDS = 0.2
_FAREWELL_SECONDS = 3.0
_FOREVER_MS = 2**31 - 1
_FAILURE, _SEEN = "metaopt/failure/", "metaopt/seen/"
_RESUME = "Run the same commands again to resume."
_barriers = itertools.count()
_watching = threading.Event()
_ending = threading.Lock()


def is_leader() -> bool:
    return jax.process_index() == 0


def largest(*values: int) -> list[int]:
    """The largest of each value over the processes."""
    if jax.process_count() == 1:
        return list(values)
    return _all_gather(np.array(values, np.int32)).max(axis=0).tolist()


def on_leader(function: Callable[[], T]) -> T:
    """Call a function on the leader alone. The others wait, and get its result too."""
    return gathered(function() if is_leader() else None)[0]  # type: ignore[return-value]


def gathered(value: T) -> list[T]:
    """Every process's value. It passes through the devices in pieces, so any size fits."""
    if jax.process_count() == 1:
        return [value]
    content = np.frombuffer(pickle.dumps(value), np.uint8)
    (blocks,) = largest(-(-len(content) // _SMALLEST_PIECE))
    longest = blocks * _SMALLEST_PIECE
    # Powers of two, so that few sizes are compiled.
    size = min(1 << longest.bit_length(), EXCHANGE_BYTES // jax.process_count())
    pieces = []
    for start in range(0, longest, size):
        own = content[start : start + size]
        pieces.append(_all_gather(np.pad(own, (0, size - len(own)))))
    return [pickle.loads(padded) for padded in np.concatenate(pieces, axis=1)]


def to_host(tree: Any) -> Any:
    """Sharded arrays as whole NumPy arrays, with random keys as their bits."""
    leaves, structure = jax.tree.flatten(jax.tree.map(named_arrays.plain, tree))
    if all(x.is_fully_addressable for x in leaves):
        # A copy: on CPU a view would be of a buffer that the next chunk is given to overwrite.
        return jax.tree.unflatten(structure, map(np.array, leaves))
    whole = [np.empty(x.shape, x.dtype) for x in leaves]
    own = [
        (number, shard.index, np.asarray(shard.data))
        for number, x in enumerate(leaves)
        for shard in x.addressable_shards
    ]
    for number, index, data in itertools.chain.from_iterable(gathered(own)):
        whole[number][index] = data
    return jax.tree.unflatten(structure, whole)


def _all_gather(array: np.ndarray) -> np.ndarray:
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array)


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """In a cluster, an error in any process ends all of them, with its message.

    The others may be waiting inside compiled code, which no exception can leave, so they exit
    from a thread. Without an error, all leave the block together, however long one of them takes.
    """
    # JAX has no public way to its coordinator's store, which works while devices are blocked.
    from jax._src.distributed import global_state

    if global_state.client is None or global_state.num_processes == 1 or _watching.is_set():
        yield
        return
    watch = _Watch(global_state.client, global_state.process_id, global_state.num_processes)
    _watching.set()
    thread = threading.Thread(target=watch.poll, daemon=True)
    thread.start()
    with _on_abort(watch.aborted):
        try:
            try:
                yield
            except Interrupted:  # Every process has agreed to stop.
                watch.wait_for_all()
                raise
            watch.wait_for_all()
        except Interrupted:
            raise
        except BaseException as error:
            watch.announce(error)
        finally:
            _watching.clear()
            thread.join()


@contextlib.contextmanager
def _on_abort(handler: Callable[[], None]) -> Iterator[None]:
    """JAX calls `abort` from a thread of its own, which a Python signal handler is too late for."""
    install = ctypes.CDLL(None).signal
    install.argtypes, install.restype = [ctypes.c_int, ctypes.c_void_p], ctypes.c_void_p
    callback = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: handler())
    before = install(signal.SIGABRT, callback)
    try:
        yield
    finally:
        install(signal.SIGABRT, before)


class _Watch:
    """One process's line to the coordinator, which runs inside the leader."""

    def __init__(self, client: Any, process: int, processes: int) -> None:
        self._client, self._process, self._processes = client, process, processes

    def wait_for_all(self) -> None:
        self._client.wait_at_barrier(f"metaopt/barrier/{next(_barriers)}", _FOREVER_MS)

    def poll(self) -> None:
        while _watching.is_set():
            if failure := self._first_failure():
                self._end(*failure)
            time.sleep(_POLL_SECONDS)

    def announce(self, error: BaseException) -> NoReturn:
        if earlier := self._first_failure():  # This error is then only its echo.
            self._end(*earlier)
        cause = str(error)
        if _is_lost_connection(error):
            print(cause.splitlines()[0], file=sys.stderr)
            cause = f"a peer has died. {_RESUME}"
        elif not isinstance(error, UsageError | OSError):
            traceback.print_exception(error)
            cause = f"{type(error).__name__}: {error}"
        failure = f"process {self._process} stopped: {cause}", 1 + isinstance(error, UsageError)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._client.key_value_set(f"{_FAILURE}{self._process}", json.dumps(failure))
        self._end(*failure)

    def aborted(self) -> None:
        self._end(f"JAX aborted this process, as it does when a peer has died. {_RESUME}", 1)

    def _first_failure(self) -> tuple[str, int] | None:
        try:
            entries = self._client.key_value_dir_get(_FAILURE)
        except jax.errors.JaxRuntimeError:
            return f"a peer has died: process 0. {_RESUME}", 1
        return json.loads(entries[0][1]) if entries else None

    def _end(self, message: str, status: int) -> NoReturn:
        with _ending:  # The other thread waits here until the process is gone.
            farewell = threading.Thread(target=self._take_leave, daemon=True)
            farewell.start()
            farewell.join(_FAREWELL_SECONDS)  # The coordinator may never answer.
            print(f"metaopt: {message}", file=sys.stderr, flush=True)  # After JAX's own lines.
            os._exit(status)  # A normal exit would wait for the others at JAX's own barrier.

    def _take_leave(self) -> None:
        """The leader stays until the others have read why they end."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._client.key_value_set(f"{_SEEN}{self._process}", "")
            everyone = self._process != 0
            while not everyone:
                everyone = len(self._client.key_value_dir_get(_SEEN)) == self._processes
                time.sleep(_POLL_SECONDS)  # JAX aborts any that the leader's exit overtakes.


def _is_lost_connection(error: BaseException) -> bool:
    """A failed collective is a ValueError or a runtime error, depending on where it surfaces."""
    is_jax = isinstance(error, jax.errors.JaxRuntimeError) or type(error) is ValueError
    return is_jax and bool(re.search(r"Gloo|NCCL|UNAVAILABLE|oordination ?[sS]ervice", str(error)))
