"""The bundle container and the disk cache."""

import json
import os
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import torch

from comfyui_tensorrt_anvil.runtime import files
from comfyui_tensorrt_anvil.runtime.bundle.model import Manifest, open_bundle, write_bundle
from comfyui_tensorrt_anvil.runtime.cache import DiskCache
from comfyui_tensorrt_anvil.runtime.engine import BuiltWith
from comfyui_tensorrt_anvil.runtime.errors import BundleError
from comfyui_tensorrt_anvil.runtime.files import written_whole
from comfyui_tensorrt_anvil.runtime.profile import Profile, Size

SIZE = Size(2, 512, 512, 77)
MANIFEST = Manifest(
    "id", "unet", False, "float16", "refit", Profile(SIZE, SIZE, SIZE), BuiltWith("tensorrt", "11", "GPU", "Linux"),
    {"key": "k"}, 0.004, 10, {}, {}, {},
)  # fmt: skip


def test_a_bundle_comes_back_as_written(tmp_path):
    shared, path = torch.arange(6.0).to(torch.bfloat16), tmp_path / "ein Ordner 模型" / "a.bundle"
    write_bundle(
        path, MANIFEST, {"plan": {"engine": torch.ones(3, dtype=torch.uint8)}, "kept": {"a": shared, "b": shared}}
    )
    bundle = open_bundle(path)
    assert bundle.manifest == MANIFEST
    assert bundle.section("plan")["engine"].tolist() == [1, 1, 1]
    assert {name: torch.equal(tensor, shared) for name, tensor in bundle.section("kept").items()} == {
        "a": True,
        "b": True,
    }
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"\xff" * 8 + data[8:]])
def test_a_damaged_file_is_refused_by_name(tmp_path, damage):
    path = write_bundle(tmp_path / "a.bundle", MANIFEST, {"plan": {"engine": torch.ones(3)}}).path
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BundleError, match=r"a\.bundle is damaged"):
        open_bundle(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [(None, "no manifest"), ({"anvil": "[]"}, "invalid"), ({"anvil": json.dumps({"format": 3})}, "format 3.*Update")],
)
def test_a_foreign_or_newer_file_is_refused(tmp_path, metadata, message):
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "a.bundle", metadata)
    with pytest.raises(BundleError, match=message):
        open_bundle(tmp_path / "a.bundle")


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), written_whole(tmp_path / "a") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_the_cache_drops_the_least_recently_used_and_only_its_own_files(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=350)
    key = "0123456789abcdef0123"
    used, oldest, old, new = f"{key}-{key}.live", f"{key}.graph", f"{key}.kernels", "flux_64-2048x512_0a1b2c3d.live"
    (tmp_path / "notes.graph").write_bytes(bytes(1000))
    os.utime(tmp_path / "notes.graph", (0, 0))
    for age, name in enumerate([used, oldest, old]):
        cache.write(name, bytes(100))
        os.utime(tmp_path / name, (age, age))
    assert cache.read(used) == bytes(100)
    cache.write(new, bytes(100))
    assert {path.name for path in tmp_path.iterdir()} == {used, old, new, "notes.graph"}


def test_a_builder_waits_for_another_process_and_takes_over_when_it_is_killed(tmp_path):
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    command = [sys.executable, "-c", hold, str(tmp_path / "engine.lock")]
    waited = threading.Event()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with DiskCache(tmp_path, 1).building("engine", lambda: (waited.set(), other.kill())):
            assert waited.is_set()


def test_a_damaged_cache_entry_counts_as_absent(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=1000)
    cache.write("a.graph", memoryview(b"graph"))
    whole = (tmp_path / "a.graph").read_bytes()
    assert cache.read("a.graph") == b"graph"
    for content in (b"", whole[:-1], b"G" + whole[1:]):
        (tmp_path / "a.graph").write_bytes(content)
        assert cache.read("a.graph") is None


_WRITER = """
import runpy, sys
from pathlib import Path
with runpy.run_path(sys.argv[1])["written_whole"](Path(sys.argv[2])) as partial:
    partial.write_text("half")
    partial.with_name(".tmp123").write_text("as safetensors does")
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("is_killed", [True, False])
def test_the_next_write_clears_up_after_a_killed_writer_and_leaves_a_live_one_alone(tmp_path, is_killed):
    def write(name):
        with written_whole(tmp_path / name) as partial:
            partial.write_text("whole")

    (tmp_path / "download.partial").write_text("the user's")
    command = [sys.executable, "-c", _WRITER, files.__file__, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        write("during")
        assert len(list(tmp_path.rglob(".tmp123"))) == 1
        other.kill() if is_killed else other.communicate(b"\n")
    write("after")
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {"download.partial", "during", "after"} | (set() if is_killed else {"theirs"})
