"""Compiles a function as a user would, and compares it with eager."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_TOLERANCES = {torch.bfloat16: 6e-2, torch.float16: 1e-2}


def assert_same(got, want):
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(b, torch.Tensor) and b.is_floating_point() and b.numel():
            tolerance = _TOLERANCES.get(b.dtype, 2e-4)
            typical = b.detach().nan_to_num(0, 0, 0).abs().float().mean().item()
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
        else:
            torch.testing.assert_close(a, b)


def assert_same_memory(got, want):
    """The tensors have the same strides, offsets and lazy bits, and share memory in the same way."""

    def describe(values):
        tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.numel()]
        places = [x.untyped_storage().data_ptr() for x in tensors]
        return [
            {
                "strides": [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1],
                "offset": x.storage_offset(),
                "first to share its memory": places.index(place),
                "bits": (x.is_conj(), x.is_neg(), x.requires_grad, x.is_inference()),
            }
            for x, place in zip(tensors, places, strict=True)
        ]

    assert describe(got) == describe(want), f"{describe(got)} should be {describe(want)}"


def copies(args):
    return tree_map_only(torch.Tensor, _copy, args)


def _copy(tensor):
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@dataclass
class Outcome:
    report: dict

    @property
    def fused(self):
        return Counter(remark["rule"] for remark in self.report["remarks"] if remark["status"] == "fused")

    @property
    def kernels(self):
        return [remark["kernel"] for remark in self.report["remarks"] if remark["status"] == "fused"]

    def why(self, rule):
        missed = [remark for remark in self.report["remarks"] if remark["status"] == "missed"]
        return " | ".join(remark["reason"] for remark in missed if remark["rule"] == rule)


@dataclass
class Trial:
    folder: Path
    keeps_layouts = True

    def compile(self, function, dynamic=None, **options):
        self.dump = self.folder / f"dump_{len(list(self.folder.glob('dump_*')))}"
        folders = {"dump_dir": self.dump, "cache_dir": self.folder / "cache"}
        return torch.compile(function, backend="ascend", dynamic=dynamic, options=folders | options)

    @property
    def outcome(self):
        return Outcome(json.loads((self.dump / "report.json").read_text()))

    @torch.no_grad()
    def __call__(self, function, *args, **options):
        """Three calls on different values: one runs uncaptured, one captures, and one replays."""
        compiled, mine, calls = self.compile(function, **options), copies(args), []
        for factor in 1, 0.5, -0.75:
            theirs = copies(args)
            for original, *both in zip(*map(tree_leaves, (args, mine, theirs)), strict=True):
                for tensor in (
                    both if isinstance(original, torch.Tensor) and 0 not in original.stride() else ()
                ):
                    tensor.copy_(original * factor if original.is_floating_point() else original)
            calls.append((compiled(*mine), function(*theirs)))
            assert_same((calls[-1][0], mine), (calls[-1][1], theirs))
            if self.keeps_layouts:
                assert_same_memory((mine, calls[-1][0]), (theirs, calls[-1][1]))
        inputs = {t.untyped_storage().data_ptr() for t in tree_leaves(mine) if isinstance(t, torch.Tensor)}
        for got, want in calls:  # a later call must not have overwritten an earlier result
            for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
                if isinstance(a, torch.Tensor) and a.untyped_storage().data_ptr() not in inputs:
                    assert_same(a, b)
        return self.outcome


def rms(x, weight, eps=1e-6):
    """As transformers' Llama writes it."""
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def rotate_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., 0::2]), dim=-1).flatten(-2)


class Block(torch.nn.Module):
    """Half a decoder layer."""

    def __init__(self, width=64, eps=1e-6):
        super().__init__()
        self.eps, self.weight = eps, torch.nn.Parameter(torch.randn(width))
        self.up, self.down = torch.nn.Linear(width, 4 * width, bias=False), torch.nn.Linear(2 * width, width)

    def forward(self, x, residual):
        total = x + residual
        gate, up = self.up(rms(total, 1 + self.weight, self.eps)).chunk(2, -1)
        return self.down(torch.nn.functional.silu(gate) * up), total
