"""How much memory this process may use. The defaults of the limits are shares of it."""

import os
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


@cache
def memory_bytes() -> int:
    """The least of the machine's, the container's and `ulimit`'s."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for file in _cgroup_files():
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(file.read_text()))
    return min(limit for limit in limits if limit > 0)


def _cgroup_files() -> list[Path]:
    """A limit may be on this process's group or on any above it, in either version's layout."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines}
    folders = {folder for group in groups for folder in (group, *group.parents)}
    return [_CGROUPS / folder / "memory.max" for folder in folders] + [
        _CGROUPS / "memory" / folder / "memory.limit_in_bytes" for folder in folders
    ]
