import json
import subprocess
import sys

from tests.support.commands import ROOT


def test_installing_beside_vllm_ascend_changes_no_other_package():
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--dry-run",
        "--report=-",
        f"{ROOT}[tools,ascend]",
    ]
    report = json.loads(subprocess.check_output(command))
    assert [each["metadata"]["name"] for each in report["install"]] == ["ascend-compile"]
