"""Compiles a model that has no weights, for `ascend-compile dump`. One process plays the first rank."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ascend_compile.files import InputError
from ascend_compile.platform.commands.flags import engine_config, our_options, parse_engine_flags, refusals_of
from ascend_compile.platform.commands.weightless import dump_preview
from ascend_compile.platform.selection import active_platform, choice, require_our_platform
from ascend_compile.report import Setting
from ascend_compile.timing.chips import CHIPS

_ONE_RANK = ("pipeline_parallel_size", "data_parallel_size", "prefill_context_parallel_size")


class DryRun:
    """Checks the flags, and then builds and compiles the weightless model."""

    def __init__(
        self, model: str, flags: Sequence[str], target: str | None, folder: Path, on_the_null_npu: str
    ) -> None:
        """`on_the_null_npu` is the command that can answer where this one cannot."""
        os.environ |= {"VLLM_DISABLE_COMPILE_CACHE": "1", "VLLM_USE_AOT_COMPILE": "0"}
        args = parse_engine_flags(model, flags)
        if choice() == "off":
            raise InputError(f"a dump of stock needs the null NPU: ASCEND_COMPILE=off {on_the_null_npu}")
        require_our_platform()
        from ascend_compile.platform.commands.weightless.dump_model import WeightlessModel

        ignored = {name: getattr(args, name) for name in _ONE_RANK if getattr(args, name) > 1}
        vars(args).update(dict.fromkeys(ignored, 1), load_format="dummy")
        args.compilation_config.debug_dump_path = None
        our_options(args).pop("dump_dir", None)
        is_preview = bool(target) and active_platform() == "host"
        # The null NPU plays an A2 or an A3, and only the chip itself can speak for another.
        instead = (
            f"In a checkout of ascend-compile, run: {on_the_null_npu}"
            if target in CHIPS
            else f"Run it without --target, under vllm-ascend on a {target}"
        )
        with _as_unknowable(model, instead) if is_preview else contextlib.nullcontext():
            if is_preview:
                dump_preview.require_unquantised(args)
            config = engine_config(args)
            self._model = WeightlessModel(config, target, folder, ignored)
            if is_preview:
                dump_preview.require_built_alike(self._model.module, config)
        self._is_preview, self._caveat = is_preview, None
        if is_preview or target not in (None, self._model.own_chip):
            self._caveat = (
                f"This is a preview: it holds this machine's graph against the {target}'s kernel limits. "
                f"It cannot know what vllm-ascend launches there, or what a fusion would save. {instead}"
            )

    def compile(self) -> None:
        self._model.compile()
        report = self._model.report
        report.caveat = self._caveat
        if self._is_preview:
            report.remarks = dump_preview.against_stock(report.remarks)
        self._model.write([Setting("target", None, "a preview", self._caveat)] if self._caveat else [])

    def close(self) -> None:
        """No clean-up is needed."""


@contextlib.contextmanager
def _as_unknowable(model: str, instead: str) -> Iterator[None]:
    """Whatever stops the host from building a model says nothing of the chip."""
    try:
        with refusals_of(model):
            yield
    except InputError as error:
        cause = str(error).removeprefix(f"cannot use {model}: ").rstrip(".")
        raise InputError(
            f"the host cannot know what vllm-ascend would run for {model} ({cause}). {instead}"
        ) from error
