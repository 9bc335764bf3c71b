"""Finds which of a model's layers are alike, so that an engine need only run the first few."""

import multiprocessing
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from multiprocessing.connection import Connection

import torch

from ascend_compile.files import InputError
from ascend_compile.platform.commands.flags import refusals_of
from ascend_compile.platform.commands.vllm_types import VllmConfig
from ascend_compile.platform.commands.weightless.lone_rank import first_worker
from ascend_compile.platform.patching import patch
from ascend_compile.platform.vllm_types import Method

# Some models treat their first layers apart in `forward`, where no module shows it.
_FEWEST_LAYERS = 5
# These drafters read the last hidden state at most. EAGLE 3 and its like read layers all through the model.
_DRAFTERS_OF_THE_LAST_LAYER = ("mtp", "eagle", "ngram", "ngram_gpu", "suffix")
_ITS_OWN_NUMBER = re.compile(r"(layer|moe|instance)_?(idx|id|index|number)")


def decoder_layers(model: torch.nn.Module, config: VllmConfig) -> Sequence[torch.nn.Module]:
    """Empty where the model keeps them in no list of the config's length."""
    depth = config.model_config.get_total_num_hidden_layers()
    lists = [x for x in model.modules() if isinstance(x, torch.nn.ModuleList) and len(x) == depth]
    lists.sort(key=lambda layers: sum(weight.numel() for weight in layers.parameters()))
    return list(lists[-1]) if lists else []


def kinds_of_layers(config: VllmConfig) -> list[int]:
    """A number for each layer, equal for layers that are built alike. Empty if all must run.

    A child builds the model, since building leaves its layers in vLLM's and vllm-ascend's globals. torch_npu
    allows a fork only before the device is opened.
    """
    drafter = config.speculative_config
    if drafter and drafter.method not in _DRAFTERS_OF_THE_LAST_LAYER:
        return []
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_answer, args=(theirs, config))
    child.start()
    theirs.close()
    try:
        answer = ours.recv()
    finally:
        child.kill()
        child.join()
    if isinstance(answer, InputError):
        raise answer
    return list(answer)


def layer_counts(kinds: Sequence[int]) -> list[int]:
    """For each layer that must run, how many layers it stands for.

    A layer's launches also depend on its neighbours, as where experts follow a dense layer. The first and the
    last that run stand for the model's own, which meet the embedding and the LM head.
    """
    places = list(zip([None, *kinds], kinds, [*kinds[1:], None], strict=False))
    for depth in range(_FEWEST_LAYERS, len(kinds)):
        latest = {place: i for i, place in enumerate(places[: depth - 1])}
        left_out = Counter(places[depth - 1 : -1])
        if places[depth - 1][:2] == places[-1][:2] and left_out.keys() <= latest.keys():
            extra = {latest[place]: count for place, count in left_out.items()}
            return [1 + extra.get(i, 0) for i in range(depth)]
    return [1] * len(kinds)


@patch(
    "vllm.distributed.utils:get_pp_indices", "A pipeline stage is vLLM's own way to build some layers only."
)
def first_layers(depth: int, kept: int, original: Method) -> Method:
    return lambda layers, *stage: (0, kept) if layers == depth else original(layers, *stage)


def _answer(pipe: Connection, config: VllmConfig) -> None:
    try:
        with refusals_of(config.model_config.model):
            pipe.send(_build_and_sort(config))
    except InputError as refusal:
        pipe.send(refusal)


def _build_and_sort(config: VllmConfig) -> list[int]:
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
    first_worker(config)
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device(config.device_config.device),
    ):
        model = initialize_model(config)
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(_build_of(layer), len(numbers)) for layer in decoder_layers(model, config)]


def _build_of(layer: torch.nn.Module) -> Hashable:
    """Its modules' classes, weights, quantisation schemes and switches."""

    def facts(module: torch.nn.Module) -> tuple[object, ...]:
        method = getattr(module, "quant_method", None)
        weights = [(name, p.shape, p.dtype) for name, p in module.named_parameters(recurse=False)]
        switches = [
            (name, value)
            for name, value in vars(module).items()
            if isinstance(value, int | None) and not _ITS_OWN_NUMBER.search(name)
        ]
        return type(module), type(method), type(getattr(method, "quant_method", None)), *weights, *switches

    return tuple((name, facts(module)) for name, module in layer.named_modules())
