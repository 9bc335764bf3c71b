"""The second data-parallel replica fails in its first step, while the first waits for it."""

import os

from ascend_compile.platform.graphs.guard import GraphGuard


class Extension:
    pass


def _die(*_, **__):
    raise RuntimeError("the second replica gave up")


if os.environ.get("VLLM_DP_RANK") == "1":
    GraphGuard.before_step = _die
