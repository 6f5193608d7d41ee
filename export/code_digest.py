"""A digest of the code that shapes an engine, so that an update of ComfyUI or of this pack never meets a stale one."""

import ast
import functools
import hashlib
import importlib.metadata
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..runtime.cache import key_of

_LIBRARIES = ("torch", "comfy-kitchen")


def code_digest(modules: Iterable[str]) -> str:
    """Of these modules, of all that they import from their own package, and of the exporters' versions."""
    return _digest(frozenset(name for name in modules if name.partition(".")[0] != "torch"))


@functools.cache
def _digest(modules: frozenset[str]) -> str:
    digests: dict[Path, str] = {}
    for name in sorted(modules):
        package = name.partition(".")[0]
        waiting = [Path(sys.modules[name].__file__ or "")]
        while waiting:
            if (file := waiting.pop()) not in digests:
                digests[file], imports = _read(file)
                waiting += _files_of(imports, file, package)
    return key_of(sorted(digests.values()), list(map(_version, _LIBRARIES)))


@functools.cache
def _read(file: Path) -> tuple[str, list[tuple[int, str]]]:
    """Its digest, and what it may import: each dotted name with the number of dots before it."""
    source, imports = file.read_bytes(), []
    for statement in _statements(ast.parse(source)):
        if isinstance(statement, ast.Import):
            imports += [(0, alias.name) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            names = ("", *(alias.name for alias in statement.names))
            imports += [(statement.level, f"{statement.module or ''}.{name}") for name in names]
    return hashlib.sha256(source).hexdigest(), imports


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Without those that are only for a type checker, through which most of ComfyUI would be reached."""
    for child in ast.iter_child_nodes(node):
        is_for_types = isinstance(child, ast.If) and ast.unparse(child.test).endswith("TYPE_CHECKING")
        if not (is_for_types or isinstance(child, ast.expr)):
            yield child
            yield from _statements(child)


def _files_of(imports: list[tuple[int, str]], importer: Path, package: str) -> Iterator[Path]:
    """Only those in its own package, as whole libraries may be installed beside that."""
    root = next((folder.parent for folder in importer.parents if folder.name == package), None)
    for level, name in imports:
        start = importer.parents[level - 1] if level else root if name.partition(".")[0] == package else None
        if start is None:
            continue
        base = start.joinpath(*name.split("."))
        yield from filter(Path.is_file, (base.with_name(f"{base.name}.py"), base / "__init__.py"))


def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return ""
