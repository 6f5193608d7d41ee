"""Files laid out as the earlier packs write them."""

import json
import struct

PLAN, ONNX, WEIGHT_MAP = 1, 2, 3


def entry(kind, payload):
    return payload + struct.pack("<QB", len(payload), kind)


def ending(metadata=b""):
    return metadata + struct.pack("<Q", len(metadata))


def reforge_bundle(plan, adapter=None, weight_map=None, source_model=None):
    parts = sorted([(PLAN, plan), *([(ONNX, adapter)] if adapter else [])], key=lambda part: -len(part[1]))
    if weight_map is not None:
        parts.append((WEIGHT_MAP, json.dumps(weight_map).encode()))
    metadata = b"" if source_model is None else json.dumps({"source_model": source_model}).encode()
    return b"".join(entry(*part) for part in parts) + ending(metadata)
