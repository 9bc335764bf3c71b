"""The vLLM flag that sets capture sizes, as `plan` and `verify` hand it to the user."""

import json
import shlex
from collections.abc import Sequence

PREFIX = "-cc.cudagraph_capture_sizes="
ADVICE = "Use this in place of your own capture sizes, since vLLM joins two lists"


def of(sizes: Sequence[int]) -> str:
    return PREFIX + shlex.quote(json.dumps(sizes, separators=(",", ":")))
