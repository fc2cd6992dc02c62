"""A container's limits on CPU time and memory, from cgroup v1 or v2."""

from collections.abc import Iterator
from pathlib import Path

_UNLIMITED = 2**60  # v1 writes "no limit" as a huge number


def read_text(path: Path) -> str:
    """The text of a /proc or /sys file, or nothing where this system lacks it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and every ancestor, since each one's limit binds."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(group.lstrip("/"))
            yield from (mount / each for each in (relative, *relative.parents))


def cpu_quota(root: Path) -> float | None:
    quotas = []
    for group in _groups(root, "cpu"):
        words = read_text(group / "cpu.max").split() or [
            read_text(group / "cpu.cfs_quota_us"),
            read_text(group / "cpu.cfs_period_us"),
        ]
        if all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yields the limit, and the bytes still free under it, of each group that has a memory limit."""
    for group in _groups(root, "memory"):
        limit = read_text(group / "memory.max") or read_text(group / "memory.limit_in_bytes")
        if limit.isdigit() and int(limit) < _UNLIMITED:
            used = read_text(group / "memory.current") or read_text(group / "memory.usage_in_bytes")
            held = max(0, int(used or 0) - _file_cache(group))
            yield int(limit), max(0, int(limit) - held)


def _file_cache(group: Path) -> int:
    """Returns the bytes of cached files, such as a checkpoint, which count as used but can be freed."""
    counts = dict(line.split() for line in read_text(group / "memory.stat").splitlines())
    return sum(
        int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file")
    )
