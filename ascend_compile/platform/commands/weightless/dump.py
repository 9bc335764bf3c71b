"""Compiles a model that has no weights, for `ascend-compile dump`. One process plays the first rank."""

import os
from collections.abc import Sequence
from pathlib import Path

from ascend_compile.platform.commands.flags import (
    engine_config,
    our_options,
    parse_flags_of_a_step,
    without_caches,
)
from ascend_compile.platform.selection import require_our_platform
from ascend_compile.report import Setting

_ONE_RANK = ("pipeline_parallel_size", "data_parallel_size", "prefill_context_parallel_size")


class DryRun:
    """Checks the flags, and then builds and compiles the weightless model."""

    def __init__(self, model: str, flags: Sequence[str], preview: str | None, folder: Path) -> None:
        """`preview` is a chip that the stand-in cannot play, whose limits then hold in place of its own."""
        without_caches()
        os.environ["VLLM_USE_AOT_COMPILE"] = "0"
        args, self._skipped = parse_flags_of_a_step(model, flags)
        require_our_platform()
        from ascend_compile.platform.commands.weightless.dump_model import WeightlessModel

        ignored = {name: getattr(args, name) for name in _ONE_RANK if getattr(args, name) > 1}
        vars(args).update(dict.fromkeys(ignored, 1), load_format="dummy")
        args.compilation_config.debug_dump_path = None
        our_options(args).pop("dump_dir", None)
        self._model = WeightlessModel(engine_config(args), preview, folder, ignored)
        self._caveat = preview and (
            f"This is a preview: it holds an A2's graph against the {preview}'s kernel limits. It cannot "
            f"know what vllm-ascend launches there. For that, serve on a {preview} with the option dump_dir."
        )

    def compile(self) -> None:
        self._model.compile()
        self._model.report.caveat = self._caveat
        preview = [Setting("target", None, "a preview", self._caveat)] if self._caveat else []
        self._model.write([*self._skipped, *preview])

    def close(self) -> None:
        """No clean-up is needed."""
