"""Compares servers that are running already, over HTTP. They may span nodes, and need not fit together."""

import http.client
import json
import random
import time
import urllib.request
from collections import defaultdict
from collections.abc import Sequence

from ascend_compile.cli.bench.result import FORMAT, Result
from ascend_compile.cli.terminal import progress
from ascend_compile.files import InputError, Json

_BATCHES = 1, 8, 32
_CONTEXT, _FEW, _MANY, _SMALLEST_VOCABULARY, _SECONDS = 16, 4, 28, 200, 600


def race_servers(model: str, urls: Sequence[str], rounds: int) -> Result:
    """The first is the baseline. A step is the difference between a long answer and a short one."""
    names = dict(zip(("baseline", "O3"), urls, strict=True))
    measures = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    for turn in range(-1, rounds):
        with progress(f"Round {turn + 1} of {rounds}" if turn >= 0 else "Warming up"):
            for batch in _BATCHES:
                for name, url in [*names.items()][:: -1 if turn % 2 else 1]:
                    few, many = (_seconds(url, model, batch, tokens) for tokens in (_FEW, _MANY))
                    if turn >= 0:
                        measures[f"decode_{batch}"][name].append(max(many - few, 0) / (_MANY - _FEW))
    return {
        "format": FORMAT,
        "model": model,
        "flags": [],
        "machine": " and ".join(urls),
        "versions": {},
        "dtype": "its servers' dtype",
        "is_null": False,
        "baseline": "baseline",
        "tolerance": None,
        "errors": dict.fromkeys(names),
        "measures": measures,
        "estimates": {},
    }


def _seconds(url: str, model: str, batch: int, tokens: int) -> float:
    prompts = [random.Random(i).choices(range(_SMALLEST_VOCABULARY), k=_CONTEXT) for i in range(batch)]
    body = {"model": model, "prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    began, usage = time.perf_counter(), _post(url, body).get("usage") or {}
    if (got := usage.get("completion_tokens")) != batch * tokens:
        raise InputError(f"{url} gave {got} tokens, where {batch * tokens} were asked for")
    return time.perf_counter() - began


def _post(url: str, body: Json) -> Json:
    if not url.startswith(("http://", "https://")):
        raise InputError(f"{url} is no server's address, such as http://127.0.0.1:8000")
    endpoint = f"{url.rstrip('/').removesuffix('/v1')}/v1/completions"
    request = urllib.request.Request(
        endpoint, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        with urllib.request.urlopen(request, timeout=_SECONDS) as reply:
            return dict(json.load(reply))
    except (OSError, ValueError, TypeError, http.client.HTTPException) as error:
        raise InputError(f"{endpoint} did not complete a request for {body['model']}: {error}") from error
