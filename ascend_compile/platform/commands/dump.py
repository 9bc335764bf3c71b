"""Compiles a model that has no weights, for `ascend-compile dump`. One process plays the first rank."""

import os
from collections.abc import Sequence
from pathlib import Path

from ascend_compile.platform.commands.flags import our_options, parse_engine_flags, refusals_of
from ascend_compile.platform.selection import require_our_platform

_ONE_RANK = ("pipeline_parallel_size", "data_parallel_size", "prefill_context_parallel_size")


class DryRun:
    """Checks the flags, and then builds and compiles the weightless model."""

    def __init__(self, model: str, flags: Sequence[str], target: str | None, folder: Path) -> None:
        os.environ |= {"VLLM_DISABLE_COMPILE_CACHE": "1", "VLLM_USE_AOT_COMPILE": "0"}
        args = parse_engine_flags(model, flags)
        require_our_platform()
        from ascend_compile.platform.commands.dump_model import WeightlessModel

        ignored = {name: getattr(args, name) for name in _ONE_RANK if getattr(args, name) > 1}
        vars(args).update(dict.fromkeys(ignored, 1), load_format="dummy")
        args.compilation_config.debug_dump_path = None
        our_options(args).pop("dump_dir", None)
        with refusals_of(model):
            config = args.create_engine_config()
        self._model = WeightlessModel(config, target, folder, ignored)

    def compile(self) -> None:
        self._model.compile()

    def close(self) -> None:
        """No clean-up is needed."""
