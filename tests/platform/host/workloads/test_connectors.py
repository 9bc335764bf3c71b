from collections import Counter

from tests.engines import PROMPTS
from tests.workloads import LEVELS, greedy, serve, slow
from tools.host import expected_tokens

pytestmark = slow


def tokens_and_hooks(llm):
    from tests.connectors import CALLS

    return greedy(llm), Counter(CALLS)


@LEVELS
def test_every_layers_hooks_run_at_every_step(tmp_path, level, qwen3):
    config = {
        "kv_connector": "LayerHooks",
        "kv_connector_module_path": "tests.connectors",
        "kv_role": "kv_both",
    }
    served = serve(tmp_path, qwen3, level, tokens_and_hooks, kv_transfer_config=config)
    tokens, hooks = served.result
    assert tokens == expected_tokens(qwen3, PROMPTS, 6) and served.replayed(level)
    assert hooks == {
        (hook, f"model.layers.{i}.self_attn.attn"): 6 for hook in ("load", "save") for i in (0, 1)
    }


def twice_with_the_device_cache_cleared(llm):
    first = greedy(llm)
    assert llm.reset_prefix_cache()
    return first, greedy(llm), {m.name: m for m in llm.get_metrics()}["vllm:external_prefix_cache_hits"].value


@LEVELS
def test_cpu_offload(tmp_path, level, qwen3):
    served = serve(tmp_path, qwen3, level, twice_with_the_device_cache_cleared, kv_offloading_size=0.01)
    assert served.result == (*[expected_tokens(qwen3, PROMPTS, 6)] * 2, 16) and served.replayed(level)
