from collections import Counter

import pytest

from tests.support.engines import PROMPTS
from tests.support.workloads import LEVELS, greedy, serve, slow
from tools.forked import ForkedError
from tools.host import expected_tokens

pytestmark = slow


def tokens_and_hooks(llm):
    from tests.support.connectors import CALLS

    return greedy(llm), Counter(CALLS)


@LEVELS
def test_every_layers_hooks_run_at_every_step(tmp_path, level, qwen3):
    config = {
        "kv_connector": "LayerHooks",
        "kv_connector_module_path": "tests.support.connectors",
        "kv_role": "kv_both",
    }
    served = serve(tmp_path, qwen3, level, tokens_and_hooks, kv_transfer_config=config)
    tokens, hooks = served.result
    assert tokens == expected_tokens(qwen3, PROMPTS, 6) and served.replayed(level)
    assert hooks == {
        (hook, f"model.layers.{i}.self_attn.attn"): 6 for hook in ("load", "save") for i in (0, 1)
    }


def test_cpu_offload_is_refused_by_vllm_even_at_level_0(tmp_path, qwen3):
    with pytest.raises(ForkedError, match="CPU Offloading is currently only supported on CUDA-alike"):
        serve(tmp_path, qwen3, 0, kv_offloading_size=0.01)
