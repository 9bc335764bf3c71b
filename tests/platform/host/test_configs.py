"""What becomes of settings before any engine starts."""

import contextlib
import sys

import pytest

from tests.support.commands import run
from tests.support.engines import replaced
from tools.forked import Forked

OPTIONS = {
    "level": 1,
    "disable": ["rope"],
    "enable": ["swiglu_quant"],
    "dump_dir": "/dump",
    "cache_dir": "/cache",
    "check": True,
    "self_check": False,
    "executor": "torchair",
    "max_graphs": 9,
    "max_graph_bytes": 10**9,
}


def engine_args():
    from vllm import EngineArgs

    return EngineArgs


@pytest.fixture(scope="module")
def args():
    with contextlib.closing(Forked(engine_args)) as process:
        yield process


@pytest.mark.parametrize("compiles", [True, False])
@pytest.mark.parametrize("mode", ["NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"])
def test_each_option_under_each_graph_mode_takes_effect_or_says_why_not(args, qwen3, mode, compiles):
    from ascend_compile.devices.host.device import HostDevice
    from ascend_compile.platform.config.effective import describe_settings

    given = {
        "mode": 3 * compiles,
        "cudagraph_mode": mode,
        "inductor_compile_config": {"ascend_compile": OPTIONS},
    }
    config = args(str(qwen3), compilation_config=given, skip_tokenizer_init=True).create_engine_config()
    settings = {each.name: each for each in describe_settings(config, HostDevice(), set(), compiles)}
    for name, value in {**OPTIONS, "cudagraph_mode": mode}.items():
        assert settings[name].requested == value and (settings[name].effective != value) == bool(
            settings[name].reason
        )
    assert settings["check"].effective == (settings["cudagraph_mode"].effective != "NONE")
    assert settings["disable"].effective == ["rope"] * compiles


def planned(args, model, ranks, sequence_parallel, **engine_args):
    """The sizes that vLLM's config holds once we have fitted its defaults, and the decode graphs' tokens."""
    from ascend_compile.platform import compat
    from ascend_compile.platform.config.capture_sizes import fit_capture_sizes

    sizes = {"compilation_config": {"max_cudagraph_capture_size": 512}, "max_num_batched_tokens": 2048}
    config = args(str(model), skip_tokenizer_init=True, **sizes, **engine_args).create_engine_config()
    fit_capture_sizes(config, 3, ranks if sequence_parallel else 1, None, 1)
    decode = [
        requests * compat.query_length(config)
        for requests in compat.capture_sizes(config.compilation_config)[1]
    ]
    return config.compilation_config, decode


def test_ninety_sequences_on_sixteen_ranks(args, qwen3):
    config, decode = planned(args, qwen3, 16, True, max_num_seqs=90)
    assert decode and all(size % 16 == 0 for size in (*config.cudagraph_capture_sizes, *decode))
    assert config.max_cudagraph_capture_size == config.cudagraph_capture_sizes[-1]


@pytest.mark.parametrize(("sequence_parallel", "smallest"), [(False, 3), (True, 12)])
def test_two_drafts_on_four_ranks(args, qwen3, sequence_parallel, smallest):
    drafts = {"method": "ngram_gpu", "prompt_lookup_max": 2, "num_speculative_tokens": 2}
    _, decode = planned(args, qwen3, 4, sequence_parallel, max_num_seqs=8, speculative_config=drafts)
    assert (decode[0], decode[-1]) == (smallest, 24) and all(size % smallest == 0 for size in decode)


@pytest.mark.parametrize("drafts", [1, 2, 3, 7])
@pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE"])
def test_vllm_takes_our_sizes_again_when_it_configures_a_drafter(args, qwen3, drafts, mode):
    from vllm.config.utils import replace

    from ascend_compile.platform.config.capture_sizes import fit_capture_sizes

    drafter = {"method": "draft_model", "model": str(qwen3), "num_speculative_tokens": drafts}
    given = {"speculative_config": drafter, "compilation_config": {"cudagraph_mode": mode}, "max_num_seqs": 8}
    config = args(str(qwen3), skip_tokenizer_init=True, **given).create_engine_config()
    before = config.compilation_config.cudagraph_capture_sizes
    fit_capture_sizes(config, 3, 1, 4, 1)
    sizes = config.compilation_config.cudagraph_capture_sizes
    assert sizes != before and set(config.get_draft_decode_cudagraph_request_sizes()) <= set(sizes)
    assert replace(config).compilation_config.cudagraph_capture_sizes == sizes


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"prefill_context_parallel_size": 2}, "prefill context parallelism"),
        ({"kv_cache_dtype": "fp8"}, "a quantised KV cache"),
    ],
)
def test_what_the_host_cannot_do_is_refused_at_start(args, qwen3, flags, named):
    with pytest.raises(ValueError, match=f"host platform does not support {named}"):
        args(str(qwen3), skip_tokenizer_init=True, **flags).create_engine_config()


@pytest.mark.parametrize(("level", "given"), [(3, {}), (0, {"mode": 3, "cudagraph_mode": "FULL"})])
def test_without_vllms_torch_compile_code_the_engine_is_configured_with_graphs_alone(
    args, qwen3, level, given
):
    from ascend_compile.platform import compat
    from ascend_compile.platform.config.user_settings import user_settings

    with replaced(compat, "why_no_dynamo", lambda: "it has gone"):
        config = args(
            str(qwen3), skip_tokenizer_init=True, optimization_level=level, compilation_config=given
        ).create_engine_config()
    assert (config.compilation_config.mode, user_settings(config).reasons["mode"]) == (0, "it has gone")
    assert config.compilation_config.cudagraph_mode.has_full_cudagraphs()


def test_each_class_that_vllm_takes_by_name_exists(args):
    from vllm.utils.import_utils import resolve_obj_by_qualname

    from ascend_compile.platform.config import user_settings

    names = user_settings.COMPILER, user_settings.PASS_MANAGER, user_settings.GRAPH_WRAPPER
    assert all(isinstance(resolve_obj_by_qualname(name), type) for name in names)


@pytest.mark.parametrize(("choice", "platform"), [("off", "UnspecifiedPlatform"), ("auto", "CpuPlatform")])
def test_when_off_or_beside_a_device_of_vllms_we_change_nothing(choice, platform):
    """vLLM takes a build whose version says so for one with a CPU device."""
    code = f"""
import importlib.metadata as metadata, sys
real = metadata.version
metadata.version = lambda name: real(name) + "+cpu" * (name == "vllm" and {choice == "auto"})
from vllm.plugins import load_general_plugins
from vllm.platforms import current_platform
load_general_plugins()
from vllm.config.compilation import PassConfig
hook = PassConfig.__post_init__.__module__
print(type(current_platform).__name__, hook, "ascend_compile.ops" in sys.modules)
"""
    done = run(sys.executable, "-c", code, ASCEND_COMPILE=choice)
    assert done.out.splitlines()[-1] == f"{platform} vllm.config.compilation False", done.err
