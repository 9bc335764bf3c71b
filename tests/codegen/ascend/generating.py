"""Compiles a function for the stand-in NPU as vLLM's front ends do, and the layers that the tests try."""

from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.compiler import Compiler
from ascend_compile.backend.dump import Dump
from ascend_compile.devices.ascend.device import AscendDevice
from ascend_compile.frontends.dynamo.piece import PieceJob, compile_piece
from ascend_compile.fx.nodes import is_launch, op_name, placeholders
from ascend_compile.options import Options
from ascend_compile.platform.ascend.integration import load_kernels
from ascend_compile.report import Report
from tests.support.compiling import Outcome

npu = torch.ops.npu
TOKENS = 7
"""No other size in these tests is 7, so a dimension of that size holds tokens."""


def load_the_vendors_ops():
    import vllm_ascend.ops.linear  # noqa: F401

    load_kernels()


def on_npu(values):
    return tree_map_only(torch.Tensor, lambda x: x.npu(), values)


def on_cpu(values):
    return tree_map_only(torch.Tensor, lambda x: x.cpu(), values)


@dataclass
class Compiled:
    program: object
    positions: list
    compiler: Compiler

    def __call__(self, *args):
        return self.program(
            *(args[i] if isinstance(i, int) else args[i[0]].shape[i[1]] for i in self.positions)
        )

    @property
    def launches(self):
        nodes = filter(is_launch, self.program.compilation.module.graph.nodes)
        return [name for name in map(op_name, nodes) if name not in ("", "aten::_assert_scalar")]

    @property
    def outcome(self):
        return Outcome(asdict(self.compiler.report))

    @property
    def kernels(self):
        remarks = self.compiler.report.remarks
        return [remark.kernel for remark in remarks if (remark.rule, remark.status) == ("generate", "fused")]


def compiler_for(
    chip="A2", dump=None, batch_invariant=False, cache=None, hoisted=None, expert_ranks=1, **options
):
    load_the_vendors_ops()
    how = {"batch_invariant": batch_invariant, "expert_ranks": expert_ranks}
    device, report = AscendDevice(chip, torch.device("npu", 0), **how), Report(chip)
    options = Options.parse({"level": 3} | options, catalogue().levels)
    return Compiler(options, device, report, cache, dump=dump and Dump(dump, report), hoisted=hoisted)


def compile_for_npu(function, args, tokens, captured=True, compiler=None, by_token=None, **how):
    """Sizes are static where `tokens` is one number twice. Inputs with no tokens count as weights."""
    compiler, made, args = compiler or compiler_for(**how), [], [x.detach() for x in args]
    by_token = by_token or {i: x.shape.index(TOKENS) for i, x in enumerate(args) if TOKENS in x.shape}
    dims = list(by_token.items())
    for i, dim in dims if tokens and tokens[0] != tokens[1] else ():
        torch._dynamo.mark_dynamic(args[i], dim)

    def backend(graph, inputs):
        fakes = [node.meta["example_value"] for node in placeholders(graph.graph)]
        places = {id(x): i for i, x in enumerate(args)}
        positions = [places[id(x)] if isinstance(x, torch.Tensor) else dims[0] for x in inputs]
        weights = [i for i, at in enumerate(positions) if isinstance(at, int) and at not in by_token]
        job = PieceJob(
            graph, fakes, weights=weights, tokens=tokens, captured=captured, indices_are_valid=True
        )
        made.append(Compiled(compile_piece(compiler, job), positions, compiler))
        raise _Compiled

    torch._dynamo.reset()
    try:
        torch.compile(function, backend=backend, fullgraph=True, dynamic=None)(*args)
    except torch._dynamo.exc.BackendCompilerFailed as stop:
        if not made:
            raise stop.inner_exception from None
    return made[0]


class _Compiled(Exception):
    pass


def rows(*shape, dtype=torch.bfloat16, tokens=TOKENS):
    return torch.randn(tokens, *shape).to(dtype)


def weight(*shape, dtype=torch.bfloat16):
    return (1 + torch.randn(*shape) / 4).to(dtype)


def attention_prologue(
    heads=4, kv_heads=2, size=64, rotary=None, norm=True, gate=False, neox=True, sections=None,
    dtype=torch.bfloat16, tokens=TOKENS,
):  # fmt: skip
    """From the projection to the cache, as vllm-ascend's models spell it. Every third slot is padding."""
    rotary, sizes = rotary or size, [heads * size * (1 + gate), kv_heads * size, kv_heads * size]

    def function(qkv, positions, slots, q_weight, k_weight, table, k_cache, v_cache):
        q, k, v = qkv.split(sizes, -1)
        gates = []
        if gate:
            q, *gates = (x.reshape(-1, heads * size) for x in q.view(-1, heads, 2 * size).chunk(2, -1))
        if norm:
            q = npu.npu_rms_norm(q.view(-1, heads, size), q_weight, 1e-6)[0].flatten(1)
            k = npu.npu_rms_norm(k.view(-1, kv_heads, size), k_weight, 1e-6)[0].flatten(1)
        if sections:
            q, k = npu.npu_mrope(
                positions, q.contiguous(), k.contiguous(), table, size, mrope_section=sections
            )
        else:
            q, k = torch.ops.vllm.npu_rotary_embedding(positions, q, k, table, size, rotary, neox)
        k, v = (x.view(-1, kv_heads, size).contiguous() for x in (k, v))
        npu.npu_scatter_pa_kv_cache(k, v, k_cache, v_cache, slots, cache_mode="Norm")
        return q, *gates

    slots = torch.randperm(96)[:tokens].int()
    slots[1::3] = -1
    angles = torch.randn(50, rotary // 2)
    return function, [
        rows(sum(sizes), dtype=dtype, tokens=tokens),
        torch.randint(50, [len(sections), tokens] if sections else [tokens]),
        slots,
        *(weight(size, dtype=dtype) for _ in "qk"),
        torch.cat([angles.cos(), angles.sin()], 1).to(dtype),
        *(torch.randn(6, 16, kv_heads, size).to(dtype) for _ in "kv"),
    ]


def sandwich_norms(width=512, dtype=torch.bfloat16):
    def function(x, residual, after, before):
        x = npu.npu_gemma_rms_norm(x, after, 1e-6)[0]
        normed, _, total = npu.npu_add_rms_norm(x, residual, 1.0 + before, 1e-6)
        return normed, total

    return function, [*(rows(width, dtype=dtype) for _ in "xr"), *(weight(width, dtype=dtype) for _ in "ab")]


def swiglu_quant(width=12800, is_dynamic=True):
    def function(x, scale, reciprocal, zero):
        y = npu.npu_swiglu(x)
        return (
            npu.npu_dynamic_quant(y) if is_dynamic else (torch.ops.vllm.quantize(y, scale, reciprocal, zero),)
        )

    reciprocal = 16 * weight(width)
    return function, [rows(2 * width), 1 / reciprocal, reciprocal, weight(width).round()]


def attention_gate(width=512):
    return lambda x, gate: (x * torch.sigmoid(gate),), [rows(width), rows(width)]


def quantised_gate(heads=24, size=256):
    def function(x, q_and_gate):
        return npu.npu_dynamic_quant((x * q_and_gate[..., size:].sigmoid()).flatten(1))

    return function, [rows(heads, size), rows(heads, 2 * size)]


def latent_prologue(heads=4):
    """MLA's, from the projections to the caches."""

    def function(q, kv, cos, sin, slots, gamma, rope_cache, latent_cache):
        torch._check(q.shape[0] == kv.shape[0])
        torch._check(q.shape[0] == slots.shape[0])
        turned = npu.npu_interleave_rope(q[..., 128:].unsqueeze(2), cos, sin)
        caches = rope_cache, latent_cache
        kv = kv[:, 256:].contiguous().view(-1, 1, 1, 576)
        npu.npu_kv_rmsnorm_rope_cache(kv, gamma, cos, sin, slots.long(), *caches, cache_mode="PA")
        return (turned,)

    slots = torch.randperm(96)[:TOKENS].int()
    slots[1::3] = -1
    caches = (torch.randn(6, 16, 1, size).bfloat16() for size in (64, 512))
    return function, [
        rows(heads, 192),
        rows(832),
        rows(1, 1, 64),
        rows(1, 1, 64),
        slots,
        weight(512),
        *caches,
    ]


def masked_rows():
    def function(x, is_first, gamma):
        return (npu.npu_rms_norm(torch.where(is_first[:, None], 0, x), gamma)[0],)

    return function, [rows(512), torch.arange(TOKENS) % 3 == 0, weight(512)]


def int8_keys():
    def function(key, scale, zero):
        return (torch.clamp(torch.round(key * scale + zero), -128, 127).to(torch.int8),)

    return function, [rows(2, 128), 60 * weight(1, 2, 128), weight(1, 2, 128)]


def routing_weights():
    def function(logits, rows_of_experts):
        torch._check(logits.shape[0] == rows_of_experts.shape[0])
        return F.softmax(logits.float(), -1).to(logits.dtype), rows_of_experts.flatten().abs()

    return function, [rows(8), torch.randint(-9, 9, [TOKENS, 2]).int()]


LAYERS = {
    "head 64": attention_prologue,
    "head 128": lambda: attention_prologue(size=128),
    "head 256, float16": lambda: attention_prologue(size=256, dtype=torch.float16),
    "no norm, one kv head": lambda: attention_prologue(8, 1, 128, norm=False),
    "70 heads": lambda: attention_prologue(70, 10, 128),
    "gate, partial RoPE": lambda: attention_prologue(24, 4, 256, rotary=64, gate=True),
    "interleaved RoPE": lambda: attention_prologue(neox=False),
    "interleaved RoPE, 32 heads": lambda: attention_prologue(32, 2, 128, neox=False),
    "multimodal RoPE": lambda: attention_prologue(size=128, norm=False, sections=[16, 24, 24]),
    "latent attention": latent_prologue,
    "sandwich norms": sandwich_norms,
    "wide sandwich norms": lambda: sandwich_norms(5376),
    "wider sandwich norms": lambda: sandwich_norms(8192),
    "wide SwiGLU, dynamic": swiglu_quant,
    "widest SwiGLU, dynamic": lambda: swiglu_quant(25600),
    "wide SwiGLU, static": lambda: swiglu_quant(9496, is_dynamic=False),
    "attention gate": attention_gate,
    "gate by head, quantised": quantised_gate,
    "masked rows": masked_rows,
    "int8 keys": int8_keys,
    "routing weights": routing_weights,
}
