"""The rules of docs/design.md that can be read off the source."""

import ast
import graphlib
import re
from unittest import mock

import pytest
import torch
from torch import nn

import autobatch
from tests.rigs.pool import ROOT

LAYERS = "errors units settings patching torch_internals memory data distributed state recovery step strategies report"
LAYERS = [
    *LAYERS.split(),
    "search",
    "guard",
    "integrations",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "testing",
    "__init__",
    "__main__",
]
FILES_FOR_PRIVATE_NAMES = {
    "torch_internals",
    "memory.cuda_internals",
    "memory.profiler",
    *(f"distributed.{name}" for name in ("collectives", "ddp", "fsdp1", "fsdp2")),
}
SOURCES = {
    ".".join(path.relative_to(ROOT / "autobatch").with_suffix("").parts): ast.parse(path.read_text())
    for path in sorted((ROOT / "autobatch").rglob("*.py"))
}


def imports_of(name):
    found = set()
    for node in ast.walk(SOURCES[name]):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("autobatch"):
            module = node.module.removeprefix("autobatch").lstrip(".")
            for alias in node.names:
                candidates = (f"{module}.{alias.name}".lstrip("."), module, f"{module}.__init__")
                found.add(next(each for each in candidates if each in SOURCES))
    return found


def test_a_folder_imports_only_from_those_above_it_and_there_is_no_circle():
    graph = {name: imports_of(name) for name in SOURCES}
    for name, imported in graph.items():
        assert all(LAYERS.index(each.split(".")[0]) <= LAYERS.index(name.split(".")[0]) for each in imported), name
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_each_module_and_class_says_what_it_is():
    for name, tree in SOURCES.items():
        for node in (tree, *(node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))):
            assert ast.get_docstring(node) or node.name == "AutoBatch", (name, node)


def private_names_in(tree):
    """Those that the file reads from other objects, and does not define itself."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if getattr(node.value, "id", None) in ("self", "cls")}
    names = {node.attr for node in attributes if isinstance(node.ctx, ast.Load)} - own
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            names |= {*node.module.split("."), *(alias.name for alias in node.names)}
    return {name for name in names if re.fullmatch("_[^_].*", name)}


@pytest.mark.parametrize("name", [name for name in SOURCES if not name.startswith("integrations")])
def test_private_torch_names_stay_in_their_files_and_are_checked_there(name):
    names = private_names_in(SOURCES[name])
    if name in FILES_FOR_PRIVATE_NAMES:
        docstrings = {id(node.value) for node in ast.walk(SOURCES[name]) if isinstance(node, ast.Expr)}
        strings = [node for node in ast.walk(SOURCES[name]) if isinstance(node, ast.Constant)]
        names -= set(re.findall(r"\w+", " ".join(str(each.value) for each in strings if id(each) not in docstrings)))
    assert names <= {"_C", "_fields", "_replace", "_getframe"}  # the extension module, and Python's own


@pytest.mark.parametrize(("owner", "name"), [(torch.autograd, "_enable_profiler"), (torch._C._profiler, "RecordScope")])
def test_a_private_name_that_has_moved_is_refused_by_name(owner, name):
    with mock.patch.dict(vars(owner)):
        del vars(owner)[name]
        with pytest.raises(autobatch.UnsupportedError, match=name):
            autobatch.find_batch_size(nn.Linear(2, 2), [torch.ones(4, 2)])
