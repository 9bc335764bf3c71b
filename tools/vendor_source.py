"""Fetches vllm-ascend's source release, which has the tutorials and tests that its wheel leaves out."""

import importlib.metadata
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

# pip runs the release's setup.py to learn its name, and these let that work without CANN.
_WITHOUT_CANN = {"COMPILE_CUSTOM_KERNELS": "0", "SOC_VERSION": "ascend910b1"}


def source_of_vllm_ascend() -> Path:
    """The tree of the installed version. It is kept in the environment's folder."""
    version = importlib.metadata.version("vllm-ascend")
    tree = Path(sys.prefix, f"vllm_ascend-{version}")
    if not tree.exists():
        with tempfile.TemporaryDirectory(dir=sys.prefix) as scratch:
            how = "--no-deps", "--no-build-isolation", "--no-binary=vllm-ascend", f"--dest={scratch}"
            pip, path = (sys.executable, "-m", "pip", "-q"), f"{scratch}:{os.environ.get('PYTHONPATH', '')}"
            subprocess.run([*pip, "install", f"--target={scratch}", "setuptools-scm"], check=True)
            env = os.environ | _WITHOUT_CANN | {"PYTHONPATH": path}
            subprocess.run([*pip, "download", *how, f"vllm-ascend=={version}"], env=env, check=True)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            Path(scratch, tree.name).rename(tree)
    return tree
