"""Installs extensions into a folder of their own, which only a test's processes have on their path."""

import os
import subprocess
import sys

from tests.support.commands import ROOT


def install_the_example(folder):
    """Returns the environment in which it is installed."""
    pip = [sys.executable, "-m", "pip", "-q", "install", "--no-deps", "--target", folder / "site"]
    subprocess.run([*pip, ROOT / "examples/sigmoid_gate"], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder / "site")]))}
