"""Tell listeners of each file that Python code opens, through an audit hook."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

# Gets the path as it was spelt, and whether it is opened for writing. It may raise to refuse it.
Listener = Callable[[Path, bool], None]

_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_CREAT
_listeners: list[Listener] = []
_threads_in_listeners: set[int] = set()


def add_listener(listener: Listener) -> None:
    _install_hook()
    _listeners.append(listener)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    add_listener(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_audit)


def _on_audit(event: str, arguments: tuple) -> None:
    if event != "open" or isinstance(arguments[0], int):
        return
    thread, opener = threading.get_ident(), sys._getframe().f_back
    quotes_a_line = opener and opener.f_globals.get("__name__") == "tokenize"  # As in a traceback.
    if quotes_a_line or thread in _threads_in_listeners:
        return
    _threads_in_listeners.add(thread)
    try:
        for listener in list(_listeners):
            listener(Path(os.fsdecode(arguments[0])), bool(arguments[2] & _WRITES))
    finally:
        _threads_in_listeners.remove(thread)
