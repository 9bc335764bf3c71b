"""`torch.compile(model, backend="ascend", options={...})`."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.symbol import SymT, symbol_is_type

from ascend_compile import devices
from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.compiler import Compiler
from ascend_compile.backend.dump import Dump
from ascend_compile.backend.program import Program
from ascend_compile.cache import Cache
from ascend_compile.checks.trial import DeviceFault
from ascend_compile.devices.arithmetic import require_checked_results
from ascend_compile.devices.base import Device
from ascend_compile.files import user_cache_dir
from ascend_compile.frontends.dynamo.admission import runs_in_inference_mode
from ascend_compile.frontends.dynamo.piece import PieceJob, compile_piece
from ascend_compile.frontends.dynamo.replayer import Replayer
from ascend_compile.frontends.dynamo.torchair import TorchairError, ge_can_run, run_with_torchair
from ascend_compile.fx.nodes import placeholders, source_line
from ascend_compile.graph_capture.graph import DeviceGraph
from ascend_compile.graph_capture.inputs import overlap
from ascend_compile.options import OptionError, Options, SelfCheck
from ascend_compile.report import CapturedGraph, Refusal, Remark, Report, Setting

logger = logging.getLogger(__name__)


class Backend:
    """Dynamo calls this once for each graph, and says nothing of which belong together.

    So the graphs that name one `dump_dir` share a report, for as long as any of them is alive.
    """

    __name__ = "ascend"

    def __init__(self) -> None:
        self._dumps: weakref.WeakValueDictionary[Path, Dump] = weakref.WeakValueDictionary()

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[object],
        options: Mapping[str, object] | None = None,
        mode: str | None = None,
    ) -> Callable[..., object]:
        if mode:
            raise OptionError(f"mode={mode!r} is Inductor's; pass options={{'level': 0 to 3}} instead")
        settings = Options.parse(options or {}, catalogue().levels)
        if settings.level:
            _specialise_float_settings(graph)
        where = _main_device(graph)
        require_checked_results(settings, where)
        device = devices.for_tensors(where, catalogue().kernels)
        report, dump = Report(device.name if device else str(where)), None
        if folder := settings.dump_dir:
            dump = self._dumps[folder] = self._dumps.get(folder) or Dump(folder, report)
            report = dump.report
        for name, value in settings.as_json().items():
            report.set(Setting(name, value if name in (options or {}) else None, value))
        compiled = _CompiledFunction(graph, inputs, settings, device, report, dump)
        return dump.noting_its_caller(compiled) if dump else compiled


class _CompiledFunction:
    """One of Dynamo's graphs, as its caller calls it. If anything stops us, that is the graph itself."""

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[object],
        options: Options,
        device: Device | None,
        report: Report,
        dump: Dump | None,
    ):
        self._options, self._report, self._dump, self._piece = options, report, dump, report.pieces
        self._unchanged: Callable[..., object] = graph.forward
        self._run: Callable[..., object] | None = None
        # The graph's own switches to these modes are not in the compiled code.
        self._mode = torch.inference_mode if runs_in_inference_mode(graph) else torch.no_grad
        if options.level and not device:
            self._miss("compile", f"we have no device for tensors on {report.device}")
        elif options.level and device:
            try:
                self._compile(graph, inputs, device)
            except (DeviceFault, TorchairError):
                raise  # the device is lost, or the user asked for an executor that cannot run
            except Exception as error:
                logger.warning("A graph runs unchanged, because compiling it failed: %s", error)
                self._miss(
                    "compile",
                    f"compiling failed with {error!r}",
                    "Open an issue with this report. The model runs uncompiled.",
                )
        self._write_report()

    def __call__(self, *args: object) -> object:
        if not self._run:
            return self._unchanged(*args)
        if self._writes_to_a_packed_weight(args):
            self._miss("compile", "calls that write to the memory of a packed weight run unchanged")
            return self._unchanged(*args)
        with self._mode():
            if self._packed:
                self._packed.refresh()
            return self._run(*args, *self._program.from_weights(args))

    def _compile(self, graph: GraphModule, inputs: Sequence[Any], device: Device) -> None:
        options, nodes = self._options, placeholders(graph.graph)
        self._pool = device.new_pool()
        if options.executor == "torchair" and device.torch_device.type == "npu":
            device.kernels = [*filter(ge_can_run, device.kernels)]
        if options.self_check in (SelfCheck.RUN, SelfCheck.TIME) and self._pool.is_capturing():
            self._miss(
                "compile",
                "its first call came inside a capture, where no self-check can run",
                "Call the compiled function once before you capture it.",
            )
            return
        fakes = [node.meta.get("example_value", real) for node, real in zip(nodes, inputs, strict=True)]
        state = [i for i, node in enumerate(nodes) if _is_model_state(node, inputs[i])]
        weights = [i for i in state if _has_version(inputs[i])]
        compiler = Compiler(options, device, self._report, _cache(graph, fakes, options), dump=self._dump)
        self._program = compile_piece(compiler, PieceJob(graph, fakes, weights=weights, exact_results=True))
        self._packed = device.packed
        if not self._program.compilation.unchanged:
            self._run = self._executor(self._program, device, state, fakes)

    def _writes_to_a_packed_weight(self, args: Sequence[Any]) -> bool:
        """Whether the graph writes to an input that shares memory with a weight that we packed."""
        compilation = self._program.compilation
        return overlap([args[i] for i in compilation.written], [args[i] for i in compilation.packed])

    def _executor(
        self, program: Program, device: Device, state: list[int], fakes: list[object]
    ) -> Callable[..., object]:
        options, compilation = self._options, program.compilation
        if options.executor == "torchair":
            if device.torch_device.type == "npu":
                return run_with_torchair(program, fakes)
            self._report.set(Setting("executor", "torchair", "aclgraph", "torchair runs only on Ascend"))
        if compilation.uncapturable:
            self._miss("capture", compilation.uncapturable.reason, compilation.uncapturable.advice)
            return program.run
        return Replayer(
            program.run,
            self._pool,
            weights=[*state, *range(len(fakes), len(fakes) + len(compilation.packed))],
            written=compilation.written,
            on_capture=self._captured,
            on_refusal=lambda refusal: self._miss("capture", refusal.reason, refusal.advice),
            check=options.check,
            max_graphs=options.max_graphs,
            max_bytes=options.max_graph_bytes,
        )

    def _captured(self, graph: DeviceGraph) -> None:
        entry = CapturedGraph("FULL", None, graph.observer.launches, graph.observer.bytes_allocated)
        if entry not in self._report.graphs:  # a recapture after a weight moved is no news
            self._report.graphs.append(entry)
        self._report.memory.pool = max(self._report.memory.pool, self._pool.size())
        self._write_report()

    def _miss(self, rule: str, reason: str, advice: str | None = None) -> None:
        if (
            remark := Remark.miss(rule, Refusal(reason, advice), piece=self._piece)
        ) not in self._report.remarks:
            logger.info("ascend_compile: missed %s: %s", rule, reason)
            self._report.remarks.append(remark)
            self._write_report()

    def _write_report(self) -> None:
        if self._dump:
            self._dump.write()


def _main_device(graph: GraphModule) -> torch.device:
    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    found = [value.device for value in values if isinstance(value, torch.Tensor)]
    return next((device for device in found if device.type != "cpu"), torch.device("cpu"))


def _is_model_state(node: torch.fx.Node, value: object) -> bool:
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(value, torch.nn.Parameter) or (isinstance(value, torch.Tensor) and bool(marked))


def _has_version(weight: torch.Tensor) -> bool:
    return type(weight) is torch.nn.Parameter and not weight.is_inference()


def _cache(graph: GraphModule, inputs: Sequence[object], options: Options) -> Cache:
    lines = filter(None, (source_line(node.meta.get("stack_trace")) for node in graph.graph.nodes))
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    context = {
        "an input's shape": [str(t.shape) for t in tensors],
        "an input's dtype": [t.dtype for t in tensors],
    }
    return Cache(options.cache_dir or user_cache_dir(), next(lines, ""), context)


def _specialise_float_settings(graph: GraphModule) -> None:
    """With `dynamic=True`, Dynamo makes an input of every float, a norm's epsilon included.

    Ask it, as Inductor does, to trace again with attributes and epsilons as constants.
    """
    floats: dict[torch.fx.Node, Any] = {
        node: value.node
        for node in graph.graph.nodes
        if isinstance(value := node.meta.get("example_value"), torch.SymFloat)
    }
    epsilons = {value.expr for node, value in floats.items() if any(map(_takes_an_epsilon, node.users))}
    sources = next(iter(floats.values())).shape_env.var_to_sources if floats else {}
    names = [
        symbol.name
        for symbol, origins in sources.items()
        if symbol_is_type(symbol, SymT.FLOAT)
        and ("AttrSource" in repr(origins) or symbol in epsilons)
        and not TensorifyState.should_specialize(symbol.name)
    ]
    for name in names:
        TensorifyState.specialize(name)
    if names:
        raise TensorifyScalarRestartAnalysis


def _takes_an_epsilon(node: torch.fx.Node) -> bool:
    def name(each: torch.fx.Node) -> str:
        return str(getattr(each.target, "__name__", each.target))

    return name(node).endswith("_norm") or (name(node) == "add" and "mean" in map(name, node.all_input_nodes))


ascend = Backend()
