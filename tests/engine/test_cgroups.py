"""A worker sees its container's limits, however the host lays out its control groups."""

from functools import partial

import pytest

from baton.engine.platform import cgroups, host

GIB = 1 << 30
V1_NO_LIMIT = 9223372036854771712
V2_FILES = {"cpu.max": "150000 100000", "memory.max": 4 * GIB, "memory.stat": f"anon {GIB}\nfile {2 * GIB}\nshmem 0"}
V2_UNLIMITED = {"cpu.max": "max 100000", "memory.max": "max", "memory.stat": "anon 5\nshmem 0"}
V1_FILES = {
    "cpu.cfs_quota_us": 150000,
    "cpu.cfs_period_us": 100000,
    "memory.limit_in_bytes": 4 * GIB,
    "memory.stat": f"rss 5\ncache {2 * GIB}\ntotal_rss {GIB // 2}\ntotal_shmem {GIB // 2}",
}
V1_UNLIMITED = V1_FILES | {"cpu.cfs_quota_us": -1, "memory.limit_in_bytes": V1_NO_LIMIT}


def lay_out(folder, version, own, groups, root="/"):
    """Writes a process's /proc files and its cgroups' files. `groups` gives those by their path under the mount."""
    hierarchies = ["cpuset", "cpu,cpuacct", "memory", ""] if version == 1 else [""]
    memberships, mounts = [], ["25 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw", "26 25 0:5 / /a rw - tmpfs  rw"]
    for number, controllers in enumerate(hierarchies):
        mount_point = folder / "control groups" / (controllers or "unified")
        memberships.append(f"{number}:{controllers}:{own}")
        kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
        paths = " ".join(str(each).replace("\\", r"\134").replace(" ", r"\040") for each in (root, mount_point))
        mounts.append(f"3{number} 25 0:3{number} {paths} ro,nosuid master:9 - {kind}")
        for path, files in groups.items():
            (mount_point / path).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                if version == 2 or name.partition(".")[0] in controllers.split(","):
                    (mount_point / path / name).write_text(f"{content}\n")
    (folder / "cgroup").write_text("\n".join(memberships) + "\n")
    (folder / "mountinfo").write_text("\n".join(mounts) + "\n")
    return folder


@pytest.mark.parametrize(("version", "limited", "free"), [(1, V1_FILES, V1_UNLIMITED), (2, V2_FILES, V2_UNLIMITED)])
@pytest.mark.parametrize(
    ("own", "root", "limited_path", "free_paths"),
    [
        pytest.param("/", "/", "", [], id="a cgroup namespace"),
        pytest.param("/kubepods/pod1/ab", "/kubepods/pod1/ab", "", [], id="a mount of its own cgroup"),
        pytest.param("/kubepods/pod1/ab", "/", "kubepods/pod1/ab", ["", "kubepods"], id="the host's mount"),
        pytest.param("/slurm/job_7/step_0", "/", "slurm/job_7", ["slurm/job_7/step_0"], id="an ancestor's limit"),
        pytest.param(r"/a\x2db.scope/c:d", r"/a\x2db.scope", "c:d", [""], id="escapes and colons"),
        pytest.param("/../other", "/", "", [], id="a cgroup outside its namespace"),
    ],
)
def test_limits_are_found(tmp_path, version, limited, free, own, root, limited_path, free_paths):
    process = lay_out(tmp_path, version, own, {limited_path: limited} | dict.fromkeys(free_paths, free), root)
    assert (cgroups.cpu_quota(process), cgroups.memory_room(process)) == (2, 3 * GIB)


def test_the_tightest_of_several_limits_counts(tmp_path):
    pod = {"cpu.max": "400000 100000", "memory.max": 6 * GIB, "memory.stat": f"anon {4 * GIB}\nshmem {GIB}"}
    process = lay_out(tmp_path, 2, "/pod/ab", {"pod": pod, "pod/ab": V2_FILES})
    assert (cgroups.cpu_quota(process), cgroups.memory_room(process)) == (2, GIB)


def test_v1_reveals_the_memory_limit_of_an_ancestor_that_is_not_mounted(tmp_path):
    files = V1_UNLIMITED | {"memory.stat": f"hierarchical_memory_limit {2 * GIB}\ntotal_rss {GIB}"}
    assert cgroups.memory_room(lay_out(tmp_path, 1, "/ecs/task/ab", {"": files}, "/ecs/task/ab")) == GIB


def test_without_limits_or_without_cgroups_nothing_is_limited(tmp_path):
    for process in (tmp_path / "not Linux", lay_out(tmp_path / "v2", 2, "/", {"": V2_UNLIMITED})):
        assert (cgroups.cpu_quota(process), cgroups.memory_room(process)) == (None, None)
    process = lay_out(tmp_path / "v1", 1, "/", {"": V1_UNLIMITED})
    assert cgroups.cpu_quota(process) is None
    assert cgroups.memory_room(process) > 1 << 60


def test_a_worker_sizes_itself_by_its_limits_and_pins_no_thread(tmp_path, monkeypatch):
    files = V1_FILES | {"cpu.cfs_quota_us": 50000, "memory.limit_in_bytes": GIB + 4096}
    process = lay_out(tmp_path, 1, "/", {"": files})
    for name in ("cpu_quota", "memory_room"):
        monkeypatch.setattr(cgroups, name, partial(getattr(cgroups, name), process))
    assert host.free_memory() == 4096
    assert host.CoreShare.part("1/1", tmp_path, pin=True).cores == [host.Core(0, -1, True)]
