"""One contender of `ascend-compile bench`. Times are in seconds."""

import math
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.files import Json
from ascend_compile.platform import compat, patching, selection
from ascend_compile.platform.commands import bench_worker
from ascend_compile.platform.commands.engine import OfflineEngine
from ascend_compile.platform.commands.flags import our_options, parse_engine_flags, trust_the_kernels
from ascend_compile.platform.commands.weightless.launch_trace import trace_step
from ascend_compile.timing.chips import CHIPS, chip_of
from ascend_compile.timing.step import DecodeStep, estimate_step

_CACHED_TOKENS, _LEAST_SHARE = 8192, 0.01
_WARM_UP_STEPS = 2
_FEWEST_CHECKED = 7
"""Requests for each batch size. Their median is judged, so one that magnifies rounding must not decide it."""


class BenchedEngine(OfflineEngine):
    """An engine that times its own steps."""

    def __init__(
        self,
        model: str,
        flags: Sequence[str],
        level: int,
        config: Mapping[str, object],
        without: str | None,
        computes: bool = True,
    ) -> None:
        """A device that computes nothing would fail every self-check."""
        args = parse_engine_flags(model, flags, max_num_seqs=32, max_model_len=-1, enable_prefix_caching=True)
        from vllm.config import CompilationConfig, CUDAGraphMode

        args.optimization_level = level
        if level == 0:
            args.compilation_config = CompilationConfig()
        vars(args.compilation_config).update(config)
        if selection.choice() == "off":
            args.compilation_config.inductor_compile_config.pop("ascend_compile", None)
        else:
            selection.require_our_platform()
            if not computes:
                trust_the_kernels(args)
        if without == "graphs":
            args.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        elif without:
            our_options(args)["disable"] = _rules_of(without)
        self._compiler = bench_worker.Stopwatch()
        with patching.applied(bench_worker.TIMED_COMPILER, self._compiler):
            super().__init__(args)
        self._random = random.Random(0)

    def adjust_config(self) -> None:
        """A small KV cache, so that the contenders may fit on the device together."""
        model, cache = self.config.model_config, self.config.cache_config
        if not (cache.kv_cache_memory_bytes or model.is_hybrid or model.is_attention_free):
            cache.kv_cache_memory_bytes = compat.kv_bytes_per_token(self.config) * _CACHED_TOKENS
        if cache.kv_cache_memory_bytes:  # the share then sizes nothing, but a start demands that it is free
            cache.gpu_memory_utilization = _LEAST_SHARE

    def describe(self) -> Json:
        """The compiler's time is unknown with several ranks, whose workers are other processes."""
        return {
            "dtype": str(self.config.model_config.dtype).removeprefix("torch."),
            "most_tokens": self.config.model_config.max_model_len,
            "most_requests": self.config.scheduler_config.max_num_seqs,
            "backend_seconds": sum(self._compiler.laps)
            if self.config.parallel_config.world_size == 1
            else None,
            "start_seconds": self.start_seconds,
            "compile_seconds": self.config.compilation_config.compilation_time,
            "memory_share": self.probe("memory_share"),
            **self.probe("machine"),
        }

    def probe(self, name: str) -> Any:
        return self.in_workers(getattr(bench_worker, name))

    def sample_logits(self) -> object:
        """For each of three batch sizes, which run the graphs that are timed, with padding."""
        rng, samples = random.Random(0), []
        for size in 1, 7, 31:
            repeats = math.ceil(_FEWEST_CHECKED / size)
            batches = [[self._prompt(3 + i % 5, rng) for i in range(size)] for _ in range(repeats)]
            samples.append([request for batch in batches for request in self.logits(batch, 3)])
        return samples

    def decode(self, batch: int, context: int, steps: int) -> float:
        """The median decode step. The prompts never change, so that the prefix cache holds them."""
        prompts = [self._prompt(context, random.Random(i)) for i in range(batch)]
        self.submit(prompts, steps + _WARM_UP_STEPS + 2)
        laps = []
        while self.engine.has_unfinished_requests():
            start = time.perf_counter()
            self.engine.step()
            laps.append(time.perf_counter() - start)
        return statistics.median(laps[-steps - 1 : -1])  # with async scheduling, the last one only collects

    def model_part(self, context: int, steps: int) -> float | None:
        """The time of the graph and the LM head, in a step at batch 1."""
        if not self.probe("start_timing_the_model"):
            return None
        self.decode(1, context, steps)
        laps = self.probe("stop_timing_the_model")[-2 * steps :]
        return statistics.median(map(sum, zip(laps[::2], laps[1::2], strict=False)))

    def prefill(self, tokens: int) -> float:
        prompt, start = self._prompt(tokens, self._random), time.perf_counter()
        self.complete([prompt], 1)
        return time.perf_counter() - start

    def estimate(self, batch: int, context: int) -> DecodeStep:
        """A whole decode step's launches on a stand-in NPU, and their time by the model."""
        chip = CHIPS.get(
            chip_of(self.probe("machine")["name"]), CHIPS["A2"]
        )  # the caller then takes only counts
        return estimate_step(trace_step(self, batch, context), chip)

    def decode_by_the_devices_clock(self, batch: int, context: int) -> float:
        """For the simulated NPU, whose steps take the CPU far longer than any NPU."""
        self.submit([self._prompt(context, random.Random(i)) for i in range(batch)], _WARM_UP_STEPS + 4)
        laps = []
        while self.engine.has_unfinished_requests():
            self.engine.step()
            laps.append(self.probe("device_seconds"))
        return float(statistics.median(laps[1:]))

    def _prompt(self, length: int, rng: random.Random) -> list[int]:
        return rng.choices(range(self.config.model_config.get_vocab_size()), k=length)


def _rules_of(feature: str) -> list[str]:
    fusions = sorted({rule.name for rule in catalogue().rules} - {"linear", "pack_weights"})
    return {"fusion": fusions, "packing": ["pack_weights"], "planning": ["plan_memory"]}[feature]
