"""`estimate` beside an installed vllm-ascend, with no `tools/run`, and with a CANN in reach."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.commands import ascend_compile
from tools.forked import private_vllm_cache
from tools.null_npu.models import write_model

DECOY = """
#include <fcntl.h>
__attribute__((constructor)) static void opened(void) { creat("%s", 0600); }
"""


def test_it_never_opens_the_real_device_and_keeps_the_screen_clean(tmp_path):
    (cann := tmp_path / "Ascend/lib64").mkdir(parents=True)
    (tmp_path / "decoy.c").write_text(DECOY % (opened := tmp_path / "opened"))
    for name in "libascendcl.so", "libhccl.so", "libopapi.so", "libascend_hal.so":
        subprocess.run(["cc", "-shared", "-fPIC", "-o", cann / name, tmp_path / "decoy.c"], check=True)
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("NULL_NPU", "PYTHONPATH"))
    }
    env |= {"LD_LIBRARY_PATH": str(cann), "ASCEND_HOME_PATH": str(cann.parent), "HOME": str(tmp_path)}
    env |= {
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "VLLM_CACHE_ROOT": private_vllm_cache(tmp_path / "vllm"),
    }
    model = write_model("qwen3", tmp_path / "model", num_hidden_layers=1)
    command = [
        Path(sys.executable).with_name("ascend-compile"),
        "estimate",
        model,
        "--batches=2",
        "--max-num-seqs=2",
    ]

    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Times are estimates" in done.stdout, done.stderr
    assert done.stderr == "Counting the launches of vllm-ascend alone, and ours ...\n" and not opened.exists()

    subprocess.run(
        [sys.executable, "-c", "import ctypes; ctypes.CDLL('libascendcl.so')"], env=env, capture_output=True
    )
    assert opened.exists()  # so the decoy was within reach


def test_tools_run_keeps_the_vendors_warnings_off_the_screen_too():
    assert ascend_compile("--help").err == ""
