"""Ways to try `check=true` on an engine whose graphs are fused at capture."""

import contextlib

import torch

from ascend_compile.frontends.capture.following.guided import Guided
from tests.support.engines import replaced, worker_of

SIZES = {"prefill_cudagraph_capture_token_sizes": [48], "decode_cudagraph_capture_request_sizes": [4]}


@contextlib.contextmanager
def explained():
    """Treats each replay as if rounding had made it differ, and yields the graphs that then passed."""
    from ascend_compile.platform.graphs import fused_check, step_check

    passed, check_replay = [], fused_check.FusedGraph.check_replay

    def noting(graph, name, *args):
        check_replay(graph, name, *args)
        passed.append(name)

    with (
        replaced(step_check, "first_of_any_replica", lambda finding: "differs"),
        replaced(fused_check.FusedGraph, "check_replay", noting),
    ):
        yield passed


@contextlib.contextmanager
def wrong_segment(llm, mode, only_at_capture=False):
    """Captures again, and the first segment of the graphs of `mode` gives half of its results.

    The self-check sees the right plans, and passes them.
    """
    from ascend_compile.frontends.capture.fuser import Guide
    from ascend_compile.platform.graphs import fusion

    wrong, follow = [], fusion._Forward.follow

    def halving(plan):
        return lambda *args: [x.mul_(0.5) if x.is_floating_point() else x for x in plan(*args)]

    def follow_wrongly(forward, follower, run):
        is_served = isinstance(follower, Guided) and (follower.is_capturing or follower in wrong)
        if is_served and forward.batch.cg_mode.name == mode:
            first = next(i for i, part in enumerate(follower._script.parts) if part.outputs)
            follower._plans = [
                halving(plan) if i == first else plan for i, plan in enumerate(follower._plans)
            ]
        return follow(forward, follower, run)

    def fused(guide, *args, original=Guide.fused):
        follower = original(guide, *args)
        wrong.extend([] if only_at_capture else [follower])
        return follower

    guard = worker_of(llm).ascend_compile
    try:
        with replaced(fusion._Forward, "follow", follow_wrongly), replaced(Guide, "fused", fused):
            with torch.inference_mode():
                guard.recapture()
            assert mode in {batch.cg_mode.name for batch in guard.checker.fused}
            yield
    finally:
        with torch.inference_mode():
            guard.recapture()
