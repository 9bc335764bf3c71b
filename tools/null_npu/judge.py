"""Has transformers judge the tokens that an engine gave.

Each answer is fed to the model in fp32. Where every token is that model's first choice, greedy decoding
agrees. transformers' own bf16 is the yardstick, since it shows how much of a difference is mere rounding.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tools.null_npu.checkpoints import UNQUANTISED, as_quantised, round_trip, schemes
from tools.null_npu.traffic import Answer

Logits = Callable[[Any, int, Tensor], Tensor]
"""Runs the model on the tokens of the answer with this index."""
_FAR = 12
"""A token is far off if a logprob of its step is wrong by this many times bf16's median error."""
_ROUTER_NOISE, _ROUTER_DRAWS = 0.03, 60


@dataclass(frozen=True)
class Verdict:
    tokens: int
    first_choices: int
    error: float
    """The median difference from fp32 in the logprobs of each step's likeliest tokens."""
    bf16_error: float
    """The same for transformers in bf16."""
    flipped: int
    """Far-off tokens that fp32 gives too, once a near tie between experts goes the other way."""
    wrong: int
    """Tokens that are far off, or not within a near tie of the first choice, with no such cause."""


def _text_only(model: Any, index: int, tokens: Tensor) -> Tensor:
    return model(tokens).logits


@torch.no_grad()
def judge(folder: Path, answers: Sequence[Answer], logits: Logits = _text_only) -> Verdict:
    def logprobs(model: Any, i: int) -> Tensor:
        prompt, tokens = answers[i].prompt, answers[i].tokens
        return (
            logits(model, i, torch.tensor([prompt + tokens[:-1]]))[0, len(prompt) - 1 :]
            .float()
            .log_softmax(-1)
        )

    exact, rounded = (_load(folder, dtype) for dtype in (torch.float32, torch.bfloat16))
    wanted = [logprobs(exact, i) for i in range(len(answers))]
    errors = [_errors(answer, want) for answer, want in zip(answers, wanted, strict=True)]
    bf16_errors = [
        (logprobs(rounded, i) - want).abs().gather(1, _likeliest(answers[i])) for i, want in enumerate(wanted)
    ]
    bf16_error = torch.cat(bf16_errors).median().item()

    def is_far(i: int, want: Tensor) -> Tensor:
        worst = torch.maximum(_errors(answers[i], want).amax(1), _behind(answers[i], want))
        return ~(worst <= _FAR * bf16_error)  # so NaN is far

    far = [is_far(i, want) for i, want in enumerate(wanted)]
    unexplained = [mask.clone() for mask in far]
    for _ in _with_shaken_routers(exact):
        for i in [i for i, mask in enumerate(unexplained) if mask.any()]:
            unexplained[i] &= is_far(i, logprobs(exact, i))
    wrong = int(torch.cat(unexplained).sum())
    behind = torch.cat([_behind(answer, want) for answer, want in zip(answers, wanted, strict=True)])
    error = torch.cat(errors).nan_to_num(torch.inf).median().item()
    return Verdict(
        len(behind), int((behind == 0).sum()), error, bf16_error, int(torch.cat(far).sum()) - wrong, wrong
    )


def _likeliest(answer: Answer) -> Tensor:
    width = min(map(len, answer.logprobs))
    return torch.tensor([list(step)[:width] for step in answer.logprobs])


def _errors(answer: Answer, want: Tensor) -> Tensor:
    tokens = _likeliest(answer)
    got = torch.tensor([list(step.values())[: tokens.shape[1]] for step in answer.logprobs])
    return (got - want.gather(1, tokens)).abs()


def _behind(answer: Answer, want: Tensor) -> Tensor:
    return want.amax(1) - want.gather(1, torch.tensor(answer.tokens)[:, None])[:, 0]


def _with_shaken_routers(model: Any) -> Any:
    """Changes only the weights that choose experts, each time anew, and by as little as rounding does."""
    routers = {
        weight: weight.clone()
        for name, weight in model.named_parameters()
        if name.endswith("mlp.gate.weight")
    }
    rng = torch.Generator().manual_seed(0)
    for _ in range(_ROUTER_DRAWS if routers else 0):
        for weight, original in routers.items():
            weight.copy_(original * (1 + _ROUTER_NOISE * torch.randn(weight.shape, generator=rng)))
        yield


class _QuantisedInputs(TorchFunctionMode):
    def __init__(self, scheme: str) -> None:
        self.scheme = scheme

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear:
            args = round_trip(args[0], self.scheme), *args[1:]
        return function(*args, **(kwargs or {}))


def _quantise_experts(experts: Any, scheme: str) -> None:
    """transformers stacks their weights, and has no module for each."""
    for weight in *experts.gate_up_proj, *experts.down_proj:
        weight.copy_(as_quantised(weight.float(), scheme))
    plain = experts.forward

    def forward(*args: Any) -> Any:
        with _QuantisedInputs(scheme):
            return plain(*args)

    experts.forward = forward


def _load(folder: Path, dtype: torch.dtype) -> Any:
    source = folder / UNQUANTISED if (folder / UNQUANTISED).exists() else folder
    architecture = getattr(transformers, json.loads((source / "config.json").read_text())["architectures"][0])
    config = architecture.config_class.from_pretrained(source)  # vLLM may have registered a class of its own
    model = architecture.from_pretrained(source, config=config, dtype=dtype, experts_implementation="eager")
    if model._keep_in_fp32_modules_strict and any(
        "norm" in name for name in model._keep_in_fp32_modules_strict
    ):
        model.to(dtype)  # transformers would feed such a norm's fp32 to a bf16 matmul, which torch refuses
    described = schemes(folder)
    routed = {name.partition(".experts.")[0]: x for name, x in described.items() if ".experts." in name}
    for name, scheme in routed.items():
        _quantise_experts(model.get_submodule(name).experts, scheme)
    for name, scheme in described.items():
        if ".experts." in name:
            continue
        linear = model.get_submodule(name)
        linear.weight.copy_(as_quantised(linear.weight.float(), scheme))
        linear.register_forward_pre_hook(lambda _, args, scheme=scheme: round_trip(args[0], scheme))
    return model
