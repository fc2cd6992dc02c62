"""A container's limits on CPU time and memory, from cgroup v1 or v2."""

from collections.abc import Iterator
from pathlib import Path

from ssd_kernels.system import read_system_file

_UNLIMITED = 2**60  # v1 writes "no limit" as a huge number


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's group and every ancestor, since each one's limit binds."""
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(group.lstrip("/"))
            yield from (mount / each for each in (relative, *relative.parents))


def cpu_quota(root: Path) -> float | None:
    quotas = []
    for group in _groups(root, "cpu"):
        v1_files = (group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        words = read_system_file(group / "cpu.max").split() or [read_system_file(path) for path in v1_files]
        if all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yields each limit on a group's memory, and the bytes still free under it.

    Past `memory.high` a process is not killed, but it is throttled until it is of no use.
    """
    for group in _groups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = read_system_file(group / name)
            if limit.isdigit() and int(limit) < _UNLIMITED:
                used = _read_either(group, "memory.current", "memory.usage_in_bytes")
                held = max(0, int(used or 0) - _file_cache(group))
                yield int(limit), max(0, int(limit) - held)


def _read_either(group: Path, v2_name: str, v1_name: str) -> str:
    return read_system_file(group / v2_name) or read_system_file(group / v1_name)


def _file_cache(group: Path) -> int:
    """Returns the bytes of cached files, such as a checkpoint, which count as used but can be freed."""
    counts = dict(line.split() for line in read_system_file(group / "memory.stat").splitlines())
    names = ("active_file", "inactive_file")
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in names)
