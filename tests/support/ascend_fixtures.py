"""The Ascend device, with CPU references behind the real ops' schemas."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.compiler import Compiler
from ascend_compile.backend.dump import Dump
from ascend_compile.backend.hoisted import HoistedValues
from ascend_compile.devices.ascend.device import AscendDevice
from ascend_compile.frontends.dynamo.piece import PieceJob, compile_piece
from ascend_compile.fx.nodes import placeholders
from ascend_compile.options import Options
from ascend_compile.platform.ascend.integration import load_kernels
from ascend_compile.report import Report
from ascend_compile.standin import references
from tests.support.compiling import Trial
from tools.forked import Forked
from tools.null_npu.engine import SIMULATED


@pytest.fixture(scope="session")
def _real_schemas():
    import vllm_ascend.ops.linear  # noqa: F401

    load_kernels()


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """A test that takes this runs in a process whose NPU computes."""
    env = {**SIMULATED, "NULL_NPU_SLOW_CPU": "1", "NULL_NPU_LOG": str(tmp_path_factory.mktemp("log"))}
    with contextlib.closing(Forked(dict, env=env)) as process:
        yield process


@pytest.fixture
def use_references(_real_schemas):
    """Call it with any kernels to replace."""
    with contextlib.ExitStack() as stack:
        yield lambda replacements=None: stack.enter_context(references.registered(replacements))


@pytest.fixture
def make_device():
    def make_device(name="A2", **how):
        return AscendDevice(
            name, torch.device("cpu"), {"tp": (references.COMMUNICATOR, references.RANKS)}, **how
        )

    return make_device


@dataclass
class AscendTrial(Trial):
    """Our whole pipeline for an Ascend chip, on tensors of the CPU. Vectors count as weights."""

    make_device: object = None
    cache: object = None
    keeps_layouts = False  # as for vLLM's pieces

    def compile(self, function, chip="A2", tokens=None, batch_invariant=False, ruled_out=None, **options):
        self.dump = self.folder

        def backend(graph, inputs):
            fakes = [node.meta["example_value"] for node in placeholders(graph.graph)]
            weights = [i for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.ndim == 1]
            device, report = (
                self.make_device(chip, batch_invariant=batch_invariant, ruled_out=ruled_out),
                Report(chip),
            )
            dump = Dump(options["dump_dir"], report) if "dump_dir" in options else None
            compiler = Compiler(
                Options.parse({"level": 3} | options, catalogue().levels),
                device,
                report,
                self.cache,
                dump=dump,
                hoisted=HoistedValues(),
            )
            program = compile_piece(compiler, PieceJob(graph, fakes, weights=weights, tokens=tokens))
            report.write(self.dump)
            return program

        torch._dynamo.reset()
        return torch.compile(function, backend=backend, fullgraph=True)


@pytest.fixture
def ascend(tmp_path, make_device):
    return AscendTrial(tmp_path, make_device)
