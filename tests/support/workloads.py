"""Runs a workload on the host with `check=true`, at a level, and says which graphs replayed."""

from dataclasses import dataclass
from typing import Any

import pytest

from tests.support.engines import PROMPTS, report_in
from tools.forked import run_forked
from tools.host import generate, start

slow = pytest.mark.slow
LEVELS = pytest.mark.parametrize("level", [3, pytest.param(0, marks=slow)], ids="O{}".format)
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
QWEN3_MOE = {**EXPERTS, "num_experts": 4}
DEEPSEEK = {
    **EXPERTS,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "num_key_value_heads": 4,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "head_dim": ...,
}


@dataclass
class Served:
    result: Any
    steps: dict
    padded: float
    report: dict
    output: str

    def replayed(self, level, *modes):
        """Whether padded batches ran in graphs of just these modes, or in none at -O0."""
        ran = {mode for mode in ("FULL", "PIECEWISE") if self.steps[mode]}
        unfused = [
            each for each in self.report["settings"] if each["name"] == "capture_fusion" and each["reason"]
        ]
        assert not level or ("captured without" not in self.output and not unfused), self.output[-3000:]
        return ran == set(modes or ("FULL", "PIECEWISE")) and self.padded > 0 if level else not ran


def greedy(llm):
    return generate(llm, PROMPTS, 6)


def serve(folder, model, level, scenario=greedy, options=None, prepare=None, **engine_args):
    """`prepare` runs in the engine's process, before it starts."""
    config = {"cudagraph_capture_sizes": [4, 48], **engine_args.pop("compilation_config", {})}
    engine_args |= {"optimization_level": level, "compilation_config": config, "disable_log_stats": False}
    finished = run_forked(
        _serve, folder, model, prepare, scenario, {"check": True, **(options or {})}, engine_args
    )
    return Served(*finished.result, report_in(folder), finished.output)


def _serve(folder, model, prepare, scenario, options, engine_args):
    from prometheus_client import REGISTRY

    if prepare:
        prepare()
    llm = start(folder, model, options, **engine_args)
    result, sample = scenario(llm), REGISTRY.get_sample_value
    steps = {
        mode: sample("ascend_compile_steps_total", {"mode": mode}) for mode in ("FULL", "PIECEWISE", "NONE")
    }
    return result, steps, sample("ascend_compile_padded_tokens_total")
