"""A container's limit on RAM, in the files of both versions of Linux's control groups."""

import psutil
import pytest
import torch

from comfyui_tensorrt_anvil.export import resources
from comfyui_tensorrt_anvil.runtime import build_apart, placement
from comfyui_tensorrt_anvil.runtime import free_ram as module
from comfyui_tensorrt_anvil.runtime.errors import ShortageError
from comfyui_tensorrt_anvil.runtime.free_ram import free_ram

MB = 10**6
V1_UNLIMITED = 9223372036854771712


def v2(limit, usage=300 * MB):
    stat = f"anon {200 * MB}\nfile {90 * MB}\nshmem {20 * MB}\nactive_file {30 * MB}\ninactive_file {40 * MB}\n"
    return {"memory.max": limit, "memory.current": usage, "memory.stat": f"{stat}slab_reclaimable {10 * MB}"}


def v1(limit):
    stat = f"active_file 0\ninactive_file 0\ntotal_active_file {30 * MB}\ntotal_inactive_file {50 * MB}"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 300 * MB, "memory.stat": stat}


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def write(memberships, groups):
        if memberships is not None:
            (tmp_path / "memberships").write_text(f"{memberships}\n")
        for folder, files in groups.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (tmp_path / folder / name).write_text(f"{value}\n")

    monkeypatch.setattr(module, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(module, "_GROUPS", tmp_path)
    return write


@pytest.mark.parametrize(
    ("memberships", "groups"),
    [
        ("0::/", {".": v2(500 * MB)}),
        ("0::/pod/comfyui", {"pod": v2(500 * MB), "pod/comfyui": v2("max")}),
        ("0::/pod/comfyui", {"pod": v2(600 * MB), "pod/comfyui": v2(500 * MB), "other": v2(400 * MB)}),
        ("5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n0::/", {"memory": v1(500 * MB)}),
        ("4:blkio,memory:/job", {"memory": v1(V1_UNLIMITED), "memory/job": v1(500 * MB)}),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_are_free(contain, memberships, groups):
    contain(memberships, groups)
    assert free_ram() == 280 * MB


@pytest.mark.parametrize(
    ("memberships", "groups"),
    [
        (None, {}),
        ("0::/user.slice", {}),
        ("0::/", {".": v2("max")}),
        ("0::/", {".": {"memory.max": 1}}),
        ("4:memory:/", {"memory": v1(V1_UNLIMITED)}),
    ],
)
def test_without_a_readable_limit_the_hosts_ram_counts(contain, monkeypatch, memberships, groups):
    contain(memberships, groups)
    host = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    assert free_ram() == host.available


def test_a_group_over_its_limit_has_nothing_free(contain):
    contain("0::/", {".": v2(100 * MB)})
    assert free_ram() == 0


def test_builds_their_processes_and_streaming_keep_within_the_limit(contain, monkeypatch, tmp_path):
    contain("0::/", {".": v2(420 * MB)})
    swap = psutil.swap_memory()._replace(free=0)
    monkeypatch.setattr(psutil, "swap_memory", lambda: swap)
    monkeypatch.setattr(build_apart, "_PROCESS_RAM", 150 * MB)
    cpu = torch.device("cpu")
    assert [build_apart.processes_that_fit(cpu, constants) for constants in (0, 20 * MB)] == [1, 0]
    with pytest.raises(ShortageError, match=r"0\.3 GB of RAM \(0\.2 GB free\)"):
        resources.require_room(resources.Needs(300 * MB, 0, 0), cpu, tmp_path)
    with pytest.raises(ShortageError, match=r"^0\.4 GB of the engine's weights.*only 0\.2 GB of RAM are free"):
        placement._pinned({"matrix": torch.empty(10**4, 10**4, device="meta")})
