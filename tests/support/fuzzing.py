"""Random graphs, compared with eager in values, strides, aliasing and writes to inputs.

    tools/run host python -m tests.support.fuzzing --minutes 30

That tries fresh seeds, and prints the source of each graph that fails. `--first-seed N` repeats a run.
"""

import argparse
import contextlib
import itertools
import logging
import random
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.support.compiling import Trial, assert_same, assert_same_memory, rms, rotate_half

# Every value has the shape [n, 8]. a and b are earlier values, and w is a matrix of 8 by 8.
ARITHMETIC = [
    "a + b",
    "a * 0.5 + b",
    "a * b",
    "a.tanh()",
    "a.sigmoid() * a * b",
    "rms(a, w[0], 1e-2)",
    "rms(a + b, 1 + w[1], 1e-2)",
    "rms(a, w[2], 1e-2).double().float()",
    "F.layer_norm(a + b, (8,), w[0], w[1], 1e-1)",
    "F.silu(a)",
    "F.silu(a) * b",
    "F.gelu(a) * b",
    "F.silu(torch.cat([a, b], 1)[:, :8]) * b",
    "a * b + rotate_half(a) * w[3]",
    "F.linear(a, w) / 3",
    "a * len(a) / 4",
    "a.sum(0) / 4 + b",
]
COPIES = [
    "a.clone()",
    "a.clone(memory_format=torch.contiguous_format)",
    "a.contiguous()",
    "a.t().contiguous().t()",
    "a.reshape(-1).view(-1, 8)",
    "a.double().float()",
    "a.to(a.dtype)",
    "F.pad(a, (0, 0))",
    "torch.cat([a, b], 1).split(8, 1)[1].contiguous()",
    "torch.cat([a, b], 1).split(8, 1)[0].copy_(b.sin())",
]
VIEWS = [
    "a[:]",
    "a.detach()",
    "a.data",
    "a.t()[:].t()",
    "a.unflatten(1, (2, 4)).flatten(1)",
    "a[:1].expand(len(a), 8)",
    "torch.cat([a, b], 1)[:, 4:12]",
    "torch.cat([a, b], 1)[:, ::2]",
    "torch.cat([a, b]).chunk(2)[1]",
    "torch.cat([a, b])[1:][: len(a)]",
    "torch.cat([a, b]).flatten().unfold(0, 8, 1)[: len(a)]",
    "a.view(torch.int32).view(torch.float32)",
]
RARE = [
    "a.as_strided((len(a), 8), (1, 1), 0)",
    "torch.complex(a, b).conj().imag",
    "torch._neg_view(a)",
]
WRITES = [
    "a.add_(b.cos())",
    "a.mul_(0.5)",
    "a.tanh_()",
    "F.silu(a, inplace=True)",
    "a.copy_(b.sin())",
    "(a[:, :4].zero_(), a)[1]",
    "(a[1].fill_(0.25), a)[1]",
    "(a.split(4, -1)[0].copy_(b[:, 4:].sin()), a)[1]",
    "torch.add(b.sin(), b.cos(), out=a)",
    "torch.sigmoid(a, out=a)",
    "F.gelu(a, out=a) * b",
    "torch.mul(a, b, out=torch.empty_like(a))",
]
# Each gives x and y, from a buffer of 3n rows of 16.
INPUTS = [
    "base[:n, :8].clone(), base[:n, 8:].clone()",
    "base[:n, :8].clone(), base[:n, 8:].clone()",
    "base[:n, :8], base[:n, 8:]",
    "base.view(-1, 8)[1 : n + 1], base.view(-1, 8)[2 : n + 2]",
    "base.view(8, -1)[:, :n].t(), base[n : 2 * n, ::2]",
    "base.view(-1, 8)[:n], base.view(-1, 8)[:n]",
    "torch.from_numpy(base.numpy()[:n, :8]), torch.from_numpy(base.numpy()[:n, 4:12])",
    "base[:1, :8].expand(n, 8), base[n : 2 * n, :8]",
]
_NAMES = {"torch": torch, "F": F, "rms": rms, "rotate_half": rotate_half}


@dataclass(frozen=True)
class Program:
    source: str
    inputs: str
    sizes: list[int]
    options: dict

    def function(self):
        scope = dict(_NAMES)
        exec(compile(self.source, "fuzzed.py", "exec"), scope)
        return scope["graph"]

    def arguments(self, n):
        base = torch.randn(3 * n, 16, generator=torch.Generator().manual_seed(n))
        weight = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
        return (*eval(self.inputs, {"base": base, "n": n, **_NAMES}), torch.nn.Parameter(weight, False)), base


def generate(seed):
    rng = random.Random(seed)
    sizes = [size for size in rng.sample(range(2, 10), rng.choice([1, 1, 3])) for _ in range(3)]
    options = {"level": rng.choice([1, 2, 3, 3]), "self_check": rng.random() < 0.3}
    options |= {"dynamic": rng.choice([None, None, True]), "enable": rng.choice([[], ["pack_weights"]])}
    shell = Program("", rng.choice(INPUTS), sizes + sizes[:1], options)
    (x, y, w), _ = shell.arguments(sizes[0])
    values, lines = [x, y], ["def graph(v0, v1, w):"]
    for _ in range(rng.randint(3, 14)):
        (kind,) = rng.choices([ARITHMETIC, COPIES, VIEWS, WRITES, RARE], [8, 4, 4, 4, 0.25])
        a, b = (max(rng.choices(range(len(values)), k=rng.choice([1, 4]))) for _ in range(2))
        step = rng.choice(kind)
        if kind is WRITES and sorted(values[a].stride())[1] < 2:
            continue  # it overlaps itself, so the order of the writes would matter
        with contextlib.suppress(RuntimeError):  # such as a view that these strides do not allow
            values.append(eval(step, {"a": values[a], "b": values[b], "w": w, **_NAMES}))
            lines += [f"    a, b = v{a}, v{b}", f"    v{len(values) - 1} = {step}"]
    returned = {len(values) - 1, *rng.choices(range(len(values)), k=rng.choice([0, 0, 1, 2]))}
    lines.append(f"    return [{', '.join(f'v{i}' for i in sorted(returned))}]")
    return Program("\n".join(lines), shell.inputs, shell.sizes, options)


@torch.no_grad()
def compare(program, compiled):
    """Inputs of one size stay at one address and get new values, so that graphs replay."""
    eager, results = program.function(), []
    mine, theirs = ({n: program.arguments(n) for n in program.sizes} for _ in range(2))
    for n in program.sizes:
        (my_args, my_base), (their_args, their_base) = mine[n], theirs[n]
        fresh = torch.randn_like(my_base)
        for args, base in mine[n], theirs[n]:
            base.copy_(fresh)
            for x in (x for x in args[:2] if x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes):
                x.copy_(fresh[:n, :8])
        got, want = compiled(*my_args), eager(*their_args)
        assert_same((got, my_args, my_base), (want, their_args, their_base))
        assert_same_memory((my_args, got), (their_args, want))
        results.append((got, want))
    assert_same(*zip(*results, strict=True))  # a later call must not have overwritten an earlier result


def try_seed(seed, folder):
    """Says what became of the graph, or raises if we got it wrong."""
    program, trial = generate(seed), Trial(folder)
    torch._dynamo.reset()
    torch.manual_seed(seed)
    try:
        compare(program, trial.compile(program.function(), **program.options))
    except Exception as ours:
        torch._dynamo.reset()
        try:
            compare(
                program,
                torch.compile(program.function(), backend="eager", dynamic=program.options["dynamic"]),
            )
        except Exception:
            return "fails under Dynamo alone"
        raise AssertionError(
            f"seed {seed}: {program.inputs}; {program.options}\n{program.source}\n{ours!r}"
        ) from ours
    if not trial.dump.exists():
        return "has no graph"
    outcome = trial.outcome
    assert "compiling failed" not in outcome.why("compile"), f"seed {seed}: {outcome.why('compile')}"
    assert "self-check" not in str(outcome.report["remarks"]), f"seed {seed}: {outcome.report['remarks']}"
    return (
        "runs unchanged"
        if outcome.why("compile")
        else "replays"
        if outcome.report["graphs"]
        else "is compiled"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--first-seed", type=int, default=random.randrange(1 << 40))
    args, counts = parser.parse_args(), Counter()
    logging.getLogger("ascend_compile").setLevel(logging.ERROR)
    end = time.monotonic() + 60 * args.minutes
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(args.first_seed)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                counts[try_seed(seed, Path(folder))] += 1
            except AssertionError as failure:
                counts["is wrong"] += 1
                print(failure, end="\n\n", flush=True)
    print(f"{counts.total()} graphs from seed {args.first_seed}: {dict(counts)}")
    return bool(counts["is wrong"])


if __name__ == "__main__":
    raise SystemExit(main())
