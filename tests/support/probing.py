"""Copies of the real vLLM in which names have changed, and live objects to hold our Protocols against."""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

from ascend_compile.platform import probe, vllm_types
from ascend_compile.platform.vllm_types import Feature
from tests.support.engines import runner_of, worker_of


def folder_of(package):
    return Path(find_spec(package).origin).parent


def renamed(folder, names, *packages):
    """Links each package into `folder`, with each name changed everywhere, so that the copies still work."""
    pattern = re.compile(rf"\b({'|'.join(names)})\b")
    for package in packages:
        copy = shutil.copytree(folder_of(package), folder / package, copy_function=os.symlink)
        for path in copy.rglob("*.py"):
            text = path.read_text()
            if any(name in text for name in names):
                path.unlink()
                path.write_text(pattern.sub(r"\1_renamed", text))
                for compiled in path.parent.glob(f"__pycache__/{path.stem}.*"):
                    compiled.unlink()
    return folder


def not_in_the_engine(llm, platform):
    """The members of our Protocols that a running engine's own objects lack."""
    runner, parts = (
        runner_of(llm),
        {platform, Feature.SECOND_RUNNER, Feature.DYNAMO, Feature.FUSION, Feature.CHECK},
    )
    config, manager = runner.vllm_config, runner.cudagraph_manager
    objects = {
        vllm_types.Worker: worker_of(llm),
        vllm_types.ModelRunner: runner,
        vllm_types.GraphManager: manager,
        vllm_types.BatchDescriptor: next(iter(manager.graphs)),
        vllm_types.ModelState: runner.model_state,
        vllm_types.BlockTables: runner.block_tables,
        vllm_types.InputBuffers: runner.input_buffers,
        vllm_types.KVCacheGroup: runner.kv_cache_config.kv_cache_groups[0],
        vllm_types.VllmConfig: config,
        vllm_types.CompilationConfig: config.compilation_config,
        vllm_types.ModelConfig: config.model_config,
        vllm_types.ParallelConfig: config.parallel_config,
    }
    return [
        f"{protocol.__name__}.{name}"
        for protocol, live in objects.items()
        for name, marks in probe.members(protocol).items()
        if (not marks or parts.intersection(marks)) and not hasattr(live, name)
    ]
