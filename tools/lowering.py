"""Lowers Triton kernels with the vendor's compiler, as far as its wheels go without CANN.

tools/run triton python tools/lowering.py [--chips A2,A3,950] FILE...

A file is a dump's `piece_*_kernels.py`. One line of JSON is printed for each kernel and chip. The last stage,
which makes a binary, comes only with CANN, so the verdict is whether the module before it gets saved.
"""

import argparse
import importlib.util
import json
import math
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.ascend import compiler as ascend
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import JITFunction

TARGETS = {"A2": "Ascend910B3", "A3": "Ascend910_9382", "950": "Ascend950PR_9579"}
_WHEEL = Path(ascendnpuir.__file__).parent
_FLAGS = ["--enable-hfusion-compile", "--enable-triton-kernel-compile"]


def kernels_in(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    """Each kernel, with the types of its arguments, which its docstring lists for the pointers."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for kernel in vars(module).values():
        if isinstance(kernel, JITFunction):
            dtypes = dict(re.findall(r"^ *(\w+): (\w+)\[", kernel.fn.__doc__, re.MULTILINE))
            yield kernel, {name: f"*{dtypes[name]}" if name in dtypes else "i32" for name in kernel.arg_names}


def lower(kernel: Any, signature: dict[str, str], chip: str) -> dict[str, Any]:
    linalg = _to_linalg(kernel, signature, chip)
    with tempfile.TemporaryDirectory() as folder:
        command = [f"{_WHEEL}/bin/bishengir-compile", "-", f"--target={TARGETS[chip]}", *_FLAGS]
        is_doubled = "multibuffer=False" not in kernel.fn.__doc__
        log = subprocess.run(
            [*command, f"--enable-auto-multi-buffer={is_doubled}", "--save-temps=.", "-o", "kernel"],
            input=linalg,
            cwd=folder,
            text=True,
            capture_output=True,
            env={"PATH": str(_WHEEL / "bin")},
        ).stderr
        saved = Path(folder, "module.hivm.opt.mlir")
        if not saved.exists():
            return {"refusal": (re.findall(r"ub overflow, requires.*?available", log) or [log[:2000]])[-1]}
        module = saved.read_text()
    return {
        "refusal": None,
        "buffer_bytes": _buffer_bytes(module),
        "overflowed": "Ub overflow detected" in log,  # and then fitted, without some optimisation
        "gathers": "ExtractedLoadOrStore" in linalg,
        "missing_routines": _missing_routines(module, chip),
    }


def _to_linalg(kernel: Any, signature: dict[str, str], chip: str) -> str:
    """Runs triton-ascend's first two stages. `triton.compile` would load CANN."""
    backend = ascend.AscendBackend(GPUTarget("npu", TARGETS[chip], 0))
    options = backend.parse_options({"compile_on_910_95": chip == "950"})
    metadata, context = dict(vars(options)), ir.context()
    ir.load_dialects(context)
    source = ASTSource(kernel, signature, {})
    module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
    ttir = ascend.make_ttir(module, metadata, options)
    return str(ascend.ttir_to_linalg(ttir, metadata, options, named_ops=True))


def _buffer_bytes(module: str) -> int:
    """The end of the highest block that the compiler planned in the unified buffer."""
    addresses = dict(re.findall(r"(%\w+) = \S+constant.(\d+) : i64", module))
    blocks = re.findall(r"pointer_cast\((%\w+)\).*memref<((?:\d+x)*)[a-z]+(\d+).*<ub>", module)
    ends = (
        int(addresses[start]) + math.prod(map(int, shape.split("x")[:-1])) * int(bits) // 8
        for start, shape, bits in blocks
    )
    return max(ends, default=0)


def _missing_routines(module: str, chip: str) -> list[str]:
    """Those that the module calls and the chip's library lacks, so that it could not be linked."""
    library = (_WHEEL / "lib" / f"meta_op.aiv.{'c310' if chip == '950' else 'c220'}.bc").read_bytes()
    declared = re.findall(r"func.func private @(?:_mlir_ciface_)?(\w+)", module)
    return [name for name in declared if f"_mlir_ciface_{name}".encode() not in library]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--chips", default=",".join(TARGETS))
    args = parser.parse_args()
    kernels = {kernel.__name__: (kernel, types) for path in args.files for kernel, types in kernels_in(path)}
    for name, (kernel, signature) in kernels.items():
        for chip in args.chips.split(","):
            print(json.dumps({"kernel": name, "chip": chip, **lower(kernel, signature, chip)}), flush=True)


if __name__ == "__main__":
    main()
