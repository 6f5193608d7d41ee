"""The main job, in a real server, from each kind of install."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from comfyui_tensorrt_anvil.benchmarks import prompts
from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.benchmarks.server import running_server
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.cli.comfyui import FOLDER_NAME, PACK, find_comfyui
from comfyui_tensorrt_anvil.export.validate import relative_error

from support import SIDE, TOLERANCE, checkpoint, load

PACKAGE = "comfyui_tensorrt_anvil"
# Nothing is fetched: the build tools and the requirements are those of this Python.
OFFLINE = ("-q", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")

pytestmark = pytest.mark.skipif(
    not (shutil.which("git") and (PACK / ".git").exists()), reason="needs git, and the pack's repository"
)


def call(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, encoding="utf-8", errors="replace")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, with the changes that have not been committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=PACK).split("\0"):
        if (PACK / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(PACK / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for arguments in (("init", "-q"), ("add", "."), ("commit", "-qm", "Test", "--no-verify")):
        call(*git, *arguments, cwd=folder)
    return folder


def installed_and_linked(requirement, tmp_path):
    """Into a new environment that borrows this one's packages. Returns ComfyUI's base folder, and the command."""
    environment, base = tmp_path / "environment", tmp_path / "base"
    venv.create(environment, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("nt" if os.name == "nt" else "posix_prefix", {"base": environment})
    borrowed = [entry for entry in sys.path if entry in site.getsitepackages() or "site" in Path(entry).name]
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(borrowed))
    python = Path(paths["scripts"], "python")
    call(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=tmp_path)
    (base / "custom_nodes").mkdir(parents=True)
    call(Path(paths["scripts"], "trt-anvil"), "link", "--base-directory", base, cwd=tmp_path)
    assert (base / "custom_nodes" / FOLDER_NAME).resolve() == Path(paths["purelib"], PACKAGE).resolve()
    assert "trt-anvil" in call(python, "-m", f"{PACKAGE}.cli", "--help", cwd=tmp_path)
    return base, Path(paths["scripts"], "trt-anvil")


def assert_main_job_runs(base):
    """Export, load and sample."""
    source = checkpoint("sd15")
    (base / "models" / "diffusion_models").mkdir(parents=True)
    shutil.copy(source, base / "models" / "diffusion_models")
    graph = {**prompts.export(source.name, SIDE, SIDE), "model": prompts.node("AnvilLoad", engine_name=("export", 1))}
    with running_server(base, ["--cpu"], installs_pack=False) as server:
        actual, expected = (
            server.latent(server.run({**each, **prompts.sampling("model", SIDE, SIDE, steps=2)}))
            for each in (graph, {"model": prompts.unet_loader(source.name)})
        )
        # Never the same to the bit, as it would be if PyTorch had done the work.
        assert 0 < relative_error(actual, expected) < TOLERANCE[load("sd15").model_dtype()]
        assert any(name.endswith("/anvil.js") for name in server.request("/extensions"))
        assert any(server.request("/workflow_templates").values())


@pytest.mark.full
def test_cloned_into_custom_nodes_under_any_name(comfyui, repository, tmp_path):
    clone = tmp_path / "custom_nodes" / "my pack-v1.2 模型"
    call("git", "clone", "-q", repository, clone, cwd=tmp_path)
    assert_main_job_runs(tmp_path)
    assert "doctor" in call(sys.executable, "run.py", "trt-anvil", "--help", cwd=clone)
    assert not (clone / ".venv").exists()


def test_the_published_pack_works_and_holds_nothing_that_runs_pip(comfyui, repository, tmp_path):
    pack = tmp_path / "custom_nodes" / "comfyui-tensorrt-anvil"
    call("git", "clone", "-q", repository, pack, cwd=tmp_path)

    def files_that_run_pip():
        return [path.name for path in pack.rglob("*.py") if re.search(r'"-m",\s+"pip"', path.read_text("utf-8"))]

    assert "set_up.py" in files_that_run_pip()
    for name in call("git", "ls-files", "-z", "-ci", "--exclude-from=.comfyignore", cwd=pack).split("\0")[:-1]:
        (pack / name).unlink()
    assert files_that_run_pip() == []
    assert_main_job_runs(tmp_path)
    assert "doctor" in call(sys.executable, "run.py", "trt-anvil", "--help", cwd=pack)
    assert (
        "--checkpoint" in call(sys.executable, "run.py", "demo", "--help", cwd=pack) and not (pack / ".venv").exists()
    )


@pytest.mark.full
def test_installed_from_a_wheel(comfyui, repository, tmp_path):
    call("git", "clone", "-q", repository, "source", cwd=tmp_path)
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, tmp_path / "source", cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    tracked = call("git", "ls-files", "-z", cwd=repository).split("\0")
    wanted = {name for name in tracked if "/" in name and not name.startswith((".", "docs/", "tests/"))}
    assert held == {f"{PACKAGE}/{name}" for name in (*wanted, "__init__.py", "run.py", "pyproject.toml")}

    assert_main_job_runs(installed_and_linked(wheel, tmp_path)[0])


@pytest.mark.full
def test_installed_from_a_git_url(comfyui, repository, tmp_path):
    assert_main_job_runs(installed_and_linked(f"git+{repository.as_uri()}", tmp_path)[0])


@pytest.mark.full
def test_the_installed_command_builds_and_finds_its_own_link(comfyui, repository, tmp_path):
    base, command = installed_and_linked(f"git+{repository.as_uri()}", tmp_path)
    places = ("--cpu", "--comfyui", find_comfyui(), "--base-directory", base)
    report = call(command, "doctor", *places, cwd=tmp_path)
    assert report.endswith("Ready.\n") and str(base / "custom_nodes" / FOLDER_NAME) in report
    # Unlike a narrow diffusion model, a narrow VAE needs no other node pack to be loaded.
    vae = save(random_vae("sd"), tmp_path / "vae.safetensors")
    file = Path(call(command, "build", vae, "--vae", "--target", "decoder", *places, cwd=tmp_path).strip())
    assert file.parent == base / "models" / "tensorrt"
    assert "decoder" in call(command, "inspect", file, "--cpu", cwd=tmp_path)
