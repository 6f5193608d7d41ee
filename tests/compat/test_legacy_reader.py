"""The reader of Reforge's bundles, on seeded random files, whole and damaged."""

import contextlib
import json
import pickle
import random
import struct
import sys
import tracemalloc

import pytest

from comfyui_tensorrt_anvil.runtime.bundle.legacy import is_legacy_file, open_legacy_file, starts_as_anvil_bundle
from comfyui_tensorrt_anvil.runtime.errors import BundleError

from support.legacy_files import ONNX, PLAN, WEIGHT_MAP, ending, entry, reforge_bundle

LIMIT = 16 * 2**20
ROUNDS = pytest.mark.parametrize("rounds", [400, pytest.param(5000, marks=pytest.mark.full)])
LENGTHS = [0, 1, 8, 9, 255, LIMIT, LIMIT + 1, 2**31, 2**32, 2**63 - 1, 2**63, 2**64 - 1]
ODD_VALUES = [None, True, -1, 2**80, 1.5, float("nan"), "", "\0", "\ud800", "os.system", [], [[]], {}, {"a": {}}]


@pytest.fixture
def opened(tmp_path):
    def open_content(content):
        (tmp_path / "old.bundle").write_bytes(content)
        return open_legacy_file(tmp_path / "old.bundle")

    return open_content


def read(file, span):
    return span and file.read(span).numpy().tobytes()


def random_tables(draw):
    keys = [f"diffusion_model.層{index}.weight" for index in range(draw.randrange(4))]
    return {
        "weights_name": {key: f"val_{draw.randrange(999)}" for key in keys},
        "weights_shape": {key: [draw.choices(range(1, 99), k=draw.randrange(5)), draw.random() < 0.5] for key in keys},
    }


def random_parts(draw):
    def maybe(value):
        return value if draw.random() < 0.6 else None

    plan, adapter = (draw.randbytes(draw.randrange(1, 80)) for _ in range(2))
    return b"ftrt" + plan, maybe(adapter), maybe(random_tables(draw)), maybe("C:\\模型\\é.safetensors")


@ROUNDS
def test_what_is_written_is_read(opened, rounds):
    draw = random.Random(1)
    for _ in range(rounds):
        plan, adapter, tables, source = random_parts(draw)
        file = opened(reforge_bundle(plan, adapter, tables, source))
        assert (read(file, file.plan), read(file, file.adapter), file.source_model) == (plan, adapter, source)
        assert {
            "weights_name": {key: weight.plan_name for key, weight in file.weight_map.items()},
            "weights_shape": {key: [list(weight.shape), weight.transposed] for key, weight in file.weight_map.items()},
        } == (tables or {"weights_name": {}, "weights_shape": {}})
        assert is_legacy_file(file.path) and not starts_as_anvil_bundle(file.path)


def test_the_last_entry_of_a_type_wins(opened):
    file = opened(entry(PLAN, b"old") + entry(ONNX, b"adapter") + entry(PLAN, b"new") + ending())
    assert (read(file, file.plan), read(file, file.adapter)) == (b"new", b"adapter")


def damaged(content, draw):
    data, at = bytearray(content), draw.randrange(len(content))
    match draw.randrange(6):
        case 0:
            data[at] ^= 1 << draw.randrange(8)
        case 1:
            del data[at:]
        case 2:
            del data[at : at + draw.randrange(1, 20)]
        case 3:
            data[at:at] = draw.randbytes(draw.randrange(1, 20))
        case 4:
            data[at : at + 8] = struct.pack("<Q", draw.choice(LENGTHS))
        case 5:
            data[-8:] = struct.pack("<Q", draw.randrange(len(content)))
    return bytes(data)


@ROUNDS
def test_a_damaged_file_is_refused_or_read_within_its_bounds(opened, rounds):
    draw, refused = random.Random(2), 0
    for _ in range(rounds):
        content = damaged(reforge_bundle(*random_parts(draw)), draw)
        try:
            file = opened(content)
        except BundleError as error:
            assert "old.bundle" in str(error) and "again" in str(error) and len(str(error)) < 1000
            refused += 1
        else:
            for start, length in filter(None, (file.plan, file.adapter)):
                assert start >= 0 and length > 0 and start + length + 17 <= len(content)
            assert len(read(file, file.plan)) == file.plan.length
    assert rounds / 2 < refused < rounds


def with_an_odd_value(value, draw):
    if not isinstance(value, dict | list) or not value or draw.random() < 0.15:
        return draw.choice(ODD_VALUES)
    changed, key = value.copy(), draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = with_an_odd_value(value[key], draw)
    return changed


@ROUNDS
def test_json_of_the_wrong_shape_is_refused_or_comes_out_typed(opened, rounds):
    draw, refused = random.Random(3), 0
    for _ in range(rounds):
        both = [random_tables(draw), {"source_model": "a.safetensors"}]
        index = draw.random() < 0.2
        both[index] = with_an_odd_value(both[index], draw)
        tables, metadata = (json.dumps(part).encode() for part in both)
        try:
            file = opened(entry(PLAN, b"ftrt") + entry(WEIGHT_MAP, tables) + ending(metadata))
        except BundleError:
            refused += 1
            continue
        assert isinstance(file.source_model, str | None)
        for name, shape, transposed in file.weight_map.values():
            assert name.encode().decode() == name and "\0" not in name and type(transposed) is bool
            assert all(type(length) is int and 0 <= length < 2**31 for length in shape)
    assert rounds / 2 < refused < rounds


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"short", "length of its metadata is cut off"),
        (entry(PLAN, b"p") + struct.pack("<Q", 2**64 - 1), f"metadata claims {2**64 - 1} bytes, where there are 10"),
        (b"p" + struct.pack("<QB", 2**63, PLAN) + ending(), f"an entry claims {2**63} bytes, where there are 1"),
        (entry(PLAN, b"p") + entry(4, b"?") + ending(), "unknown type 4"),
        (entry(ONNX, b"o") + ending(), "holds no engine"),
        (entry(PLAN, b"p") * 1000 + ending(), "64 entries or more"),
        (entry(PLAN, b"p") + ending(b"\xff"), "metadata is not JSON"),
        (entry(PLAN, b"p") + ending(b"[" * 100_000), "damaged"),
        (entry(PLAN, b"p") + ending(b'{"a":' + b"9" * 10_000 + b"}x"), "metadata is not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_refusal_names_its_cause(opened, content, reason):
    with pytest.raises(BundleError, match=reason):
        opened(content)


@pytest.mark.parametrize("trailer", [b"", bytes([WEIGHT_MAP]) + ending()], ids=["metadata", "weight map"])
def test_json_over_the_limit_is_refused_without_being_read(tmp_path, trailer):
    path, plan = tmp_path / "large.bundle", entry(PLAN, b"ftrt")
    with path.open("wb") as file:
        file.write(plan)
        file.seek(len(plan) + LIMIT + 1)
        file.write(struct.pack("<Q", LIMIT + 1) + trailer)
    tracemalloc.start()
    try:
        with pytest.raises(BundleError, match=f"claims {LIMIT + 1} bytes, and the limit is {LIMIT}"):
            open_legacy_file(path)
        assert tracemalloc.get_traced_memory()[1] < LIMIT / 16
    finally:
        tracemalloc.stop()


def test_nothing_in_a_file_is_unpickled_or_imported(opened, tmp_path, monkeypatch):
    (tmp_path / "named_in_the_file.py").write_text("def run(): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    pickled = b"cnamed_in_the_file\nrun\n(tR."
    named = dict.fromkeys(("__class__", "py/object", "source_model", "module"), "named_in_the_file.run")
    for payload in (pickled, json.dumps(named).encode()):
        for content in (
            payload,
            entry(PLAN, b"ftrt") + ending(payload),
            *(entry(PLAN, b"ftrt") + entry(kind, payload) + ending() for kind in (PLAN, ONNX, WEIGHT_MAP)),
        ):
            with contextlib.suppress(BundleError):
                opened(content)
    assert "named_in_the_file" not in sys.modules
    pickle.loads(pickled)  # as a reader that unpickles would
    assert sys.modules.pop("named_in_the_file")


def test_a_file_that_is_replaced_or_deleted_after_it_was_opened_is_noticed(opened):
    file = opened(reforge_bundle(b"first"))
    opened(reforge_bundle(b"the second"))
    with pytest.raises(BundleError, match="replaced while in use"):
        file.read(file.plan)
    file.path.unlink()
    with pytest.raises(BundleError, match="Could not read"):
        file.read(file.plan)
