from types import SimpleNamespace

import psutil
import pytest

from jaxconv import resources

GB = 10**9
V2 = {
    "job/memory.max": 8 * GB,
    "job/memory.current": 7 * GB,
    "job/memory.stat": f"anon {4 * GB}\nactive_file {GB}\ninactive_file {2 * GB}",
    "job/cpu.max": "250000 100000",
    "job/step/memory.max": "max",
    "job/step/memory.current": GB,
    "job/step/cpu.max": "max 100000",
}
V1 = {  # as Docker mounts it: the group of the container is the root
    "memory/memory.limit_in_bytes": 6 * GB,
    "memory/memory.usage_in_bytes": 3 * GB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}",
    "cpu,cpuacct/cpu.cfs_quota_us": 300000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
}
UNLIMITED = V1 | {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu,cpuacct/cpu.cfs_quota_us": -1}
IN_DOCKER = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [("0::/job/step\n", V2, 3, 4), (IN_DOCKER, V1, 3, 4), (IN_DOCKER, UNLIMITED, 16, 100)],
)
def test_limits_of_control_groups(tmp_path, monkeypatch, membership, files, cores, memory):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    assert (resources.cores(), resources.free_memory()) == (cores, memory * GB)


@pytest.mark.parametrize(
    ("temporary", "home", "chosen"),
    [("xfs", "ext4", "tmp"), ("tmpfs", "ext4", "home"), ("tmpfs", "nfs4", None)],
)
def test_scratch_is_neither_memory_nor_a_networks_disk(
    tmp_path, monkeypatch, temporary, home, chosen
):
    kinds = {tmp_path / "tmp": temporary, tmp_path / "home": home}
    mounts = [SimpleNamespace(mountpoint=str(x), fstype=kinds[x]) for x in kinds]
    for folder in kinds:
        folder.mkdir()
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("JAXCONV_CACHE", str(tmp_path / "home"))
    assert resources.scratch_folder() == (chosen and tmp_path / chosen)
