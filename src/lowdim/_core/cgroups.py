"""The memory that the Linux control groups of this process still allow, under v1 and v2."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# By file system type: the limit's file, and the fields of memory.stat that cannot be reclaimed.
_CONTROLLER_FILES = {
    "cgroup2": ("memory.max", ("anon", "shmem")),
    "cgroup": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def _find_cgroups(process_directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the type and directory of the process's memory cgroup and of its visible ancestors."""
    paths = {}
    for line in (process_directory / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process_directory / "mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = line.split(" ")
        root, mount_point, file_system, options = fields[3], fields[4], fields[-3], fields[-1]
        has_memory = file_system == "cgroup2" or "memory" in options.split(",")
        if has_memory and file_system in paths and paths[file_system].is_relative_to(root):
            relative = paths[file_system].relative_to(root)
            for ancestor in (relative, *relative.parents):
                yield file_system, Path(mount_point, ancestor)


def read_cgroup_headroom(process_directory: Path = Path("/proc/self")) -> float:
    """Return the smallest difference between a limit and its usage, or infinity without a limit."""
    headroom = math.inf
    if not (process_directory / "cgroup").exists():
        return headroom
    for file_system, directory in _find_cgroups(process_directory):
        limit_file, usage_fields = _CONTROLLER_FILES[file_system]
        try:
            limit = int((directory / limit_file).read_text())
            usage = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
        except OSError, ValueError:  # The controller is disabled, or the limit is "max".
            continue
        headroom = min(headroom, limit - sum(int(usage.get(name, 0)) for name in usage_fields))
    return max(headroom, 0)
