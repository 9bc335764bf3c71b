"""What a launch must do, from its kernel's name and its tensors: its kind, the bytes to move, the FLOPs."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

# The first match counts. CANN, torch_npu and ATen spell a kernel alike, but for case and underscores.
_KINDS = {
    "prefetch": r"^(cmoasync|prefetch)",
    "collectives": r"hccl|distribute(dispatch|combine)|^(allreduce|allgather|reducescatter|alltoall)(base)?$",
    "experts": r"groupedmatmul|dispatchffn|megamoe",
    "matmul": r"matmul|gemm$|^(add|b|baddb)?mm(weightnz)?$|^linear$|^mm(all|reduce)|^mlapr",
    "attention": r"attention(?!update)|lightningindexer|sparseattn(?!\w*metadata)",
    "triton": r"^triton",
    "norms": r"norm(?!al)|rope|rotary|glu|gelumul|recurrent|conv1d",
    "quantisation": r"quant",
    "elementwise": r"^(inplace)?(adds?|subs?|muls?|divs?|neg|(dtype)?cast|to|(to)?copy|clone|fill\w*|zeros?"
    r"|ones?|sigmoid|silu|gelu|tanh|exp|r?sqrt|pow\w*|clamp\w*|s?where|greater|(eq|ne|[gl][et])(scalar|tensor)?"
    r"|abs|sign|relu|log(1p|2)?|erf|sin|cos|reciprocal|floor|ceil|round|square|softplus|rsubs?|lerp|addcmul"
    r"|(logical|bitwise)\w+|and|or|maskedfill\w*|arange|mem(cpy|set)async|reducesum|sum|mean|m(in|ax)imum)$"
    r"|stridedcopy|slice|contiguous|^(con)?catd?$|^stack$|^repeat",
    "indexing": r"index|gather|scatter|embedding|transpose|viewcopy|^moe",
}
# Kernels that have a curve of their own, within their kind.
_CURVES = {
    "dispatch": r"distributedispatch",
    "combine": r"distributecombine",
    "sparse attention": r"sparse\w*att(entio)?n(?!\w*metadata)",
    "activations": r"^(?!grouped)\w*(glu|gelumul)$",
    "gating": r"^moegating",
    "rows": r"^(scatterpakv|reshapeandcache|embedding|indexselect|gather$)",
}
_RECURRENT = r"recurrent|conv1d|selective|deltarule"
_ROUTED = r"^moe|dequantswiglu|^tritonrouted"
_STRIDED_COPY = "cann:Copy"


@dataclass(frozen=True)
class LaunchedTensor:
    """One tensor of a launch."""

    sizes: Sequence[int]
    itemsize: int
    is_table: bool = False
    """A kernel may read only some of its rows, as with a KV cache or an embedding table."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.itemsize


@dataclass(frozen=True)
class Load:
    """What a step's tensors hold, which their shapes do not tell."""

    requests: int
    context: int
    """The tokens that each request attends to."""
    routed_tokens: int = 0
    """The tokens of all data-parallel ranks, which share the experts."""
    experts: int = 0
    picks: int = 0
    """The experts that one token goes to."""
    expert_ranks: int = 1
    prompt: int = 0
    """The tokens of one more request, which has only just arrived."""
    window: int | None = None
    """The most tokens that this layer's attention reads for one."""


@dataclass(frozen=True)
class Work:
    """One launch, as the time model sees it."""

    kind: str
    nbytes: float
    """To and from memory or, for a collective, over the links."""
    flops: float = 0
    itemsize: int = 2
    """Of the numbers that it multiplies."""
    ranks: int = 1
    rows: int | None = None
    """Of a kernel that gives whole rows to each core."""
    own_curve: str | None = None
    cached: float = 0
    """Those of the bytes that are in the L2 cache."""

    @property
    def curve(self) -> str:
        return self.own_curve or self.kind

    @property
    def units(self) -> tuple[str, ...]:
        """What it keeps to itself while it runs, apart from the memory."""
        if self.kind == "collectives":
            return ("links", "vector") if self.own_curve else ("links",)
        if self.kind in ("attention", "experts", "int8 matmul"):
            return "cube", "vector"
        return {"matmul": ("cube",), "prefetch": ("prefetcher",)}.get(self.kind, ("vector",))


@functools.cache
def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, _plain(kernel))), "other")


def work_of(
    kernel: str, operands: Sequence[LaunchedTensor], load: Load | None = None, ranks: int = 1
) -> Work:
    """Without a `load`, no table counts for more than the launch's largest other tensor."""
    own = next((curve for curve, pattern in _CURVES.items() if re.search(pattern, _plain(kernel))), None)
    work = _work_of(kernel, [operand for operand in operands if operand.nbytes], load, ranks)
    return dataclasses.replace(work, own_curve=own)


def _work_of(kernel: str, operands: Sequence[LaunchedTensor], load: Load | None, ranks: int) -> Work:
    kind = kind_of(kernel)
    matrices = [operand for operand in operands if len(operand.sizes) > 1]
    if kind == "collectives":
        return _collective(_plain(kernel), operands, load, ranks)
    if kind == "matmul" and len(matrices) > 1:
        read = [x for x in operands if not (x.is_table and len(x.sizes) > 3)]  # MLA's prologue writes a cache
        work = _matmul(read, [x for x in matrices if x in read])
        if _plain(kernel).startswith("mlapr"):  # each token meets each of several weights once
            tokens = matrices[0].sizes[0]
            weights = sum(math.prod(x.sizes) for x in matrices if x in read and x.sizes[0] != tokens)
            return dataclasses.replace(work, flops=2 * tokens * weights)
        return work
    if kind == "experts" and len(matrices) > 1:
        return _experts(matrices, load)
    if kind == "attention" and load and operands:
        return _attention(operands, load)
    rows = math.prod(matrices[0].sizes[:-1]) if kind in ("norms", "quantisation") and matrices else None
    return Work(kind, _bytes_of_a_vector_kernel(_plain(kernel), operands, load), rows=rows)


@functools.cache
def _plain(kernel: str) -> str:
    if kernel == _STRIDED_COPY:
        return "stridedcopy"
    if kernel.startswith("triton:"):  # its author's words say nothing of how it runs
        if re.fullmatch(r"triton:routed_\w+_[0-9a-f]{8}", kernel):  # but this one is ours
            return "tritonrouted"
        return "tritonrecurrent" if re.search(_RECURRENT, kernel.replace("_", "")) else "triton"
    return re.sub(r"^(aclnn|aclrt|npu)|v\d+$", "", kernel.rpartition(":")[2].lower().replace("_", ""))


def _bytes_of_a_vector_kernel(name: str, operands: Sequence[LaunchedTensor], load: Load | None) -> float:
    plain = [operand for operand in operands if not operand.is_table]
    tables = [operand for operand in operands if operand.is_table]
    # These buffers have room for the worst routing, and the kernel visits the rows in use.
    rows = load.routed_tokens * load.picks if load and load.picks and re.search(_ROUTED, name) else math.inf
    rows /= load.expert_ranks if load and not name.startswith("moe") else 1
    sizes = [_bytes_of_rows(operand, rows) for operand in plain]
    if load and re.search(_RECURRENT, name):  # each request's state is read and written
        return sum(sizes) + sum(2 * _bytes_of_rows(table, load.requests) for table in tables)
    return sum(sizes) + sum(min(table.nbytes, max(sizes, default=0)) for table in tables)


def _bytes_of_rows(operand: LaunchedTensor, rows: float) -> float:
    return operand.nbytes * (min(rows / operand.sizes[0], 1) if len(operand.sizes) > 1 else 1)


def _matmul(operands: Sequence[LaunchedTensor], matrices: Sequence[LaunchedTensor]) -> Work:
    """The sizes of x, the weight and the result multiply to (m k n) squared, however they are laid out."""
    three = sorted(matrices, key=lambda matrix: math.prod(matrix.sizes))[-3:]
    batch = three[-1].sizes[0] if all(len(matrix.sizes) == 3 for matrix in three) else 1
    product = math.prod(math.prod(matrix.sizes) for matrix in three)
    flops = 2 * math.sqrt(product / batch)
    itemsize = matrices[0].itemsize
    return Work(
        "int8 matmul" if itemsize == 1 else "matmul", sum(x.nbytes for x in operands), flops, itemsize
    )


def _experts(matrices: Sequence[LaunchedTensor], load: Load | None) -> Work:
    """Only an expert that some token picks is read. Tokens are taken to pick evenly and independently."""
    x, *rest = matrices
    weights = [matrix for matrix in rest if len(matrix.sizes) > 2] or rest
    rows, share = float(x.sizes[0]), 1.0
    if load and load.picks:
        rows = load.routed_tokens * load.picks / load.expert_ranks
        share = 1 - (1 - load.picks / load.experts) ** load.routed_tokens
    stored, local = sum(weight.nbytes for weight in weights), weights[0].sizes[0]
    activations = sum(_bytes_of_rows(matrix, rows) for matrix in matrices if matrix not in weights)
    flops = 2 * rows * sum(math.prod(weight.sizes) for weight in weights) / local
    return Work("experts", stored * share + activations, flops, x.itemsize)


def _attention(operands: Sequence[LaunchedTensor], load: Load) -> Work:
    query, window = operands[0], load.window or math.inf
    caches = [operand for operand in operands if operand.is_table and len(operand.sizes) > 2]
    # Sparse attention is given the positions to read, for each token. Its indexer writes them.
    for indices in operands[1:-1]:
        if (
            len(indices.sizes) == 3
            and indices.itemsize == 4
            and tuple(indices.sizes[:2]) == (query.sizes[0], 1)
        ):
            window = min(window, indices.sizes[-1]) if indices.sizes[-1] > 1 else window
    # A paged cache has blocks, then a block's tokens, then a token's values. Some have a 1 in between.
    per_token = sum(math.prod([n for n in x.sizes[1:] if n > 1][1:]) * x.itemsize for x in caches)
    # Latent attention takes a prompt in a call of its own, and then no cache.
    rows, context = query.sizes[0], min(load.context, window)
    new = load.prompt if load.prompt <= rows else 0
    requests, seen = (
        0 if new == rows else load.requests,
        (new * min(new / 2, window) + (rows - new) * context),
    )
    nbytes = per_token * (context * requests + new) + 2 * query.nbytes
    return Work("attention", nbytes, 4 * math.prod(query.sizes) * seen / rows)


def _collective(name: str, operands: Sequence[LaunchedTensor], load: Load | None, ranks: int) -> Work:
    """A rank sends its share of the buffer to each other one. An all-reduce does that twice."""
    if "distribute" in name and load and operands:
        ranks, row = load.expert_ranks, operands[0].sizes[-1] * operands[0].itemsize
        whole = row * load.picks * max(load.routed_tokens / ranks, 1)
    else:
        whole = max((operand.nbytes for operand in operands), default=0) * (2 if "allreduce" in name else 1)
    return Work("collectives", whole * (ranks - 1) / ranks, ranks=ranks)
