import ast
import subprocess
import sys
from pathlib import Path

import pytest

import ascend_compile

PACKAGE = Path(ascend_compile.__file__).parent
LAYERS = [
    {"cli"},
    {"platform"},
    {"backend"},
    {"passes", "devices", "cache", "viewer"},
    {"fx", "graph_capture"},
    {"options", "report", "ops", "upstream"},
    {"files", "__init__"},
]


def imports():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((path, part, f"{node.module}.{alias.name}".split(".")) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, part, alias.name.split(".")) for alias in node.names)


def test_imports_point_down():
    depth = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    ours = [(path, part, name[1]) for path, part, name in imports() if name[0] == "ascend_compile"]
    assert ours
    assert [(path, to) for path, part, to in ours if to != part and depth[to] <= depth[part]] == []


def test_only_the_platform_imports_vllm():
    assert {part for _, part, name in imports() if name[0].startswith("vllm")} == {"platform"}


@pytest.mark.parametrize("module", ["ascend_compile", "ascend_compile.backend.entry"])
def test_importing_us_imports_neither_vllm_nor_torch_npu(module):
    code = f"import sys, {module}; print(sorted({{'vllm', 'torch_npu'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
