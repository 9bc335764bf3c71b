"""Loads the stand-in device into every Python process that has this folder on its path."""

import contextlib
import importlib.util
import io
import warnings
from pathlib import Path

# torch_npu prints that CANN's folder is not set, and its docstrings have bad escapes.
warnings.filterwarnings("ignore", "invalid escape sequence")
with contextlib.redirect_stdout(io.StringIO()):
    import torch

from ascend_compile.standin.install import install  # noqa: E402

install()
if (vision := importlib.util.find_spec("torchvision")) and vision.origin:
    try:
        torch.ops.load_library(Path(vision.origin).with_name("_C.so"))
    except OSError:  # PyPI's build cannot load beside torch's CPU build, and needs these two ops to import
        for op in "nms", "qnms":
            torch.library.define(f"torchvision::{op}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
