"""`tools/run npu` and `tools/run sim` load the stand-in device into every Python process through this."""

import contextlib
import sys

with contextlib.redirect_stdout(sys.stderr):  # torch_npu prints that CANN's folder is not set
    import torch

from ascend_compile.standin.install import install

install()
# PyPI's torchvision cannot load its C++ ops beside torch's CPU build, and needs these to import.
for op in "nms", "qnms":
    torch.library.define(f"torchvision::{op}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
