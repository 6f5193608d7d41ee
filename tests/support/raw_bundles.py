"""Bundles taken apart and put together without the pack's own code, so that anything can go in."""

import copy
import json

import safetensors
import safetensors.torch
import torch

ABSENT = object()


def parts_of(path):
    """The manifest and the tensors."""
    with safetensors.safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["anvil"])
    return manifest, safetensors.torch.load(path.read_bytes())


def content_of(manifest, tensors):
    return safetensors.torch.save(tensors, {"anvil": json.dumps(manifest)})


def json_tensor(data):
    return torch.frombuffer(bytearray(json.dumps(data).encode()), dtype=torch.uint8)


def json_of(tensor):
    return json.loads(tensor.numpy().tobytes())


def changed(data, place, value):
    """A copy with `value` at `place`, a sequence of keys and indices."""
    if not place:
        return value
    data, (key, *deeper) = copy.copy(data), place
    if value is ABSENT and not deeper:
        del data[key]
    else:
        data[key] = changed(data[key] if deeper else None, deeper, value)
    return data


def places_in(data, place=()):
    """Of a list or the table of weights, only the first entry, as the others are alike."""
    keys = list(data) if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    for key in keys[:1] if isinstance(data, list) or place == ("weights",) else keys:
        yield (*place, key)
        yield from places_in(data[key], (*place, key))


def with_changes(path, changes):
    """The file's content, with manifest values replaced. Places are written as 'model/config'."""
    manifest, tensors = parts_of(path)
    for place, value in changes.items():
        manifest = changed(manifest, place.split("/"), value)
    return content_of(manifest, tensors)


def never_timed(path):
    """The file's content, with an identity for which no other test's export leaves a timing in the cache."""
    return with_changes(path, {"identity": "never timed"})


def zero_a_block(path, start=None):
    """4 KB, in place, as a bad disk or an interrupted copy leaves them. By default they lie in the largest tensor."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        spans = [each["data_offsets"] for each in json.loads(file.read(length)).values() if "data_offsets" in each]
        file.seek(8 + length + max(spans, key=lambda span: span[1] - span[0])[0] if start is None else start)
        file.write(bytes(4096))
