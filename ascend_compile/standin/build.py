"""Builds stand-ins for the CANN libraries that the installed wheels link to or open.

The names come from the wheels' own ELF tables and strings, and the behaviour from `cann/`.
"""

import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ascend_compile.files import InputError

WHEELS = {"torch_npu": "**/*.so", "vllm_ascend": "*.so"}
"""The packages that call CANN, and the files that do."""
DEVICE = Path(__file__).parent / "c" / "library.c"
WAITS, PRELOADED = DEVICE.with_name("waits.c"), "libwaits.so"
LEGACY = Path(__file__).parent / "kernels" / "legacy.py"
LINKED = re.compile(
    r"acl|rt[A-Z]|Hccl|Msprof|mm[A-Z]|CheckLogLevel$|\w+_s$|_Z[A-Z]*(2ge|2fe|3atb|4hixl|4gert)"
)
LOOKED_UP = re.compile(rb"(?<!\w)(?:acl(?:nn|rt|mdl|op|Create|Destroy|Get|Set|sys)|Hccl)\w+(?=\0)")
OPENED = {"libascendsk.so", "libopapi.so", "libnnopbase.so"}
# Only these may report success with no handler: questions, settings, releases and logs. Any other call fails
# by name unless cann/ handles it, so that a call which is new to us cannot skip its work in silence.
NO_WORK = re.compile(
    r"(?!aclnn).*(Get|Peek|CanAccess|Set|Unset|[Uu]seStreamRes|Destroy|Free|Release|Close|UnLoad"
    r"|Finalize|Reset(Device|Stream)|Unregister|Dump|Debug|AppLog|CreateContext|EnablePeerAccess"
    r"|ExchangeMode|StateCallback|(Subscribe|Process)Report|TaskAbort|Repair"
    r"|HcclGroup|HcclComm(?!Init))"
)
# Opaque objects that nothing here reads.
HANDLES = {"aclCreateGraphDumpOpt", "aclopCreateAttr"}
# Every handler's name must be in the library, though an older torch_npu never asks for some.
HANDLED = re.compile(r'(?:^def |")((?:acl|Hccl)[A-Za-z0-9]+)[("]', re.MULTILINE)
# GE, which torchair drives, is a compiler of its own. It gets just enough to refuse to start.
GRAPH_ENGINE = {
    "_ZN2ge12GEInitialize": 'null_npu_log("GEInitialize"); return (void *)-1;',
    "_ZN2ge12AscendStringC": "out[0] = out[1] = 0; return out;",
    "_ZN2ge17GEGetWarningMsgV2": "out[0] = out[1] = 0; return out;",
    # An empty string of the old C++ ABI, with so many references that it is never freed.
    "_ZN2ge13GEGetErrorMsg": "static long text[4] = {0, 0, 1 << 30}; out[0] = text + 3; return out;",
    "_ZNK2ge12AscendString9GetString": 'return "";',
}
# The C++ calls that run a graph of GE's, or reach another machine's memory.
REFUSED = re.compile(r"_ZN(2ge7Session\d+(Run|Compile)|4hixl4Hixl\d+(Initialize|Connect|Transfer))")
ATB_OPERATION = re.compile(r"_ZN3atb15CreateOperationINS_\d+[a-z]+\d+(\w+?)Param")
PRELUDE = """
void null_npu_log(const char *);
void *null_npu_handle(void);
int null_npu_refuse(const char *);
int null_npu_atb_context(void **);
int null_npu_atb_operation(const char *, void *, void **);
"""


def require_tools() -> None:
    if sys.platform != "linux":
        raise InputError("the stand-in NPU runs on Linux only, as torch_npu does")
    if missing := [tool for tool in ("cc", "nm", "readelf") if not shutil.which(tool)]:
        raise InputError(f"the stand-in NPU needs {' and '.join(missing)}: install gcc and binutils")


def libraries(packages: Mapping[str, Path], parent: Path) -> Path:
    """The folder of libraries for these wheels, which is built at first use."""
    objects = sorted(path for name, pattern in WHEELS.items() for path in packages[name].glob(pattern))
    handled = {
        name
        for path in (*DEVICE.parents[1].glob("cann/*.py"), LEGACY)
        for name in HANDLED.findall(path.read_text())
    }
    inputs = [(path, path.stat().st_size, path.stat().st_mtime) for path in objects], sorted(handled)
    sources = repr(inputs).encode() + b"".join(map(Path.read_bytes, (DEVICE, WAITS, Path(__file__))))
    folder = parent / f"cann-{hashlib.sha256(sources).hexdigest()[:12]}"
    if not folder.exists():
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            _compile(draft, missing_symbols(objects, handled), missing_libraries(objects, packages["torch"]))
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # or else another command has just built the same
                    raise
    return folder


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"cannot build the stand-in NPU: {command[0]} failed: {done.stderr[-400:].strip()}")
    return done.stdout


def definition(name: str) -> str:
    if operation := ATB_OPERATION.match(name):
        body = f'return null_npu_atb_operation("{operation[1]}", parameters, out);'
        return f"int {name}(void *parameters, void **out) {{ {body} }}"
    if name.startswith("_ZN3atb13CreateContext"):
        return f"int {name}(void **out) {{ return null_npu_atb_context(out); }}"
    if REFUSED.match(name):
        return f"int {name}(void) {{ return null_npu_refuse(__func__); }}"
    for prefix, body in GRAPH_ENGINE.items():
        if name.startswith(prefix):
            return f"void *{name}(void **out) {{ {body} }}"
    if name in HANDLES:
        return f"void *{name}(void) {{ return null_npu_handle(); }}"
    return f"long {name}(void) {{ return 0; }}"


def missing_symbols(objects: list[Path], handled: set[str]) -> set[str]:
    undefined: set[str] = set()
    defined: set[str] = set()
    symbols = set(handled)
    for path in objects:
        symbols |= {name.decode() for name in LOOKED_UP.findall(path.read_bytes())}
        for line in run("nm", "-D", path).splitlines():
            kind, name = line.split()[-2:]
            (undefined if kind in "Uwv" else defined).add(name)
    symbols |= {name for name in undefined - defined if "@" not in name and LINKED.match(name)}
    kernels = {name.removesuffix("GetWorkspaceSize") for name in symbols if name.startswith("aclnn")}
    symbols |= kernels | {kernel + "GetWorkspaceSize" for kernel in kernels}
    return symbols - set(re.findall(r"^\w[^(\n]*\b((?:acl|Hccl)\w+)\(", DEVICE.read_text(), re.MULTILINE))


def missing_libraries(objects: list[Path], torch: Path) -> set[str]:
    """CANN's names have no version, unlike the system's. Any that the loader could find is covered too."""
    tables = "".join(run("readelf", "-d", path) for path in objects)
    needed = set(re.findall(r"NEEDED.*\[(.*\.so)\]", tables))
    real = set(re.findall(r"^\t(\S+) .*=> .*[Aa]scend", run("/sbin/ldconfig", "-p"), re.MULTILINE))
    return (needed | OPENED | real) - {path.name for path in (*objects, *torch.glob("lib/*.so"))}


def _compile(folder: Path, symbols: set[str], names: set[str]) -> None:
    generated = folder / "generated.c"
    forwarded = {name for name in symbols - HANDLES if name.startswith(("acl", "Hccl", "rt"))}
    (folder / "forwarded.h").write_text(
        "".join(f"FORWARD({name}, {int(not NO_WORK.match(name))})\n" for name in sorted(forwarded))
    )
    generated.write_text("\n".join([PRELUDE, *map(definition, sorted(symbols - forwarded)), ""]))
    run("cc", "-shared", "-fPIC", f"-I{folder}", "-o", folder / "libnull_npu.so", generated, DEVICE)
    run("cc", "-shared", "-fPIC", "-o", folder / PRELOADED, WAITS, "-ldl")
    for library in sorted(names):
        linking = f"-Wl,-soname,{library},--no-as-needed,-rpath,$ORIGIN"
        run("cc", "-shared", "-o", folder / library, linking, f"-L{folder}", "-lnull_npu")
