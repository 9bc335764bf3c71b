"""The probe knows every name that serving uses of vLLM's, and finds each one that goes."""

import ast
import collections
import contextlib
import contextvars
import enum
import inspect
import logging
import re
import sys
import types
import weakref
from pathlib import Path

import numpy
import prometheus_client
import pytest
import torch
from packaging.version import Version

import ascend_compile
from ascend_compile.platform import compat, probe
from ascend_compile.platform.their_source import TheirSource
from ascend_compile.platform.vllm_types import Feature
from tests.support.probing import folder_of, renamed
from tests.support.workloads import slow

NEEDED = {
    "run_fullgraph": "a method that we patch on an object",
    "_begin_segment": "a private method that we override",
    "add_eager": "a public one",
    "lora_capture_cases": "an attribute that a constructor sets",
    "data_parallel_index": "a field of a config",
    "get_current_vllm_config_or_none": "a name that we import inside a function",
    "VLLM_DISABLE_COMPILE_CACHE": "an attribute of a module",
}
OPTIONAL = {
    Feature.FUSION: ["_capture_descs", "_warmup_for_capture"],
    Feature.CHECK: ["run_pw_graph", "num_tokens_across_dp"],
}
NOT_THEIRS = (
    *(str, bytes, list, dict, set, collections.Counter, Path, enum.Enum, logging.Logger, weakref.WeakSet),
    *(contextlib.ExitStack, contextvars.ContextVar, types.FrameType, Version, inspect.BoundArguments),
    *(torch.Tensor, torch.nn.Module, torch.dtype, torch.device, torch.distributed.ProcessGroup),
    *(numpy.ndarray, numpy.random.Generator, prometheus_client.Counter, prometheus_client.Histogram),
)
OF_TORCH_AND_TRANSFORMERS = {"weight", "_opname", "to_dict", "register_fake"}


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    names = [*NEEDED, *OPTIONAL[Feature.FUSION], *OPTIONAL[Feature.CHECK], "impl_fn"]
    return renamed(tmp_path_factory.mktemp("packages"), names, "vllm")


def test_the_real_vllm_lacks_nothing():
    first = {Feature.FIRST_RUNNER, Feature.FIRST_FUSION, Feature.FIRST_RECAPTURE}
    assert probe.missing(TheirSource(), set(Feature) - first - {Feature.NONE, Feature.ASCEND}) == []


def test_the_obstacle_names_each_name_that_has_gone_and_none_that_serving_can_do_without(copies):
    named = compat.obstacle("host", "0.36.0", copies).partition("lacks ")[2].split(", ")
    assert {name.rpartition(".")[2] for name in named} == set(NEEDED)


@pytest.mark.parametrize("part", OPTIONAL)
def test_an_optional_part_names_what_it_lacks(copies, part):
    named = compat.why_without(part, "host", copies).partition("has no ")[2].split(", ")
    assert {name.rpartition(".")[2] for name in named} == set(OPTIONAL[part])


def test_without_a_name_of_the_torch_compile_path_nothing_is_compiled(copies):
    assert "has no vllm.ir.op.IrOpImpl.impl_fn, so nothing can be compiled" in compat.why_no_dynamo(copies)


def test_a_module_that_has_gone_is_found_without_importing_anything(tmp_path):
    package, loaded = renamed(tmp_path, ["no such name"], "vllm") / "vllm", set(sys.modules)
    (package / "model_executor/model_loader/utils.py").unlink()  # which only `dump` needs
    (package / "compilation/compiler_interface.py").unlink()
    assert "vllm.compilation.compiler_interface.CompilerInterface" in compat.why_no_dynamo(tmp_path)
    assert compat.obstacle("host", "0.36.0", tmp_path) is None
    (package / "compilation/counter.py").unlink()
    assert "vllm.compilation.counter.compilation_counter" in compat.obstacle("host", "0.36.0", tmp_path)
    assert [name for name in sys.modules.keys() - loaded if name.startswith("vllm")] == []


def really_probed(source):
    """The probe cannot see into a variable, and takes any attribute of one to be there."""
    return {need.name for need in probe.needs() if not source.has(f"{need.name}_renamed")}


def names_of_ours():
    """What our own classes and modules define. A subclass of one of theirs may be overriding."""
    found = set()
    for path in Path(ascend_compile.__file__).parent.rglob("*.py"):
        if {"commands", "cli", "upstream", "viewer", "timing"} & set(path.parts) or path.stem == "vllm_types":
            continue
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            for each in node.body if isinstance(node, ast.Module | ast.ClassDef) else [node]:
                match each:
                    case ast.Attribute(ast.Name("self"), name, ast.Store()):
                        found.add(name)
                    case ast.FunctionDef(name) | ast.ClassDef(name) if each is not node:
                        found.add(name)
                    case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]) if each is not node:
                        found.add(name)
    return found


def attributes_used(text):
    """Every attribute that a module names, apart from those of modules that are not theirs."""
    tree = ast.parse(text)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    foreign = {
        (alias.asname or alias.name).partition(".")[0]
        for node in imports
        for alias in node.names
        if not getattr(node, "module", alias.name).startswith(("vllm", "triton", "torch_npu"))
    }
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value, name) if ast.unparse(value).partition(".")[0] not in foreign:
                yield name
            case ast.Call(ast.Name("patch"), [ast.Constant(target), *_]) if target.startswith(":"):
                yield from target[1:].split(".")
            case ast.Call(ast.Name("getattr"), [_, ast.Constant(name)]):
                yield name


def test_serving_uses_no_name_of_theirs_that_the_probe_does_not_know():
    """mypy checks that a name is declared on the right Protocol. This also sees through `Any`."""
    known = {part for name in really_probed(TheirSource()) for part in name.split(".")} | names_of_ours()
    known |= {name for kind in NOT_THEIRS for name in dir(kind)} | OF_TORCH_AND_TRANSFORMERS
    unknown = {
        f"{path.name}: {name}"
        for path in probe.serving_files()
        for name in attributes_used(path.read_text())
        if name not in known and not name.startswith(("ascend_compile", "__"))
    }
    assert sorted(unknown) == []


def test_every_patch_of_a_module_is_probed():
    probed = {need.name for need in probe.needs()}
    text = "".join(path.read_text() for path in probe.serving_files())
    targets = re.findall(r'patch\(\s*"([\w.]+:[\w.]+)"', text)
    assert len(targets) > 15 and [each for each in targets if each.replace(":", ".") not in probed] == []
    assert "vllm.v1.worker.gpu.block_table.BlockTables.gather_block_tables" in probed  # from an f-string


@slow
def test_any_one_name_that_changes_is_missed(tmp_path):
    package, source = renamed(tmp_path, ["no such name"], "vllm") / "vllm", TheirSource()
    names = sorted(name for name in really_probed(source) if name.startswith("vllm.") and source.has(name))
    files = [path / "__init__.py" if path.is_dir() else path.with_suffix(".py") for path in source._modules]
    texts = {path.relative_to(folder_of("vllm")): path.read_text() for path in files if "vllm" in path.parts}
    for path in texts:
        (package / path).unlink()
        (package / path).write_text(texts[path])
    unnoticed = []
    for name in names:
        module = package.parent.joinpath(*name.split("."))
        if module.is_dir() or module.with_suffix(".py").exists():
            continue
        last = name.rpartition(".")[2]
        holders = {path: text for path, text in texts.items() if last in text}
        for path, text in holders.items():
            (package / path).write_text(re.sub(rf"\b{last}\b", f"{last}_renamed", text))
        unnoticed += [name] * TheirSource(tmp_path).has(name)
        for path, text in holders.items():
            (package / path).write_text(text)
    assert len(names) > 300 and unnoticed == []
