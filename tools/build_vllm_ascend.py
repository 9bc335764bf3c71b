"""Installs a vllm-ascend that is published as source only, on a machine without CANN.

    python tools/build_vllm_ascend.py VERSION

Its Python and its torch bindings are the real ones. Its AscendC kernels need CANN's compiler, so each that
the bindings call directly, which are LoRA's and MLA's prologue, fails by name.
"""

import os
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("purelib"))
_INCLUDED = (
    *("torch/include", "torch/include/torch/csrc/api/include", "torch_npu/include"),
    *("torch_npu/include/third_party/acl/inc", "torch_npu/include/third_party/op-plugin"),
)
_ABSENT_KERNEL = """
extern "C" void {symbol}() {{ throw std::runtime_error("the stand-in NPU cannot run {symbol}"); }}
"""


def run(*command: object) -> str:
    env = {"COMPILE_CUSTOM_KERNELS": "0", "SOC_VERSION": "ascend910b1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    return subprocess.check_output(list(map(str, command)), env=os.environ | env, text=True)


def build_bindings(csrc: Path) -> None:
    """As its CMakeLists.txt does for an A2, but unoptimised, which is quicker to build."""
    of_conda = (Path(sys.prefix, "include", part) for part in ("", "torch/csrc/api/include"))
    folders = csrc, sysconfig.get_path("include"), *of_conda, *(PACKAGES / part for part in _INCLUDED)
    flags = "-std=c++17", "-fPIC", "-w", "-DVLLM_ENABLE_ATB_AND_DIRECT_KERNELS", *(f"-I{x}" for x in folders)
    sources = [*csrc.glob("*.cpp"), *csrc.glob("aclnn_torch_adapter/*.cpp")]
    for source in sources:
        run("c++", *flags, "-c", source, "-o", source.with_suffix(".o"))
    objects = [source.with_suffix(".o") for source in sources]
    defined, undefined = (set(run("nm", "-j", which, *objects).split()) for which in ("--defined-only", "-u"))
    kernels = sorted(name for name in undefined - defined if name.startswith("_ZN11vllm_ascend"))
    (absent := csrc / "absent.cc").write_text(
        "#include <stdexcept>\n" + "".join(_ABSENT_KERNEL.format(symbol=name) for name in kernels)
    )
    libraries = f"-L{sys.prefix}/lib", "-ltorch", "-ltorch_cpu", "-ltorch_python", "-lc10", "-ltorch_npu"
    places = [
        f"{flag}{PACKAGES / name / 'lib'}"
        for name in ("torch", "torch_npu")
        for flag in ("-L", "-Wl,-rpath,")
    ]
    result = PACKAGES / f"vllm_ascend/vllm_ascend_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    run("c++", "-shared", "-fPIC", *objects, absent, *places, *libraries, "-o", result)


def main(version: str) -> None:
    pip, alone = (sys.executable, "-m", "pip", "-q"), ("--no-deps", "--no-build-isolation")
    with tempfile.TemporaryDirectory() as scratch:
        run(*pip, "download", *alone, "-d", scratch, f"vllm-ascend=={version}")
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        source = Path(scratch, f"vllm_ascend-{version}")
        run(*pip, "install", *alone, "--no-compile", source)
        build_bindings(source / "csrc")


if __name__ == "__main__":
    main(sys.argv[1])
