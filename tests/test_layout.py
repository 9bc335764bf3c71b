"""The package's shape: which parts import which, and what every class, rule and patch must say."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import networkx
import pytest

import ascend_compile
from ascend_compile.backend.catalogue import load

PACKAGE = Path(ascend_compile.__file__).parent
LAYERS = [
    {"cli"},
    {"platform"},
    {"extend", "frontends"},
    {"backend", "schedule"},
    {"checks"},
    {"devices", "cache", "viewer"},
    {"codegen"},
    {"passes"},
    {"graph_capture"},
    {"vendor"},
    {"fx"},
    {"ops"},
    {"options", "profiles", "report", "standin", "upstream"},
    {"files", "frames", "timing", "tolerances", "__init__"},
]
PLATFORM_LAYERS = [
    {"commands"},
    {"plugin", "worker"},
    {"first_runner"},
    {"ascend", "host", "dynamo", "graphs", "metrics"},
    {"session"},
    {"config"},
    {"compat", "patching", "selection", "status"},
    {"probe"},
    {"vllm_types", "their_source", "__init__"},
]
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imports():
    """Each module of ours, and a dotted name that it imports, at any depth and even for typing alone."""
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)


def own_imports():
    for module, name in imports():
        if name.startswith("ascend_compile."):
            name = name.removeprefix("ascend_compile.")
            owner = name.rpartition(".")[0]
            yield (
                module,
                next(
                    each for each in (name, f"{name}.__init__", owner, f"{owner}.__init__") if each in TREES
                ),
            )


@pytest.mark.parametrize(("prefix", "layers"), [("", LAYERS), ("platform.", PLATFORM_LAYERS)])
def test_imports_point_down(prefix, layers):
    depth = {name: i for i, layer in enumerate(layers) for name in layer}
    inside = [pair for pair in own_imports() if all(each.startswith(prefix) for each in pair)]
    parts = {pair: [each.removeprefix(prefix).partition(".")[0] for each in pair] for pair in inside}
    assert parts and [pair for pair, (a, b) in parts.items() if a != b and depth[b] <= depth[a]] == []


def test_there_is_no_circle_of_imports():
    assert list(networkx.simple_cycles(networkx.DiGraph(list(own_imports())))) == []


def test_only_the_platform_imports_vllm():
    assert {module.partition(".")[0] for module, name in imports() if name.startswith("vllm")} == {"platform"}


def test_only_the_dynamo_adapter_needs_vllms_torch_compile_code():
    of_graphs = ("breakable_cudagraph", "counter", "cuda_graph", "cudagraph_pool")
    compiling = {
        module
        for module, name in imports()
        if name.startswith(("vllm.compilation.", "vllm.ir.")) and name.split(".")[2] not in of_graphs
    }
    assert compiling == {"platform.dynamo.adapter", "platform.host.inductor"}  # the latter is a baseline
    assert [pair for pair in own_imports() if pair[1] in compiling] == []


def test_only_a_command_imports_the_stand_in():
    users = {module.partition(".")[0] for module, name in own_imports() if name.startswith("standin")}
    assert users == {"cli", "standin"}


def test_any_is_rare():
    paths = set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("standin/**/*.py"))
    assert sum(len(re.findall(r"\bAny\b", path.read_text())) for path in paths) <= 400


def test_the_two_front_ends_do_not_know_each_other():
    ends = [[each.split(".")[1] for each in pair if each.startswith("frontends.")] for pair in own_imports()]
    assert {tuple(pair) for pair in ends if len(pair) == 2} == {("capture", "capture"), ("dynamo", "dynamo")}


def test_every_folder_is_small_and_teaches_itself():
    folders = [path.parent for path in PACKAGE.rglob("__init__.py")]
    assert [each for each in folders if sum(path.is_file() for path in each.iterdir()) > 14] == []
    lessons = {
        name: ast.get_docstring(tree) or "" for name, tree in TREES.items() if name.endswith("__init__")
    }
    assert [name for name, lesson in lessons.items() if len(lesson.splitlines()) < 4] == []


def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_every_class_says_what_it_is_for_and_every_rule_shows_before_and_after():
    classes = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
    assert [rule.name for rule in load([]).rules if " -> " not in (rule.match.__doc__ or "")] == []


def test_only_a_patch_replaces_an_attribute_by_name():
    def calls(name):
        nodes = ((module, node) for module, tree in TREES.items() for node in ast.walk(tree))
        return [
            (module, node)
            for module, node in nodes
            if isinstance(node, ast.Call) and ast.unparse(node.func) == name
        ]

    assert {module for module, _ in calls("setattr") if not module.startswith("standin")} == {
        "platform.patching",
        "platform.config.user_settings",
    }
    serving = [
        node
        for module, node in calls("patch")
        if not module.startswith(("platform.host", "platform.commands"))
    ]
    assert len(serving) == 35 and all(
        len(node.args) == 2 for node in serving
    )  # as docs/architecture.md counts


@pytest.mark.parametrize(
    "module", ["ascend_compile", "ascend_compile.frontends.dynamo.torch_compile", "ascend_compile.extend"]
)
def test_importing_us_imports_neither_vllm_nor_torch_npu(module):
    code = f"import sys, {module}; print(sorted({{'vllm', 'torch_npu'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
