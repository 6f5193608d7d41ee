"""Seeded damage to both kinds of bundle, from the loader's panel to a result. Only the pack's errors may come out."""

import contextlib
import itertools
import pickle
import random
import re
import sys
import tracemalloc
from collections import Counter

import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import onnx
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.stand_ins.models import MODELS
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.description import describe_model, rebuild_model
from comfyui_tensorrt_anvil.export.meta_model import META, PlainOps, weights_of
from comfyui_tensorrt_anvil.runtime.bundle.summary import summarize
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, BackendError, BundleError

from support import format_2
from support.limits import ram_left
from support.raw_bundles import ABSENT, changed, content_of, json_of, json_tensor, parts_of, places_in, with_changes
from support.tiny import (
    MODEL_FILE,
    VAE_FILE,
    installed,
    latent_of,
    load_decoder,
    load_model,
    picture_of,
    tiny_vae,
    with_patch,
)

ODD_VALUES = [
    ABSENT, None, True, False, 0, -1, 3, 2**20, 2**31, 10**400, 0.5, 1e300, float("nan"), "", "\0\ud800", "os.system",
    "auto", "live", "bool", [], [2**20], [[]], {}, {"a": {}}, {"$tensor": "absent"}, {"$tensor": "sampling.sigmas"},
    {"$dtype": "int8"}, {"$tuple": 1},
]  # fmt: skip
ODD_TENSORS = [
    lambda tensor: ABSENT,
    lambda tensor: tensor.flatten()[:0],
    lambda tensor: tensor.flatten()[0],
    lambda tensor: tensor[: len(tensor) // 2],
    lambda tensor: tensor[None],
    lambda tensor: tensor.to(torch.bfloat16),
    lambda tensor: tensor.to(torch.float8_e4m3fn),
    lambda tensor: tensor.to(torch.int64),
    torch.zeros_like,
]
FILES = pytest.mark.parametrize("file", [MODEL_FILE, VAE_FILE], ids=["model", "vae"])
SCALE = pytest.mark.parametrize("scale", [1, pytest.param(25, marks=pytest.mark.full)])


@pytest.fixture
def use(comfyui):
    """Takes a file's content as far as it goes, and raises what stops it."""
    vae = tiny_vae()
    paths = {file: folders.engine_path(installed(file)) for file in (MODEL_FILE, VAE_FILE)}
    paths[format_2.ARCHIVE] = paths[MODEL_FILE]

    def use_content(file, content):
        # Engines are shared by identity, and Windows does not let a mapped file be written.
        comfy.model_management.unload_all_models()
        path = paths[file].with_stem(str(next(numbers)))
        path.write_bytes(content)
        with contextlib.suppress(AnvilError):
            summarize(path, torch.device("cpu"), folders.cache())
        try:
            name = folders.engine_name(path)
            if file == format_2.ARCHIVE:
                return format_2.latent_of(load_model(name))
            return picture_of(load_decoder(vae, name)) if file == VAE_FILE else latent_of(with_patch(load_model(name)))
        finally:
            with contextlib.suppress(PermissionError):
                path.unlink()

    numbers = itertools.count()
    return use_content


def outcomes(use, file, contents):
    """`contents` has a label for each."""
    counts, escaped = Counter(), []
    for label, content in contents:
        try:
            use(file, content)
            counts["ran"] += 1
        except AnvilError:
            counts["refused"] += 1
        except Exception as error:
            escaped.append(f"{label!r:.150}: {error!r:.150}")
    assert not escaped, "\n".join(escaped)
    return counts


def some(cases, count):
    cases = list(cases)
    return random.Random(0).sample(cases, min(count, len(cases)))


@FILES
@SCALE
def test_any_value_in_the_manifest(use, file, scale):
    manifest, tensors = parts_of(file)
    cases = some(itertools.product(places_in(manifest), ODD_VALUES), 120 * scale)
    counts = outcomes(use, file, ((case, content_of(changed(manifest, *case), tensors)) for case in cases))
    assert counts["refused"] > counts["ran"] > 0


@FILES
@SCALE
def test_any_tensor(use, file, scale):
    manifest, tensors = parts_of(file)
    by_section = {name.split("/")[0] if "/constant/" in name or "bound/" in name else name: name for name in tensors}
    cases = some(itertools.product(sorted(by_section.values()), range(len(ODD_TENSORS))), 25 * scale)
    contents = [(case, changed(tensors, case[:1], ODD_TENSORS[case[1]](tensors[case[0]]))) for case in cases]
    for name in ("bound/absent", "outside/out.2.weight", "kept/out.2.weight", "plan/constant/x", "whole/constant/x"):
        contents.append((name, {**tensors, name: torch.ones(3)}))
    assert outcomes(use, file, ((label, content_of(manifest, each)) for label, each in contents))["refused"] > 10


@FILES
@SCALE
def test_any_bytes_of_the_header_and_the_graph(use, file, scale):
    whole, draw = file.read_bytes(), random.Random(1)
    graph = next(tensor for name, tensor in parts_of(file)[1].items() if name.endswith("/graph")).numpy().tobytes()
    spans = [(0, 8), (8, int.from_bytes(whole[:8], "little")), (whole.index(graph), len(graph))]

    def damaged():
        start, length = draw.choice(spans)
        at, new = start + draw.randrange(length), draw.randbytes(draw.choice([1, 1, 1, 4]))
        return (at, new), whole[:at] + new + whole[at + len(new) :]

    truncated = [(end, whole[:end]) for end in draw.sample(range(len(whole)), 10 * scale)]
    assert outcomes(use, file, truncated) == {"refused": len(truncated)}
    assert outcomes(use, file, (damaged() for _ in range(40 * scale)))["refused"] > 20 * scale


@pytest.fixture
def stored(comfyui):
    """A partitioned transformer's program, and a function that gives its file's content with another one."""
    manifest, tensors = parts_of(folders.engine_path(format_2.unpacked("flux.bundle")))

    def content_with(program):
        steps = program if isinstance(program, torch.Tensor) else json_tensor(program)
        return content_of(manifest, {**tensors, "plan/steps": steps})

    return json_of(tensors["plan/steps"]), content_with


@SCALE
def test_any_value_in_the_program(use, stored, scale):
    program, content_with = stored
    one_of_each_op = {str(step["op"]): index for index, step in enumerate(program["steps"])}.values()
    places = [("inputs",), ("inputs", "image"), ("inputs", "img_in.weight"), ("steps",)]
    for index in one_of_each_op:
        step, at = program["steps"][index], ("steps", index)
        places += [at, *places_in(step, at), *((*at, "args", each) for each in range(1, len(step["args"])))]
    odd = [
        *ODD_VALUES,
        {"value": "absent"},
        {"value": "image"},
        {"value": []},
        {"side": ["image", 9]},
        {"dtype": "int8"},
    ]
    cases = some(itertools.product(places, odd), 50 * scale)
    counts = outcomes(use, format_2.ARCHIVE, ((case, content_with(changed(program, *case))) for case in cases))
    assert counts["refused"] > counts["ran"]


def with_first_step(program, op, args, **kwargs):
    return {**program, "steps": [{"op": op, "args": args, "outputs": ["new"], "kwargs": kwargs}, *program["steps"]]}


@pytest.mark.parametrize(
    "op",
    [
        "aten.from_file.default",
        "aten.add_.Tensor",
        "aten.add.out",
        "aten._print.default",
        "aten.max_pool2d_with_indices_backward.default",
        "aten.__class__.mro",
        "prims.add.default",
        "os.system",
        "load",
    ],
)
def test_a_program_can_name_only_ops_that_just_compute(use, stored, op):
    program, content_with = stored
    with pytest.raises(BundleError, match=r"is damaged.*its steps cannot be read"):
        use(format_2.ARCHIVE, content_with(with_first_step(program, op, [])))


def test_a_step_cannot_write_to_a_weight_through_out(use, stored):
    program, content_with = stored
    bias = {"value": "img_in.bias"}
    assert use(format_2.ARCHIVE, content_with(with_first_step(program, "zeros", [[32]]))).isfinite().all()
    with pytest.raises(BundleError, match="is damaged"):
        use(format_2.ARCHIVE, content_with(with_first_step(program, "zeros", [[32]], out=bias)))


@pytest.mark.parametrize(
    "size",
    [
        -1, 2**50, 10**400, 0.5, {"FloorDiv": [1, 0]}, {"Mul": [2**40, 2**40]}, {"Mul": ["a", 2**50]}, {"Pow": [9, 9]},
        {"Min": []}, {"side": ["absent", 0]}, {"side": ["image", 9]}, {"value": "image"},
    ],
    ids=lambda size: f"{size!s:.30}",
)  # fmt: skip
def test_an_impossible_size_gives_a_message(use, stored, size):
    program, content_with = stored
    with pytest.raises(AnvilError, match=r"(?i)export (the model )?again"):
        use(format_2.ARCHIVE, content_with(with_first_step(program, "zeros", [[size]])))


@pytest.mark.parametrize(
    "text",
    [
        b"[",
        b"\xff",
        b"[" * 10**5,
        b"null",
        b'{"inputs": {}, "steps": []}',
        b'{"inputs": {"x": null}, "steps": [{"op": 99, "args": [], "outputs": ["y"]}]}',
    ],
    ids=lambda text: repr(text[:24]),
)
def test_a_malformed_program_stops_the_loader(stored, text):
    content = stored[1](torch.frombuffer(bytearray(text), dtype=torch.uint8))
    with pytest.raises(BundleError, match="is damaged"):
        load_model(installed(MODEL_FILE, content=content))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"unet_config/transformer_depth": [2**20]}, "far more than the 70 weights"),
        ({"unet_config/num_res_blocks": 2**40}, "a setting is 1099511627776"),
        ({"unet_config/channel_mult": [1] * 10**5}, "length of 100000"),
        ({"unet_config/model_channels": [1]}, "where a number belongs"),
        ({"sampling_settings/timesteps": 10**10}, "a setting is 10000000000"),
        ({"latent_format/latent_channels": 2**20}, "latent_channels is 1048576"),
        ({"latent_format/process_in": 1}, "replaces 'process_in'"),
        ({"sampling/__class__": "os.system"}, "replaces '__class__'"),
        ({"sampling/many": [{"$tensor": "sampling.sigmas"}] * 10**5}, "far more than"),
    ],
)
def test_a_configuration_that_would_never_end_or_fill_the_ram_is_refused(use, changes, reason):
    with pytest.raises(BundleError, match=f"is damaged.*{reason}"):
        use(MODEL_FILE, with_changes(MODEL_FILE, {f"model/{place}": value for place, value in changes.items()}))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"source/dtype": "bool"}, "no checkpoint is loaded in bool"),
        ({"weights/time_embed.0.weight/fp8": "fp8"}, "lacks the number 'time_embed.0.weight/scale'"),
        ({f"profile/{end}/rows": 10**9 for end in ("min", "opt", "max")}, "rows is 1000000000"),
    ],
)
def test_a_value_that_only_a_later_step_would_trip_over_stops_the_loader(comfyui, changes, reason):
    name = installed(MODEL_FILE, content=with_changes(MODEL_FILE, changes))
    with pytest.raises(BundleError, match=reason):
        load_model(name)


def test_a_table_that_a_network_computes_on_the_cpu_is_refused_before_it_is_allocated(use):
    changes = {
        "model/config": "PixArtAlpha",
        "model/unet_config": {**MODELS["pixart"].narrow, "model_max_length": 2**20},
    }
    changes["model/unet_config"]["caption_channels"] = 2**20
    with pytest.raises(BundleError, match="over 256 MB beside the weights"):
        use(MODEL_FILE, with_changes(MODEL_FILE, changes))


@pytest.mark.full
@pytest.mark.parametrize(
    "kind", ["sdxl", "svd", "sd35_medium", "auraflow", "flux", "anima", "wan", "qwen_image", "z_image"]
)
def test_no_setting_of_any_architecture_takes_much_ram(comfyui, kind):
    config = getattr(comfy.supported_models, MODELS[kind].config_class)(MODELS[kind].narrow)
    config.custom_operations = PlainOps
    model = config.get_model({}, device=META)
    description, tensors = describe_model(comfy.model_patcher.ModelPatcher(model, META, META), torch.float32)
    weights = len(weights_of(model.diffusion_model))
    assert type(rebuild_model(description, tensors, weights)) is type(model)
    tracemalloc.start()
    try:
        for place, value in itertools.product(places_in(description["unet_config"]), (2**20, [2**20])):
            try:
                with ram_left(2**30):  # for tensors, which tracemalloc does not see
                    rebuild_model(changed(description, ("unet_config", *place), value), tensors, weights)
            except Exception as error:
                assert not re.search("MemoryError|DefaultCPUAllocator", repr(error)), place
            assert tracemalloc.get_traced_memory()[1] < 2**27, place
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("place", ["config", "latent_format_class", "sampling_bases", "model_type"])
def test_a_name_in_the_file_is_never_imported(use, place, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    name = ["planted.Thing"] if place == "sampling_bases" else "planted.Thing"
    with pytest.raises(BundleError, match=r"planted\.Thing"):
        use(MODEL_FILE, with_changes(MODEL_FILE, {f"model/{place}": name}))
    assert "planted" not in sys.modules


@FILES
def test_a_pickle_is_never_opened(use, file, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    torch.save(MakesAFolder(), tmp_path / "zipped")
    for content in (pickle.dumps(MakesAFolder()), (tmp_path / "zipped").read_bytes()):
        with pytest.raises(BundleError, match="not an Anvil bundle"):
            use(file, content)
    assert not (tmp_path / "made").exists()


def test_a_graph_cannot_read_another_file(use, tmp_path, monkeypatch):
    manifest, tensors = parts_of(VAE_FILE)
    graph = onnx.load_from_string(tensors["whole/graph"].numpy().tobytes())
    name = next(name for name, tensor in tensors.items() if tensor.ndim == 4).removeprefix("whole/constant/")
    graph.graph.input.remove(next(each for each in graph.graph.input if each.name == name))
    graph.graph.initializer.append(onnx.numpy_helper.from_array(tensors.pop(f"whole/constant/{name}").numpy(), name))

    def content():
        tensors["whole/graph"] = torch.frombuffer(bytearray(graph.SerializeToString()), dtype=torch.uint8)
        return content_of(manifest, tensors)

    assert use(VAE_FILE, content()).shape == (1, 32, 32, 3)
    weight = graph.graph.initializer[-1]
    (tmp_path / "private").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, "private")
    weight.ClearField("raw_data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BackendError, match="could not load the graph"):
        use(VAE_FILE, content())
