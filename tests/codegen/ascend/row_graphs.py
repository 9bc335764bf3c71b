"""Random graphs of row-wise work, with a few ops across tokens, and a run between guard regions."""

import contextlib
import random
from unittest import mock

import torch
import torch.nn.functional as F
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx import Interpreter
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ascend_compile.codegen.call import ROWS
from ascend_compile.codegen.rewrite import Terms, generate
from ascend_compile.codegen.triton import launch
from ascend_compile.devices.ascend.generator import TritonGenerator
from ascend_compile.fx import sizes
from ascend_compile.fx.nodes import placeholders
from ascend_compile.fx.trace import trace_function
from ascend_compile.passes.rule import Context

npu = torch.ops.npu
TABLE_ROWS, PAGES, PAGE_ROWS = 11, 5, 4
_GUARD, _PATTERN = 4096, 0xFF  # which is a NaN in every float


class RowGraph:
    """The same seed gives the same function, whatever the number of tokens."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.seed, self.dtype = seed, rng.choice([torch.bfloat16, torch.float16, torch.float32])
        self.heads, self.size = rng.choice([1, 2, 3, 4, 8]), rng.choice([4, 8, 24, 64, 200])
        self.tokens = rng.choice([1, 2, 3, 4, 8])
        self.is_symbolic = rng.random() < 0.5
        self.buffer_bytes = rng.choice([192, 16, 4]) * 1024

    def inputs(self, tokens):
        width, rng = self.heads * self.size, torch.Generator().manual_seed(self.seed)

        def floats(*shape):
            return torch.randn(shape, generator=rng).to(self.dtype)

        slots = torch.randperm(PAGES * PAGE_ROWS, generator=rng)[:tokens].int()
        slots[1::3] = -1
        by_token = [floats(tokens, 3 * width), floats(tokens, width)]
        by_token += [torch.randint(-TABLE_ROWS, TABLE_ROWS, [tokens], generator=rng), slots]
        caches = [floats(PAGES, PAGE_ROWS, self.heads, self.size) for _ in "kv"]
        return [*by_token, floats(3 * width), floats(TABLE_ROWS, self.size), *caches]

    def __call__(self, packed, plain, positions, slots, weights, table, *caches):
        rng, heads, size = random.Random(self.seed), self.heads, self.size
        pool = [*packed.chunk(3, -1), plain, packed.unflatten(-1, (heads, 3 * size))[..., size : 2 * size]]

        def pick():
            return pool[-1 - min(int(rng.expovariate(0.7)), len(pool) - 1)]

        def by_head():
            return pick().reshape(-1, heads, size)

        def either():
            return rng.choice([lambda: by_head().flatten(1), by_head])()

        def like(x):
            return pick().reshape(x.shape)

        def weight(x):
            start = rng.choice([0, 1, size])
            return weights[start : start + x.shape[-1]]

        def cut(x):
            at = rng.choice([1, x.shape[-1] // 4, x.shape[-1] // 2])
            return torch.cat([-x[..., at:], like(x)[..., :at].to(x.dtype)], -1)

        def angles():
            return table[positions][:, None]

        unary = [F.silu, F.relu, F.gelu, torch.tanh, torch.sigmoid, torch.abs, lambda x: x.clamp(-1, 0.5)]
        unary += [lambda x: (x * x + 1).rsqrt(), lambda x: 1 - x, lambda x: F.gelu(x, approximate="tanh")]
        steps = [
            lambda x: rng.choice(unary)(x),
            lambda x: rng.choice([torch.add, torch.sub, torch.mul, torch.maximum])(x, like(x)),
            lambda x: (x * 0.5).add_(like(x), alpha=2).tanh_(),
            lambda x: x / (like(x).abs() + 1),
            lambda x: x * weight(x),
            lambda x: x.to(rng.choice([torch.float32, self.dtype])),
            lambda x: x.clone(),
            lambda x: torch.where(plain.reshape(x.shape) > 0.5, x, 0.25),
            lambda x: x - rng.choice([torch.mean, torch.amax])(like(x), -1, keepdim=True),
            lambda x: x * like(x).square().mean(-1).sqrt().unsqueeze(-1),
            lambda x: x.softmax(-1),
            lambda x: F.layer_norm(x.float(), x.shape[-1:]).to(self.dtype),
            lambda x: npu.npu_rms_norm(x.to(self.dtype), weight(x))[0],
            lambda x: npu.npu_swiglu(torch.cat([x, like(x).to(x.dtype)], -1)),
            cut,
            lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
            lambda x: x.reshape(-1, heads, size) * angles(),
            lambda x: x.reshape(-1, heads, size) + by_head()[:, :1],
            lambda x: (x.reshape(1, -1, heads, size).transpose(1, 2) * 2).transpose(1, 2),
            lambda x: npu.npu_rotary_mul(by_head().to(self.dtype), angles(), -angles(), "half"),
            lambda x: x.reshape(-1, heads, size).transpose(1, 2).reshape(x.shape),
            lambda x: x - x.mean(0, keepdim=True),
            lambda x: x.softmax(0),
            lambda x: torch.cat([x[1:], x[:1]]),
            lambda x: torch.cat([x, x * 2]).unflatten(0, (2, -1))[1],
        ]
        for _ in range(rng.randint(2, 7)):
            pool.append(rng.choice(steps)(either()))
        results = [pool[-1], *(x for x in pool[5:-1] if rng.random() < 0.3)]
        if rng.random() < 0.3:
            results += npu.npu_dynamic_quant(either().to(self.dtype))
        if rng.random() < 0.4:
            key, value = (by_head().to(self.dtype).contiguous() for _ in "kv")
            npu.npu_scatter_pa_kv_cache(key, value, *caches, slots, cache_mode="Norm")
        return results

    def generated(self):
        """The graph with generated kernels, and their uses."""
        env = ShapeEnv()
        symbol = env.create_symintnode(
            env.create_symbol(13, ConstantSource("T"), DimDynamic.DYNAMIC), hint=13
        )
        tokens, examples = symbol if self.is_symbolic else self.tokens, self.inputs(self.tokens)
        with env.suppress_guards():
            with FakeTensorMode(shape_env=env):
                shapes = [(tokens, *x.shape[1:]) if i < 4 else x.shape for i, x in enumerate(examples)]
                fakes = [torch.empty(shape, dtype=x.dtype) for shape, x in zip(shapes, examples, strict=True)]
            module = trace_function(self, fakes)
            sizes.inline(module.graph)
            context = Context(None, tokens=(2, 16) if self.is_symbolic else (tokens, tokens))
            terms = Terms(
                _SmallChip(self.buffer_bytes),
                lambda name: None,
                captured=True,
                batch_invariant=False,
                folds=True,
                indices_are_valid=True,
            )
            uses, _ = generate(module.graph, context, terms, placeholders(module.graph)[4:6])
            sizes.bind(module.graph)
        module.graph.lint()
        return module, uses


class _SmallChip(TritonGenerator):
    """Few cores and a small buffer, so that small tensors meet every kind of loop."""

    cores = 2

    def __init__(self, buffer_bytes):
        super().__init__("A2", torch.device("npu", 0))
        self.buffer_bytes = buffer_bytes


@contextlib.contextmanager
def cache_write_on_the_cpu():
    def write(key, value, key_cache, value_cache, slots, **_):
        for new, cache in (key, key_cache), (value, value_cache):
            cache.flatten(0, 1)[slots[slots >= 0].long()] = new[slots >= 0]

    with torch.library._scoped_library("npu", "IMPL") as library:
        library.impl("npu_scatter_pa_kv_cache", write, "CPU")
        yield


class Guarded(Interpreter):
    """Runs a graph on the CPU, and each generated kernel on the NPU with guard regions round its tensors."""

    def call_function(self, target, args, kwargs):
        if target is not ROWS:
            return super().call_function(target, args, kwargs)
        buffers, allocate = [], launch.new_results

        def guarded(x, has_values=True):
            """All else in its buffer is the pattern, the gaps between its rows too."""
            reach = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            buffer = torch.full([(reach + 2 * _GUARD) * x.itemsize], _PATTERN, dtype=torch.uint8)
            places = torch.arange(reach).as_strided(x.shape, x.stride()) + _GUARD
            if has_values:
                buffer.view(x.dtype)[places] = x
            buffers.append((on_device := buffer.npu(), buffer, places, x.dtype))
            return on_device.view(x.dtype).as_strided(x.shape, x.stride(), _GUARD)

        def new_results(program, like, tokens):
            return [guarded(x, has_values=False) for x in allocate(program, torch.empty(0), tokens)]

        inputs, caches = ([guarded(x) for x in tensors] for tensors in args[:2])
        with mock.patch.object(launch, "new_results", new_results):
            ROWS(inputs, caches, *args[2:])
        written = []
        for i, (on_device, before, places, dtype) in enumerate(buffers):
            after = on_device.cpu()
            if i >= len(inputs):
                written.append(after.view(dtype)[places])
                before.view(dtype)[places] = written[-1]
            assert after.equal(before), f"a stray store in or beside tensor {i}"
        for cache in args[1]:
            cache.copy_(written.pop(0))
        return written


def check(seed):
    """Gives the programs that it compared with eager."""
    graph = RowGraph(seed)
    module, uses = graph.generated()
    tokens = (5, 9)[seed % 2] if graph.is_symbolic else graph.tokens
    mine, theirs = graph.inputs(tokens), graph.inputs(tokens)
    got, want = Guarded(module).run(*mine), graph(*theirs)
    tolerance = {torch.bfloat16: 4e-2, torch.float16: 6e-3, torch.float32: 1e-4}[graph.dtype]
    for a, b in zip([*got, *mine], [*want, *theirs], strict=True):
        margin = 2 if b.dtype == torch.int8 else tolerance * b.float().abs().max().item()
        torch.testing.assert_close(a, b, rtol=0, atol=margin, msg=lambda text: f"seed {seed}: {text}")
    return [use.program for use in uses]
