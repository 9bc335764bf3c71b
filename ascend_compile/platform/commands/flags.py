"""From a command's MODEL and vLLM's own flags to an engine's arguments and config."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ascend_compile.files import InputError, NeedsReplicas
from ascend_compile.options import Options, SelfCheck
from ascend_compile.platform.commands.vllm_types import EngineArgs, VllmConfig
from ascend_compile.platform.their_source import TheirSource
from ascend_compile.report import Setting

_LONGEST_MESSAGE = 400
QUANTISATION = "quant_model_description.json"
_DESCRIPTIONS = "config.json", QUANTISATION
# The largest models' descriptions of their quantisation take about 20 MiB.
_LARGEST_DESCRIPTION = 128 << 20
_MOST_LAYERS, _MOST_RANKS, _MOST_REPLICAS = 1024, 4096, 16
_NOT_IN_A_STEP = (
    *("reasoning_parser", "reasoning_parser_plugin", "tokenizer", "tokenizer_mode", "profiler_config"),
    *("model_loader_extra_config", "safetensors_load_strategy", "allowed_local_media_path"),
    *("distributed_executor_backend", "nnodes", "node_rank", "master_addr", "master_port"),
    *(f"data_parallel_{name}" for name in ("rank", "start_rank", "size_local", "address", "rpc_port")),
    *(f"data_parallel_{name}" for name in ("hybrid_lb", "external_lb", "backend")),
)


def parse_engine_flags(model: str, flags: Sequence[str], **defaults: object) -> EngineArgs:
    """Parses the flags of `vllm serve` into an engine's arguments. The flags may override `defaults`."""
    args = _engine_args(model, _parse(model, flags, defaults))
    if args.nnodes > 1 or args.data_parallel_size_local not in (None, args.data_parallel_size):
        raise InputError(
            "this command starts every rank on this node, so it cannot take one node's flags. Give those of "
            "a deployment that fits here, or let `bench --servers` compare running servers"
        )
    if args.data_parallel_size > 1:
        _become_one_replica(args)
    return args


def _become_one_replica(args: EngineArgs) -> None:
    """vLLM then takes its place among the others from the environment. A dense model's never meet."""
    with refusals_of(args.model):
        if args.data_parallel_size > _MOST_REPLICAS:
            raise ValueError(
                f"this command starts up to {_MOST_REPLICAS} replicas, as many as one node has cards"
            )
        is_alone = not args.create_model_config().is_moe
    if not is_alone and os.environ.get("VLLM_DP_SIZE") != str(args.data_parallel_size):
        raise NeedsReplicas(args.data_parallel_size)
    vars(args).update(data_parallel_size=1, data_parallel_size_local=None)


def parse_flags_of_a_step(
    model: str, flags: Sequence[str], **defaults: object
) -> tuple[EngineArgs, list[Setting]]:
    """Also skips what no step needs, so that any node's command line stands for the first rank's."""
    given, plain = (_parse(model, each, defaults) for each in (flags, ()))
    skipped = [
        name for name in vars(given) if name in _NOT_IN_A_STEP and vars(given)[name] != vars(plain)[name]
    ]
    vars(given).update({name: vars(plain)[name] for name in skipped})
    words = " ".join(f"--{name.replace('_', '-')}" for name in skipped)
    why = "they do not bear on a step of the first rank"
    return _engine_args(model, given), [Setting("skipped flags", words, None, why)] if skipped else []


def _engine_args(model: str, parsed: argparse.Namespace) -> EngineArgs:
    from vllm.engine.arg_utils import EngineArgs

    with refusals_of(model):
        return EngineArgs.from_cli_args(parsed)


def _parse(model: str, flags: Sequence[str], defaults: Mapping[str, object]) -> argparse.Namespace:
    refuse_broken_folder(model)
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        """vLLM's parser, which raises where it would exit."""

        def error(self, message: str) -> NoReturn:
            raise InputError(message)

    parser = make_arg_parser(Parser())
    parser.set_defaults(**defaults)
    with refusals_of(model):
        return parser.parse_args([*flags, f"--model={model}"])


def engine_config(engine_args: EngineArgs) -> VllmConfig:
    """Also refuses sizes that vLLM would take, and then spend hours or all memory on."""
    with refusals_of(engine_args.model):
        config = engine_args.create_engine_config()
        _require_few_layers(config.model_config.get_total_num_hidden_layers())
        if (ranks := config.parallel_config.world_size_across_dp) > _MOST_RANKS:
            raise ValueError(f"the flags ask for {ranks} ranks, and this command takes up to {_MOST_RANKS}")
    return config


def without_caches() -> None:
    """Call this before vLLM is imported."""
    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
    if TheirSource().has("vllm_ascend.worker.model_runner_v1"):
        # With no cache, vLLM would inspect Dynamo's bytecode, and refuse 0.30's DeepSeek, which does serve.
        os.environ.setdefault("VLLM_USE_BYTECODE_HOOK", "0")


def our_options(engine_args: EngineArgs) -> dict[str, object]:
    return engine_args.compilation_config.inductor_compile_config.setdefault("ascend_compile", {})


def trust_the_kernels(engine_args: EngineArgs) -> None:
    """For the null NPU, where no result can be compared. The user's `self_check=false` stands."""
    asked = our_options(engine_args).get("self_check")
    if Options.parse({"self_check": asked}, ()).self_check is SelfCheck.RUN:
        our_options(engine_args)["self_check"] = SelfCheck.TIME.value


@contextlib.contextmanager
def refusals_of(model: str) -> Iterator[None]:
    """Turns whatever vLLM raises into an InputError, while it only reads a config and flags."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        found = getattr(error, "errors", None)  # pydantic's
        first = found()[0] if callable(found) else None
        text = f"{'.'.join(map(str, first['loc']))} {first['msg']}" if first else str(error) or repr(error)
        text = " ".join(text.replace("Value error, ", "").partition("Supported architectures")[0].split())
        raise InputError(f"cannot use {model}: {text[:_LONGEST_MESSAGE]}") from error


def refuse_broken_folder(model: str) -> None:
    """Refuses a bad folder early, before vLLM's slow import and its fallback to the hub."""
    folder = Path(model)
    if model.startswith((".", "/", "~")) and not folder.exists():
        raise InputError(f"there is no model at {model}")
    for path in filter(Path.exists, (folder / name for name in _DESCRIPTIONS)):
        try:
            if not path.is_file() or path.stat().st_size > _LARGEST_DESCRIPTION:
                raise ValueError(f"it must be a file of at most {_LARGEST_DESCRIPTION >> 20} MiB")
            if not isinstance(content := json.loads(path.read_text("utf-8")), dict):
                raise ValueError("it must hold one JSON object")
            for part in content, content.get("text_config"):
                _require_few_layers(part.get("num_hidden_layers") if isinstance(part, dict) else None)
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"cannot read {path}: {error}") from error


def _require_few_layers(layers: object) -> None:
    if isinstance(layers, int) and not 0 < layers <= _MOST_LAYERS:
        raise ValueError(f"num_hidden_layers is {layers}, and must be from 1 to {_MOST_LAYERS}")
