"""The benchmarks' worker, run with this interpreter instead of the peers' interpreter."""

import operator
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from benchmarks import peer_worker, timing
from benchmarks.peer_worker import PeerMethod, RemoteObject, call_in_worker


@pytest.fixture(autouse=True)
def use_this_interpreter(monkeypatch):
    monkeypatch.setattr(peer_worker, "PEER_PYTHON", Path(sys.executable))
    yield
    peer_worker.stop_worker()


def test_one_worker_keeps_state_across_output_and_errors():
    pid = call_in_worker(os.getpid)
    stored = RemoteObject(np.arange, 100_000)
    call_in_worker(os.write, 1, b"output of native code\n")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        call_in_worker(operator.truediv, 1, 0)
    assert_array_equal(PeerMethod(np.add, stored)(np.ones(100_000)), np.arange(100_000) + 1)
    assert call_in_worker(os.getpid) == pid != os.getpid()


def test_a_peer_is_timed_by_the_clock_of_the_worker(monkeypatch):
    monkeypatch.setattr(timing, "time", None)
    seconds, result = timing.time_call(PeerMethod(np.negative), np.ones(3))
    assert isinstance(seconds, float)
    assert_array_equal(result, -np.ones(3))


def test_a_crash_is_reported_and_the_next_call_starts_a_worker():
    with pytest.raises(RuntimeError, match="exited with status 3"):
        call_in_worker(os._exit, 3)
    assert call_in_worker(abs, -1) == 1


def test_a_missing_environment_names_the_command(monkeypatch, tmp_path):
    monkeypatch.setattr(peer_worker, "PEER_PYTHON", tmp_path / "python")
    with pytest.raises(RuntimeError, match="make benchmarks"):
        call_in_worker(abs, -1)
