"""Remote procedure calls to a persistent process in the peers' Python environment.

Functions are pickled by name, so they must be defined in a module that does not import lowdim.
"""

import atexit
import functools
import itertools
import os
import pickle
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PEER_PYTHON = ROOT / ".venv-peers/bin/python"

_objects: dict[int, Any] = {}  # In the worker: the value of each `RemoteObject`.
_keys = itertools.count()


def get_peer_python() -> Path:
    """Return the interpreter of the peers' environment."""
    if not PEER_PYTHON.exists():
        raise RuntimeError(f"{PEER_PYTHON} does not exist. `make benchmarks` creates it.")
    return PEER_PYTHON


def serve_requests() -> None:
    """Run each call from standard input, and respond with (traceback or None, return value)."""
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A peer's output, even from native code, must not corrupt the responses.
    warnings.simplefilter("ignore")
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            response = pickle.dumps((None, function(*arguments)), protocol=5)
        except Exception:
            response = pickle.dumps((traceback.format_exc(), None))
        responses.write(response)
        responses.flush()
        del function, arguments, response  # lowdim runs next, and may need the memory.


@functools.cache
def _start_worker() -> subprocess.Popen[bytes]:
    command = [get_peer_python(), "-c", f"import {__name__} as worker; worker.serve_requests()"]
    worker = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(stop_worker)
    return worker


def stop_worker() -> None:
    """Kill the worker, if it is running. The next call starts another."""
    if _start_worker.cache_info().currsize:
        (worker := _start_worker()).kill()
        worker.communicate()
        _start_worker.cache_clear()


def call_in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, evaluated in the worker."""
    worker, request = _start_worker(), pickle.dumps((function, arguments), protocol=5)
    try:
        worker.stdin.write(request)
        worker.stdin.flush()
        error, result = pickle.load(worker.stdout)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        stop_worker()
        raise RuntimeError(f"The peers' worker exited with status {worker.returncode}.") from None
    if error is not None:
        raise RuntimeError(f"A peer failed:\n{error}")
    return result


class PeerMethod:
    """Like `functools.partial`, but it runs in the worker, where `time_call` also times it."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        self.function = functools.partial(function, *arguments, **keywords)

    def __call__(self, X: Any) -> Any:
        return call_in_worker(self.function, X)


class RemoteObject:
    """The result of a call, such as a fitted model, which stays in the worker until it exits.

    As an argument of a later call, it is replaced by that result.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.key = next(_keys)
        call_in_worker(_store_object, self.key, function, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_object, (self.key,)


def _store_object(key: int, function: Callable[..., Any], *arguments: Any) -> None:
    _objects[key] = function(*arguments)


def _get_object(key: int) -> Any:
    return _objects[key]
