"""A model whose tensors have shapes and a device but no memory, and its compilation."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import envs
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed import get_tp_group, parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.compiler import Compiler
from ascend_compile.backend.dump import Dump
from ascend_compile.devices.ascend.device import AscendDevice
from ascend_compile.devices.base import Device
from ascend_compile.options import SelfCheck
from ascend_compile.platform import compat
from ascend_compile.platform.ascend import collectives
from ascend_compile.platform.commands.vllm_types import VllmConfig, Worker
from ascend_compile.platform.commands.weightless.lone_rank import first_worker
from ascend_compile.platform.config.capture_sizes import fit_capture_sizes
from ascend_compile.platform.session import Session
from ascend_compile.report import CapturedGraph, Setting

_TOKENS = 16


class _LayoutsOnly(TorchDispatchMode):
    """torch_npu's cast to the NZ format has no fake form. It changes neither a shape nor a dtype."""

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        return args[0].detach() if "npu_format_cast" in str(op) else op(*args, **(kwargs or {}))


class WeightlessModel:
    """Builds the model on fake tensors, and traces one forward pass."""

    def __init__(
        self, config: VllmConfig, target: str | None, folder: Path, ignored: Mapping[str, int]
    ) -> None:
        self._config, self._fake = config, FakeTensorMode(allow_non_fake_inputs=True)
        worker = _first_rank(config)
        self._device = worker.device
        self._session = session = worker.ascend_compile.session
        self.report = session.report
        device = _device_for(config, session, target)
        session.integration.device, session.report.device = (
            device,
            f"{device.name} (preview)" if target else device.name,
        )
        session.options = dataclasses.replace(session.options, executor="aclgraph")
        if session.options.self_check is not SelfCheck.OFF:  # a check needs memory the size of a weight
            session.options = dataclasses.replace(session.options, self_check=SelfCheck.TRUST)
        session.dump = Dump(folder, session.report)
        session.is_weightless = True
        session.compiler = Compiler(
            session.options, device, session.report, None, session.rules, dump=session.dump
        )
        self._ignored = [
            Setting(name, n, 1, "a dump shows every layer, on one rank") for name, n in ignored.items()
        ]

        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            with torch.device("meta"):
                self.module = initialize_model(config).eval()
            session.target = lambda: self.module
            self._move_to_the_device()
            with self._fake, _LayoutsOnly():
                process_weights_after_loading(self.module, config.model_config, self._device)

    @torch.no_grad()
    def compile(self) -> None:
        config = self._config
        if config.compilation_config.mode:
            with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=_TOKENS):
                self.module(**self._inputs())

    def write(self, notes: Sequence[Setting]) -> None:
        self._session.write_report(list(self._planned_graphs()), [*self._ignored, *notes])

    def _inputs(self) -> dict[str, object]:
        model = self._config.model_config
        with self._fake, self._device:
            rows = [3] * model.uses_mrope
            inputs = {"input_ids": torch.zeros(_TOKENS, dtype=torch.int32), "inputs_embeds": None}
            if model.is_multimodal_model:
                embeds = torch.zeros(_TOKENS, model.get_inputs_embeds_size(), dtype=model.dtype)
                inputs = {"input_ids": None, "inputs_embeds": embeds}
            return {
                **inputs,
                "positions": torch.zeros(*rows, _TOKENS + 1, dtype=torch.int64)[..., :_TOKENS],
                "intermediate_tensors": None,
            }

    def _move_to_the_device(self) -> None:
        """Graphs of tensors on `meta` would differ from a server's, wherever code asks for the device."""
        moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def move(old: torch.Tensor) -> torch.Tensor:
            if old.is_meta and id(old) not in moved:
                with self._fake:
                    new = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device=self._device)
                    new = torch.nn.Parameter(new, False) if isinstance(old, torch.nn.Parameter) else new
                vars(new).update(vars(old))
                moved[id(old)] = old, new
            return moved[id(old)][1] if old.is_meta else old

        for module in self.module.modules():
            for holder in module._parameters, module._buffers, vars(module):
                holder.update({name: move(x) for name, x in holder.items() if isinstance(x, torch.Tensor)})

    def _planned_graphs(self) -> Iterator[CapturedGraph]:
        session, config = self._session, self._config.compilation_config
        assert session.dump
        limit = session.integration.device.graph_limit
        fit_capture_sizes(self._config, len(session.wrappers), session.integration.token_multiple, limit, 1)
        mode, length = config.cudagraph_mode, compat.query_length(self._config)
        mixed, decode = compat.capture_sizes(config)
        sizes = [(mode.mixed_mode(), tokens) for tokens in mixed]
        if mode.separate_routine():
            sizes += [(mode.decode_mode(), n * length) for n in decode]
        for kind, tokens in sizes:
            fitting = [p for p in session.dump.pieces if p.tokens and p.tokens[0] <= tokens <= p.tokens[1]]
            histories = [p.history for p in [p for p in fitting if p.tokens == (tokens, tokens)] or fitting]
            if kind != CUDAGraphMode.NONE and histories:
                yield CapturedGraph(
                    kind.name,
                    tokens,
                    sum(history.snapshots[-1].launches for history in histories),
                    sum(history.bytes_per_token for history in histories) * tokens,
                    len(histories) if kind == CUDAGraphMode.PIECEWISE else 1,
                    estimated=True,
                )


def _first_rank(config: VllmConfig) -> Worker:
    """A worker that joins no other, and whose groups then claim the size that was asked for."""
    parallel = config.parallel_config
    ranks, parallel.tensor_parallel_size, parallel.world_size = parallel.tensor_parallel_size, 1, 1
    worker = first_worker(config)
    parallel.tensor_parallel_size = parallel.world_size = ranks
    for group in filter(None, (get_tp_group(), parallel_state._EP)):
        group.world_size = ranks
    return worker


def _device_for(config: VllmConfig, session: Session, target: str | None) -> Device:
    own, group = session.integration.device, get_tp_group()
    chip = target or own.chip
    if not chip:
        return own
    if target:
        collectives.give_prefill_its_own_range(config, chip)
    groups = {group.unique_name: ("no communicator", group.world_size)}
    return AscendDevice(
        chip,
        own.torch_device,
        groups,
        envs.VLLM_BATCH_INVARIANT,
        bool(target),
        collectives.ruled_out(config, chip),
        extra_kernels=catalogue().kernels,
    )
