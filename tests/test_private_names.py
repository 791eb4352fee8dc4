"""Other libraries' private names appear only in trainer/adapter and _private.py."""

import ast
import importlib
import inspect
import re
from contextlib import suppress
from functools import cache

import pytest
from lightning.pytorch import LightningModule

from lightning_devmove import Task

from .helpers import ROOT

PACKAGE = ROOT / "lightning_devmove"
ADAPTER = sorted((PACKAGE / "trainer" / "adapter").glob("*.py"))
OTHERS = sorted({*PACKAGE.rglob("*.py")} - {*ADAPTER, PACKAGE / "_private.py"})

PRIVATE = re.compile(r"(?<!\w)_[^\W_]\w*")
# A named tuple's are public, and `_devmove` is the prefix of what we put on a user's module.
PUBLIC_OR_OURS = re.compile(r"_fields|_replace|_devmove_\w+|_private")
A_TASK = re.compile(r"(.*\.)?(_?task|tasks\[\w+\])|expert")
# A name alone does not tell whose it is, so each use on an object other than `self` or a task is
# listed. Add one only if that object is of a class of ours.
ON_OUR_OBJECTS = {
    "data/collator.py": {"'_ids'"},  # the ending of a tokenizer's keys
    "data/label_rule.py": {"first._is_always_vectors", "first._is_by_row", "first._vector_dim"},
    "data/sharder.py": {"earlier._group", "earlier._pass", "earlier._unit_count"},
    "remembered.py": {"made._arguments"},
    "scores/seen_labels.py": {"other._classes", "other._counts", "other._highest", "other._lowest"},
    "tasks/counting.py": {"_columns=", "_host_index="},
    "tasks/label_counts.py": {"moved._laid_out"},
    "tasks/labels.py": {"_index=", "_mask="},
    "tasks/task_set.py": {"paths[0][1]._has_labels"},
    "trainer/hyperparameters.py": {"item._arguments"},
    "trainer/mixer_link.py": {"TaskMixer._on_new", "loader._join_fit", "loader._join_trainer"},
    "trainer/pipeline.py": {"outer._lockstep", "pipeline._entry_point", "pipeline._patched"},
    "trainer/task_run.py": {"part._make_shardable"},
}


def is_private(name):
    return bool(PRIVATE.fullmatch(name)) and not PUBLIC_OR_OURS.fullmatch(name)


def is_ours(cls):
    return cls.__module__.startswith("lightning_devmove")


@cache
def source_of(cls):
    with suppress(OSError, TypeError):  # a class of C, or one that was made at run time
        return inspect.getsource(cls)
    return ""


@cache
def own_names(cls):
    """What our classes among `cls` and its bases define, less all that the other bases mention."""
    bases = [*cls.__mro__, *(LightningModule.__mro__ if cls.__name__.endswith("Mixin") else ())]
    ours, theirs = set(), set()
    for base in bases:
        names = {*vars(base), *inspect.get_annotations(base)}
        if not is_ours(base):
            theirs |= names | set(PRIVATE.findall(source_of(base)))
            continue
        ours |= names
        for node in ast.walk(ast.parse(source_of(base))):
            is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_stored and ast.unparse(node.value) == "self":
                ours.add(node.attr)
    return ours - theirs


def foreign_uses(node, module, own=frozenset(), names_own_attributes=False):
    """Each private name under `node` that is not plainly ours, as it is written there."""
    if isinstance(node, ast.ClassDef):
        own = own_names(getattr(module, node.name))
        members = [line.name for line in node.body if isinstance(line, ast.FunctionDef)]
        members += [ast.unparse(one) for line in node.body for one in targets_of(line)]
        yield from (name for name in members if is_private(name) and name not in own)
    elif isinstance(node, ast.Attribute) and is_private(node.attr):
        owner = ast.unparse(node.value)
        known = own if owner in ("self", "cls", "super()") else ()
        if node.attr not in (own_names(Task) if A_TASK.fullmatch(owner) else known):
            yield ast.unparse(node)
    elif isinstance(node, ast.keyword) and is_private(node.arg or ""):
        yield f"{node.arg}="
    elif isinstance(node, (ast.Import, ast.ImportFrom)):
        names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        if any(map(is_private, ".".join(names).split("."))):
            yield ast.unparse(node)
    elif isinstance(node, ast.JoinedStr):  # later parts, as in f"{key}_mask", begin no name
        if re.match(r"f._(?!_)", ast.unparse(node)):
            yield ast.unparse(node)
        node = ast.Tuple([part for part in node.values if isinstance(part, ast.FormattedValue)])
    elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
        is_own = names_own_attributes and node.value in own
        if not is_own and any(map(is_private, str(node.value).split("."))):
            yield repr(node.value)
    names_own_attributes |= getattr(node, "name", "") == "__getstate__"
    names_own_attributes |= "__slots__" in map(ast.unparse, targets_of(node))
    if isinstance(node, ast.Call):  # as `setattr(self, "_name", value)` does
        names_own_attributes |= bool(re.match(r"\w+attr\(self, ", ast.unparse(node)))
    for child in ast.iter_child_nodes(node):
        yield from foreign_uses(child, module, own, names_own_attributes)


def targets_of(node):
    return [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])


def tree_of(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def module_of(path):
    return importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))


def test_private_names_of_other_libraries_are_used_in_two_places():
    found = {
        path.relative_to(PACKAGE).as_posix(): uses
        for path in OTHERS
        if (uses := set(foreign_uses(tree_of(path), module_of(path))))
    }
    assert found == ON_OUR_OBJECTS


def test_lightnings_are_in_the_adapter_and_the_others_are_not():
    assert not re.search(
        r"(?m)^\s*(from|import) \w*lightning", (PACKAGE / "_private.py").read_text()
    )
    uses = [
        ast.unparse(node)
        for path in ADAPTER
        for node in ast.walk(tree_of(path))
        if isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom))
    ]
    assert "trainer._logger_connector" in uses
    of_others = re.compile(r"(from |import )?(torch\w*|nn|dist|Tensor|np|numpy)\b")
    assert [use for use in uses if of_others.match(use) and PRIVATE.search(use)] == []


@pytest.mark.parametrize(
    "code",
    [
        "trainer._logger_connector",
        "trainer._results = None",  # a class of ours has this name too
        "task._version",
        "getattr(tensor, '_version')",
        "vars(module)['_trainer']",
        "NAMES = ['fit_loop._should_accumulate']",
        "getattr(module, f'_{name}')",
        "f'{key}_of_{tensor._version}'",
        "import torch._dynamo",
        "from torch.utils import _pytree as trees",
        "from torch.utils._pytree import tree_map",
        "from .._private import _pytree",
        "torch.load(file, _extra_files={})",
        "class MultiTaskMixin:\n def f(self): self._trainer = None",
        "class SliceAwareHead:\n def f(self): return self._modules",
        "class SliceAwareHead:\n def f(self): return getattr(self, '_modules')",
        "class SliceAwareHead:\n def _apply(self): pass",
        "class SliceAwareHead:\n _version = 2",
        "class SliceAwareHead:\n def __getstate__(self): return {'_buffers': None}",
    ],
)
def test_each_way_to_use_a_private_name_is_found(code):
    assert len([*foreign_uses(ast.parse(code), importlib.import_module(PACKAGE.name))]) == 1
