"""An engine with no weights on the null NPU, whose decode steps `estimate` and `dump` count and price."""

import contextlib
import dataclasses
import importlib.metadata
import os
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from ascend_compile.files import InputError
from ascend_compile.platform import compat, selection
from ascend_compile.platform.commands.engine import OfflineEngine
from ascend_compile.platform.commands.flags import (
    our_options,
    parse_flags_of_a_step,
    trust_the_kernels,
    without_caches,
)
from ascend_compile.platform.commands.vllm_types import EngineArgs, VllmConfig, Worker
from ascend_compile.platform.commands.weightless import layer_kinds, lone_rank, schemes
from ascend_compile.platform.commands.weightless.launch_trace import trace_step
from ascend_compile.platform.commands.weightless.question import Deployment, Question
from ascend_compile.platform.config.user_settings import user_settings
from ascend_compile.platform.patching import applied, patch
from ascend_compile.platform.their_source import TheirSource
from ascend_compile.platform.vllm_types import Method
from ascend_compile.report import Launches, Setting
from ascend_compile.timing.chips import CHIPS
from ascend_compile.timing.step import DecodeStep, StepComparison, estimate_step
from ascend_compile.timing.timeline import Timeline, timeline_of
from ascend_compile.timing.trace import Stretch

# The null NPU backs no page that nothing writes, so this costs no memory.
_KV_CACHE_BYTES = 32 << 30
_DEVICE_GIB = 384  # each stream reserves as many addresses, and a process has only so many
_IDLE_CONNECTOR = f"{__package__}.idle_connector"
_MOST_SIZES_IN_A_DUMP = 16


class CountedEngine(OfflineEngine):
    """The first rank of a deployment, with one layer of each kind unless the question wants all."""

    def __init__(self, model: str, flags: Sequence[str], question: Question, scratch: Path) -> None:
        without_caches()  # a server must never load a part of its model
        os.environ["NULL_NPU_GIB"] = str(_DEVICE_GIB)  # one rank may hold every pipeline stage
        os.environ["NULL_NPU_SOURCES"] = str(int(question.wants_sources))
        args, skipped = parse_flags_of_a_step(
            model, flags, optimization_level=3, skip_tokenizer_init=True, language_model_only=True
        )
        self._question, self._layer_counts, self._stack = question, list[int](), contextlib.ExitStack()
        self._ignored = [*skipped, *_play_the_first_rank(args, scratch)]
        self._model, self._fewer_sizes = model, list[Setting]()
        self._stack.enter_context(applied([_showing_skipped_towers]))
        if scheme := question.scheme:
            vars(args).update(model=str(schemes.quantised_copy(model, scratch)), quantization="ascend")
            self._stack.enter_context(applied([schemes.by_kind_of_layer], scheme))
            why = "the experts and the large linear layers are taken to be quantised, and nothing else"
            self._ignored.append(Setting("scheme", scheme, "assumed", why))
        elif args.quantization == "ascend":
            schemes.require_a_description(model)
        if selection.choice() == "off":
            args.compilation_config.inductor_compile_config.pop("ascend_compile", None)
        else:
            selection.require_our_platform()
            trust_the_kernels(args)
            our_options(args)["dump_dir"] = None
            if folder := self._question.dump_dir:  # a server dumps each rank to a subfolder
                (scratch / "rank_0_dp_0").symlink_to(folder)
                our_options(args)["dump_dir"] = str(scratch)
        super().__init__(args)

    def adjust_config(self) -> None:
        config = self.config
        most = config.scheduler_config.max_num_seqs - bool(self._question.prompt)
        _require_room(config, min(max(self._question.requests), most), self._question.prompt)
        self._requests_to_count = sorted({min(n, most) for n in self._question.requests})
        config.cache_config.kv_cache_memory_bytes = _KV_CACHE_BYTES
        config.cache_config.num_gpu_blocks_override = None
        sizes = sum(map(len, compat.capture_sizes(config.compilation_config)))
        if sizes > (_MOST_SIZES_IN_A_DUMP if self._question.dump_dir else 0):
            _capture_only_what_is_counted(config, self._requests_to_count, self._question.prompt)
            why = "only the counted batch's sizes and the largest were captured, to save time"
            self._fewer_sizes = [Setting("capture sizes", None, "fewer", why)]
        self._stack.enter_context(lone_rank.alone(config))
        if not self._question.runs_all_layers and (kinds := layer_kinds.kinds_of_layers(config)):
            self._layer_counts = layer_kinds.layer_counts(kinds)
            kept = len(self._layer_counts)
            self._stack.enter_context(applied([layer_kinds.first_layers], len(kinds), kept))

    def executor_class(self) -> type:
        return lone_rank.executor_class()

    def steps(self) -> dict[int, DecodeStep]:
        """By the number of requests."""
        asked = self._question
        self._traces = {n: self.trace(n, asked.context, asked.prompt) for n in self._requests_to_count}
        chip = dataclasses.replace(CHIPS[asked.chip], factors=asked.factors)
        return {n: estimate_step(trace, chip) for n, trace in self._traces.items()}

    def timeline(self, title: str, layer: int | None = None) -> Timeline:
        """Of the smallest of the `steps`."""
        return timeline_of(title, self._traces[min(self._traces)], CHIPS[self._question.chip], layer)

    def trace(self, requests: int, context: int, prompt: int) -> list[Stretch]:
        if self.in_workers(_built_layers) != len(self._layer_counts):
            self._layer_counts = []  # this model builds its layers in a way of its own, and so has them all
        return trace_step(self, requests, context, self._layer_counts, prompt)

    def describe(self) -> Deployment:
        config = self.config
        depth = config.model_config.get_total_num_hidden_layers()
        return Deployment(
            versions={name: importlib.metadata.version(name) for name in ("ascend-compile", "vllm-ascend")},
            layers=depth,
            layers_run=len(self._layer_counts) or depth,
            ranks=config.parallel_config.world_size_across_dp,
            tokens_per_request=compat.query_length(config),
            cudagraph_mode=config.compilation_config.cudagraph_mode.name,
            level=int(config.optimization_level),
            weights_gib=round(self.in_workers(_bytes_of_weights, self._layer_counts) / 2**30, 1),
            ignored=self._ignored,
        )

    def assumed_kernels(self) -> list[str]:
        """Those that a server uses only once they pass the self-check on its NPU."""
        return list(self.in_workers(_unconfirmed_kernels))

    def write_dump(self, steps: Sequence[StepComparison], stock: Timeline) -> None:
        timelines = [stock, self.timeline("Ours", stock.layer)]
        self.in_workers(_write_dump, self._model, steps, timelines, [*self._ignored, *self._fewer_sizes])

    def close(self) -> None:
        """The process ends next, and no other holds anything of this engine's."""


@patch(
    "vllm.model_executor.models.utils:StageMissingLayer.named_children",
    "We skip a model's vision tower. vllm-ascend may still convert its layers, and then expects the result.",
)
def _showing_skipped_towers(original: Method) -> Method:
    return lambda skipped: (vars(skipped).get("module") or nn.Module()).named_children()


def _play_the_first_rank(args: EngineArgs, scratch: Path) -> list[Setting]:
    """Changes what one process with no weights cannot honour, and returns the changes that bear on a step."""
    ignored = []
    if (stages := args.pipeline_parallel_size) > 1:
        why = "the stages run one after the other, so one rank counts them all, without the transfers"
        ignored.append(Setting("pipeline_parallel_size", stages, 1, why))
    if transfer := args.kv_transfer_config:
        why = "there is no peer or store to connect to, so the node keeps its role and moves no cache"
        ignored.append(Setting("kv_connector", transfer.kv_connector, None, why))
        transfer.kv_connector, transfer.kv_connector_module_path = "IdleConnector", _IDLE_CONNECTOR
    vars(args).update(load_format="dummy", pipeline_parallel_size=1)
    args.additional_config = {**(args.additional_config or {}), "enable_cpu_binding": False}
    if TheirSource().has("vllm_ascend.ascend_config.AscendConfig.runtime_config_path"):
        # vllm-ascend would write over the file in the working folder, which a running server may be reading.
        args.additional_config["runtime_config_path"] = str(scratch / "runtime_config.json")
    args.compilation_config.debug_dump_path = None
    return ignored


def _require_room(config: VllmConfig, requests: int, prompt: int) -> None:
    room = config.scheduler_config.max_num_batched_tokens - requests * compat.query_length(config)
    if prompt and not requests:
        raise InputError("--prompt needs a --max-num-seqs of at least 2")
    if prompt and prompt > (most := min(room, config.model_config.max_model_len - 1)):
        raise InputError(
            f"a step of {requests} requests has room for a prompt of {max(most, 0):,} tokens, and not "
            f"{prompt:,}. Raise --max-num-batched-tokens or --max-model-len"
        )


def _capture_only_what_is_counted(config: VllmConfig, requests: Sequence[int], prompt: int) -> None:
    """Keeps the sizes that these batches are padded to, and the largest, which sizes the MoE buffers."""

    def padded(sizes: Sequence[int], batches: Sequence[int]) -> set[int]:
        return {min((size for size in sizes if size >= batch), default=0) for batch in batches}

    def with_largest(some: set[int], sizes: Sequence[int]) -> list[int]:
        return sorted({*some, max(sizes, default=0)} - {0})

    compilation, length = config.compilation_config, compat.query_length(config)
    mixed, decode = compat.capture_sizes(compilation)
    counted = padded(mixed, [n * length + more for n in requests for more in (0, prompt)])
    asked = user_settings(config)
    asked.prompt_sizes = [size for size in asked.prompt_sizes if size in counted]  # which are raced
    compat.set_capture_sizes(
        config, with_largest(counted, mixed), with_largest(padded(decode, requests), decode)
    )


def _built_layers(worker: Worker) -> int:
    layers = layer_kinds.decoder_layers(worker.get_model(), worker.vllm_config)
    return sum(any(True for _ in layer.parameters()) for layer in layers)


def _bytes_of_weights(worker: Worker, counts: Sequence[int]) -> int:
    def size(module: nn.Module) -> int:
        return sum(weight.nbytes for weight in module.parameters())

    layers = layer_kinds.decoder_layers(worker.get_model(), worker.vllm_config)
    return size(worker.get_model()) + sum(
        size(layer) * (n - 1) for layer, n in zip(layers, counts, strict=False)
    )


def _unconfirmed_kernels(worker: Worker) -> list[str]:
    session = worker.ascend_compile.session
    confirmed = {kernel.name for kernel in session.integration.device.kernels if kernel.confirmed}
    return sorted({check.kernel for check, _ in session.compiler.verdicts()} - confirmed)


def _write_dump(
    worker: Worker,
    model: str,
    steps: Sequence[StepComparison],
    timelines: Sequence[Timeline],
    ignored: Sequence[Setting],
) -> None:
    session = worker.ascend_compile.session
    request = user_settings(worker.vllm_config)
    request.options = dataclasses.replace(request.options, dump_dir=session.options.dump_dir.resolve())
    session.report.model, session.report.steps = model, list(steps)
    session.report.timelines = list(timelines)
    session.report.launches = Launches(steps[0].baseline.launches, steps[0].ours.launches)
    session.write_report(ignored=ignored)
