"""An engine that gives logits, and whose rewrites and graphs can be switched, for `ascend-compile verify`."""

import functools
import random
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ascend_compile.devices.arithmetic import COMPUTES_NOTHING, computes
from ascend_compile.files import InputError, Json
from ascend_compile.platform import compat
from ascend_compile.platform.commands.engine import OfflineEngine
from ascend_compile.platform.commands.flags import parse_engine_flags
from ascend_compile.platform.commands.vllm_types import Worker
from ascend_compile.platform.selection import active_platform, require_our_platform


class VerifiedEngine(OfflineEngine):
    """An engine of the level to verify, or of -O0 for reference."""

    def __init__(self, model: str, flags: Sequence[str], as_reference: bool) -> None:
        args = parse_engine_flags(model, flags)
        from vllm.config import CompilationConfig
        from vllm.usage.usage_lib import UsageContext

        require_our_platform()
        # A server has larger default batches than a bare engine, and so other graphs.
        args.create_engine_config = functools.partial(
            args.create_engine_config, UsageContext.OPENAI_API_SERVER
        )
        asked = args.compilation_config
        sizes = [*(asked.compile_sizes or ()), *(asked.compile_ranges_endpoints or ())]
        self._compiled_sizes = [size for size in sizes if isinstance(size, int)]
        if as_reference:
            args.optimization_level, args.compilation_config = 0, CompilationConfig()
        super().__init__(args)
        if not self.in_workers(_computes):
            raise InputError(f"there are no logits to compare: {COMPUTES_NOTHING}")

    def adjust_config(self) -> None:
        model = self.config.model_config
        if active_platform() == "ascend" and model.dtype == torch.float32 and not model.is_attention_free:
            raise InputError("Ascend has no attention kernel for float32; --dtype float16 rounds least there")

    def describe(self) -> Json:
        model, scheduler = self.config.model_config, self.config.scheduler_config
        return {
            "dtype": str(model.dtype).removeprefix("torch."),
            "level": int(self.config.optimization_level),
            "limits": (scheduler.max_num_seqs, model.max_model_len, scheduler.max_num_batched_tokens),
            "finest_dtype": "float16" if active_platform() == "ascend" else "float32",
            "has_decode_sizes": compat.has_decode_sizes(self.config.compilation_config),
            "compiled_sizes": self._compiled_sizes,
            "tokens_per_decode": compat.query_length(self.config),
            "config": model.hf_config.to_json_string(use_diff=False),
            "plugins": [self.config.parallel_config.worker_extension_cls.rpartition(".")[0]],
        }

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenises the prompts. Without a tokenizer, each word becomes an arbitrary token."""
        model = self.config.model_config
        if model.skip_tokenizer_init:
            return [
                [random.Random(w).randrange(model.get_vocab_size()) for w in text.split()] for text in texts
            ]
        return [self.engine.get_tokenizer().encode(text) for text in texts]

    def switch(self, action: str, *args: Collection[object] | None) -> object:
        """Calls a method of every worker's `Switches`."""
        return self.in_workers(switch, action, *args)


def _computes(worker: Worker) -> bool:
    return computes(worker.device)


def switch(worker: Worker, action: str, *args: object) -> Any:
    """Calls a method of this worker's `Switches`."""
    from ascend_compile.platform.commands.verify_worker import Switches

    if not hasattr(worker, "ascend_compile_switches"):
        worker.ascend_compile_switches = Switches(worker.ascend_compile)
    return getattr(worker.ascend_compile_switches, action)(*args)
