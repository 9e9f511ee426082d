"""The CPU and memory limits that Linux's control groups put on this process, in cgroup v1 and v2."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_OWN_PROCESS = Path("/proc/self")
_V2 = ""
"""cgroup v2 has one hierarchy for all controllers, which /proc lists under no controller's name."""


def cpu_quota(process: Path = _OWN_PROCESS) -> int | None:
    """Returns the number of CPUs that the process may keep busy, rounded up, or None if it has no quota."""
    quotas = [_words(group / "cpu.max") for group in _groups(process, _V2)]
    for group in _groups(process, "cpu"):
        quotas.append(_words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"))
    # For no quota, v2 says "max" and v1 says -1.
    limited = (words for words in quotas if len(words) == 2 and words[0].isdigit())
    return min((math.ceil(int(quota) / int(period)) for quota, period in limited), default=None)


def memory_room(process: Path = _OWN_PROCESS) -> int | None:
    """Returns the bytes that the process can take before a cgroup reaches its limit, or None if none has a limit.

    The page cache counts as free, since the kernel gives it up first. Shared memory does not, since it cannot.
    """
    rooms = []
    for group in _groups(process, _V2):
        stat = _memory_stat(group)
        limits = [int(word) for word in _words(group / "memory.max") if word.isdigit()]
        rooms += [limit - stat.get("anon", 0) - stat.get("shmem", 0) for limit in limits]
    for group in _groups(process, "memory"):
        stat = _memory_stat(group)
        limits = [int(word) for word in _words(group / "memory.limit_in_bytes")]  # no limit is a huge number
        if inherited := stat.get("hierarchical_memory_limit"):  # it covers ancestors that a container cannot see
            limits.append(inherited)
        rooms += [limit - stat.get("total_rss", 0) - stat.get("total_shmem", 0) for limit in limits]
    return max(0, min(rooms)) if rooms else None


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of the process's cgroup and of its visible ancestors, whose limits apply to it too."""
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        for root, mount_point in _mounts(process, controller):
            # A container's mount may begin at its own cgroup, while /proc gives the path from the host's root.
            own = PurePosixPath(path)
            inside = own.relative_to(root) if own.is_relative_to(root) and ".." not in own.parts else PurePosixPath()
            yield from (mount_point / each for each in (inside, *inside.parents))


def _mounts(process: Path, controller: str) -> Iterator[tuple[str, Path]]:
    """Yields, for each mount of the controller's hierarchy, the cgroup at which it begins and its mount point."""
    for line in _read(process / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, options = file_system.partition(" ")[0], file_system.rpartition(" ")[2].split(",")
        if (kind == "cgroup2" and controller == _V2) or (kind == "cgroup" and controller in options):
            root, mount_point = map(_unescape, mount.split(" ")[3:5])
            yield root, Path(mount_point)


def _unescape(path: str) -> str:
    """mountinfo writes spaces and backslashes as octal escapes, and systemd's names are full of backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _memory_stat(group: Path) -> dict[str, int]:
    words = _words(group / "memory.stat")
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    """A file that is missing or unreadable counts as empty, and so sets no limit."""
    with suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""
