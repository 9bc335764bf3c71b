"""The vLLM flags that set capture sizes, as `plan` and `verify` hand them to the user."""

import json
import shlex
from collections.abc import Sequence

ADVICE = "Use this in place of your own capture sizes, since vLLM joins two lists"


def of(mixed_tokens: Sequence[int] | None, decode_requests: Sequence[int]) -> str:
    """`mixed_tokens` is None where only decode steps are captured."""
    lists = {
        "prefill_cudagraph_capture_token_sizes": mixed_tokens,
        "decode_cudagraph_capture_request_sizes": decode_requests,
    }
    return " ".join(
        f"-cc.{name}={shlex.quote(json.dumps(sizes, separators=(',', ':')))}"
        for name, sizes in lists.items()
        if sizes is not None
    )


def of_one_list(tokens: Sequence[int]) -> str:
    """For vLLM 0.30 and earlier."""
    return f"-cc.cudagraph_capture_sizes={shlex.quote(json.dumps(tokens, separators=(',', ':')))}"
