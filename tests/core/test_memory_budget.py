"""Reservations within one job, and the limits of control groups."""

import math

import numpy as np
import pytest

from lowdim._core import memory
from lowdim._core.cgroups import read_cgroup_headroom


@pytest.fixture
def available_bytes(monkeypatch):
    """Return a list whose one item is the available memory."""
    sizes = [10e9]
    monkeypatch.setattr(memory, "get_available_memory", lambda: sizes[0])
    with memory.limit_memory(None):
        yield sizes


def test_allocated_memory_is_not_counted_twice(available_bytes):
    memory.require_memory(6e9, "A job", "")
    available_bytes[0] -= 5e9
    memory.require_additional_memory(2e9, "A job", "", owner := np.zeros(1))
    assert memory.try_allocate_optional(3e9, lambda: owner) is None
    with pytest.raises(MemoryError, match=r"needs about 11\.0 GB .* only 10\.0 GB"):
        memory.require_additional_memory(3e9, "A job", "")


def test_a_small_first_reservation_is_not_counted_twice(available_bytes):
    memory.require_memory(60e6, "A job", "")
    available_bytes[0] = 100e6
    memory.require_additional_memory(90e6, "A job", "")
    with pytest.raises(MemoryError, match="only 160 MB"):
        memory.require_additional_memory(110e6, "A job", "")


def test_a_reservation_ends_with_its_owner(available_bytes):
    memory.require_additional_memory(6e9, "A job", "", np.zeros(1))
    cache = memory.try_allocate_optional(6e9, lambda: np.zeros(1))
    assert cache is not None
    with pytest.raises(MemoryError, match=r"needs about 12\.0 GB"):
        memory.require_additional_memory(6e9, "A job", "")
    del cache
    memory.require_additional_memory(6e9, "A job", "")


@pytest.mark.parametrize(
    ("membership", "mount", "limit_file", "usage"),
    [
        ("0::{}", "cgroup2 cgroup2 rw", "memory.max", "anon 1000\nshmem 200\nfile 3000"),
        (
            "4:memory:{}\n1:cpu:/\n0::/",
            "cgroup cgroup rw,memory",
            "memory.limit_in_bytes",
            "total_rss 1000\ntotal_shmem 200\ntotal_cache 3000",
        ),
    ],
    ids=["v2", "v1"],
)
@pytest.mark.parametrize("root", ["/", "/container"])
def test_process_cgroup_and_its_ancestors_limit_memory(
    root, membership, mount, limit_file, usage, tmp_path
):
    def set_limit(path, limit):
        (directory := tmp_path / "mount" / path).mkdir(parents=True, exist_ok=True)
        (directory / limit_file).write_text(f"{limit}\n")
        (directory / "memory.stat").write_text(usage)

    assert read_cgroup_headroom(tmp_path) == math.inf
    (tmp_path / "cgroup").write_text(membership.format(f"{root.rstrip('/')}/user/job"))
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {tmp_path}/mount rw shared:9 - {mount}")
    set_limit("user/sibling", 2000)
    set_limit("user/job", "max")
    assert read_cgroup_headroom(tmp_path) == math.inf
    for path, limit in [("user/job", 9000), ("user", 7000), ("", 5000)]:
        set_limit(path, limit)
        assert read_cgroup_headroom(tmp_path) == limit - 1200


def test_available_memory_respects_the_cgroup(monkeypatch):
    monkeypatch.setattr(memory, "read_cgroup_headroom", lambda: 3800)
    assert memory.get_available_memory() == 3800
