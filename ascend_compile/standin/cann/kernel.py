"""Declares an aclnn kernel: its C parameters, how it treats each tensor, and the reference that computes it.

    kernel("RmsNorm(input, gamma, double epsilon, out y, out rstd)", references.rms_norm)

The parameters are those of `aclnnRmsNormGetWorkspaceSize`, less the last two. One without a C type is a
tensor, a scalar or a list. The reference gets those that it names, and returns a value for each `out`. A
parameter that it does not name must be absent, zero, or the value after its `=`. These words may stand before
a parameter:

    out, inout  the kernel writes it; a reference writes an `inout` itself
    strided     the kernel follows its strides, where CANN would otherwise copy it
    matrix      the same for a transposed matrix only
    nz          it may be in the NZ format
    table       the kernel reads only a few of its rows
    unused      its value has no effect on the result
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile.standin.cann.abi import float32, int8, int32, require
from ascend_compile.standin.cann.descriptors import Descriptor
from ascend_compile.standin.cann.memory import require_reachable

Reference = Callable[..., Any]
_C_TYPES = {
    "int": int, "int32": int32, "int8": int8, "bool": bool, "str": str, "double": float, "float": float32,
    "dtype": torch.dtype,
}  # fmt: skip


@dataclass(frozen=True)
class Parameter:
    """One C parameter, and how the kernel treats it."""

    name: str
    kind: Any = None
    words: frozenset[str] = frozenset()
    expected: Any = None

    @classmethod
    def parse(cls, text: str) -> "Parameter":
        declaration, _, default = text.partition("=")
        *words, name = declaration.split()
        kind = next((_C_TYPES[word] for word in words if word in _C_TYPES), None)
        return cls(name, kind, frozenset(words), ast.literal_eval(default) if default else None)


@dataclass(frozen=True)
class AclnnKernel:
    """A kernel's parameters, and the reference that computes it."""

    parameters: Sequence[Parameter]
    reference: Reference | None
    wanted: frozenset[str]
    takes_descriptors: bool
    sizes_its_results: bool
    """The CPU reads its results' sizes, so the call waits for it."""
    other_form: "AclnnKernel | None" = None
    """The same kernel with the parameters that another release of vllm-ascend gives it."""

    def taking(self, words: int) -> "AclnnKernel":
        """The form that has this many parameters besides its real numbers."""
        own = sum(each.kind not in (float, float32) for each in self.parameters)
        return self if own == words or not self.other_form else self.other_form.taking(words)

    @property
    def exchanges(self) -> bool:
        """Whether it is fused with a collective.

        Its reference then yields each rank's part, and gets theirs.
        """
        return inspect.isgeneratorfunction(self.reference)

    def compute(self, args: Sequence[Any]) -> Any:
        assert self.reference
        given, outs = {}, []
        for parameter, value in zip(self.parameters, args, strict=True):
            if not self.takes_descriptors:
                value = as_tensors(value, "nz" in parameter.words)
            if parameter.name in self.wanted:
                given[parameter.name] = value
            elif not parameter.words & {"out", "unused"}:
                require(_is_as_expected(parameter, value), f"its reference does not cover {parameter.name}")
            if "out" in parameter.words:
                outs.append(value)
        results = self.reference(**given)
        if self.exchanges:
            return results
        if outs and results is not None:
            for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
                _write(out, result)
        return None


KERNELS: dict[str, AclnnKernel] = {}


def kernel(
    declaration: str,
    reference: Reference | None,
    takes_descriptors: bool = False,
    sizes_its_results: bool = False,
) -> None:
    """Several names may stand before the bracket.

    With no reference, only the launch's counting is declared.
    """
    names, _, listed = declaration.strip().removesuffix(")").partition("(")
    parameters = [Parameter.parse(text) for text in listed.split(",")]
    wanted = frozenset(inspect.signature(reference).parameters if reference else ())
    for name in names.split():
        KERNELS[f"aclnn{name}"] = AclnnKernel(
            parameters, reference, wanted, takes_descriptors, sizes_its_results, KERNELS.get(f"aclnn{name}")
        )


def computes(declaration: str, **how: bool) -> Callable[[Reference], Reference]:
    """`kernel` as a decorator."""

    def declare(reference: Reference) -> Reference:
        kernel(declaration, reference, **how)
        return reference

    return declare


def as_tensors(value: Any, may_be_nz: bool = False) -> Any:
    if isinstance(value, list):
        return [as_tensors(member, may_be_nz) for member in value]
    if not isinstance(value, Descriptor):
        return value
    if value.nbytes:
        require_reachable(value.address)
    require(may_be_nz or not value.nz_sizes, "it takes no tensor in the NZ format there")
    return value.untiled() if value.nz_sizes else value.view


def require_dtype(name: str, tensor: Tensor | None, *dtypes: torch.dtype) -> None:
    if tensor is not None:
        require(tensor.dtype in dtypes, f"{name} is {tensor.dtype}, and must be one of {dtypes}")


def _is_as_expected(parameter: Parameter, value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.numel()
    return value == parameter.expected or (parameter.expected is None and not value)


def _write(out: Any, result: Any) -> None:
    if isinstance(out, list):
        for pair in zip(out, result or [None] * len(out), strict=True):
            _write(*pair)
    elif out is not None and result is not None and result is not out and out.numel():
        # Unlike `copy_`, a kernel does not broadcast its result.
        fits = out.numel() == result.numel()
        require(fits, f"a result has shape {list(result.shape)}, and its place {list(out.shape)}")
        out.copy_(result.reshape(out.shape))
