"""Makes vllm-ascend's platform name our compiler, PIECEWISE graphs and worker."""

import dataclasses
from importlib.util import find_spec
from typing import Any

from vllm.config import CompilationMode, get_current_vllm_config_or_none

from ascend_compile.platform import compat
from ascend_compile.platform.ascend import collectives
from ascend_compile.platform.ascend.prompt_graphs import add_sizes_for_prompts
from ascend_compile.platform.config.user_settings import (
    COMPILER,
    GRAPH_WRAPPER,
    PASS_MANAGER,
    use_our_compiler,
    use_our_worker,
    user_settings,
)
from ascend_compile.platform.patching import patch
from ascend_compile.platform.vllm_types import Feature, VllmConfig
from ascend_compile.timing.chips import CHIPS
from ascend_compile.vendor.opaque import UNLISTED_ATTENTION


@patch(
    "vllm.platforms:current_platform.__class__",
    "Only one out-of-tree platform may be active, and that is vllm-ascend's.",
)
def with_our_compiler(base: Any) -> type:
    class Platform(base):
        """vllm-ascend's platform, with the five hooks that choose and configure a compiler."""

        get_compile_backend = staticmethod(lambda: COMPILER)
        get_pass_manager_cls = staticmethod(lambda: PASS_MANAGER)
        get_static_graph_wrapper_cls = staticmethod(lambda: GRAPH_WRAPPER)

        @classmethod
        def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
            use_our_compiler(vllm_config)
            super().apply_config_platform_defaults(vllm_config)

        @classmethod
        def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
            if vllm_config.model_config is None:
                return super().check_and_update_config(vllm_config)
            config, asked = vllm_config.compilation_config, user_settings(vllm_config)
            mode = config.mode
            if asked.options.executor == "torchair" and (lacking := _why_no_torchair()):
                raise ValueError(f"executor=torchair cannot run, because {lacking}. Remove that option")
            if asked.ascend_config.get("enable_static_kernel"):
                _choose_who_builds_static_kernels(vllm_config)
            super().check_and_update_config(vllm_config)
            if config.splitting_ops and compat.uses_first_runner(vllm_config):
                config.splitting_ops += [op for op in UNLISTED_ATTENTION if op not in config.splitting_ops]
            # vllm-ascend turns compilation off with the graphs. Ours is worth having without them.
            compiles = mode == CompilationMode.VLLM_COMPILE and not vllm_config.model_config.enforce_eager
            if compiles and not _is_a_helpers(vllm_config):
                if find_spec("vllm_ascend.compilation.compiler_interface"):
                    config.mode = mode
                elif config.mode != mode:
                    asked.reasons["mode"] = (
                        "this vllm-ascend has no torch.compile path, so we fuse at capture"
                    )
            if (chip := collectives.built_for_chip()) in CHIPS:
                add_sizes_for_prompts(vllm_config, chip)
            if asked.options.enable:
                from vllm_ascend.utils import enable_sp

                collectives.give_prefill_its_own_range(
                    vllm_config, collectives.built_for_chip(), enable_sp(vllm_config)
                )
            return use_our_worker(vllm_config)

    Platform.__name__ = Platform.__qualname__ = base.__name__
    return Platform


def _is_a_helpers(vllm_config: VllmConfig) -> bool:
    """Whether a worker is making this config for a module of its own, such as the n-gram drafter.

    Such a config has no session, so our compiler could not serve it.
    """
    engine = get_current_vllm_config_or_none()
    return engine is not None and user_settings(engine) is not user_settings(vllm_config)


def _why_no_torchair() -> str | None:
    return compat.why_without(Feature.TORCHAIR, "ascend")


def _choose_who_builds_static_kernels(vllm_config: VllmConfig) -> None:
    """vllm-ascend's worker builds them from its warm-up, where it can. Elsewhere, only torchair does."""
    switches, asked = vllm_config.additional_config["ascend_compilation_config"], user_settings(vllm_config)
    parallel, drafts = vllm_config.parallel_config, vllm_config.speculative_config
    drafter = drafts and not drafts.enforce_eager and drafts.draft_parallel_config
    if asked.options.executor == "torchair":
        return
    if not find_spec("vllm_ascend.compilation.static_kernel"):
        obstacle = "in this release of vllm-ascend"
    elif parallel.pipeline_parallel_size > 1:
        obstacle = "under pipeline parallelism"
    elif drafter and drafter.tensor_parallel_size != parallel.tensor_parallel_size:
        obstacle = "for a drafter on other ranks"
    else:
        switches["enable_npugraph_ex"] = False
        return
    why = f"only torchair builds static kernels {obstacle}"
    if lacking := _why_no_torchair():
        why = f"{why}, and {lacking}"
    elif "executor" not in asked.given_options and switches.get("enable_npugraph_ex", True):
        asked.options, asked.reasons["executor"] = (
            dataclasses.replace(asked.options, executor="torchair"),
            why,
        )
        return
    for name in "enable_static_kernel", "enable_super_kernel":
        switches[name] = False
        asked.reasons[f"ascend_compilation_config.{name}"] = why
