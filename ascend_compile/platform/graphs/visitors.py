"""Tells whether code other than vLLM's may have run in a worker since its last step.

Such code may have bound a weight to other memory. It gets in by a remote call or, where the engine lives in
the user's own process, by being the one who calls for each step.
"""

import sys
from types import FrameType

from ascend_compile.platform.patching import apply, patch
from ascend_compile.platform.vllm_types import DirectExecutor, Method, WorkerProcess, WorkerWrapper

_OF_EVERY_STEP = ("execute_model", "execute_dummy_batch", "sample_tokens", "take_draft_token_ids")
_THE_ENGINES = {"vllm", "vllm_ascend", "ascend_compile", "torch", "contextlib"}


class Visitors:
    """Notes the remote calls that one worker gets, and who asks it for each step."""

    def __init__(self) -> None:
        self.has_own_process = self._was_called = False
        self._loop: FrameType | None = None

    def note_call(self, method: object) -> None:
        self._was_called |= method not in _OF_EVERY_STEP

    def since_last_step(self) -> tuple[bool, bool]:
        """Whether there was a remote call, and whether the engine went back to its caller."""
        was_called, self._was_called = self._was_called, False
        if self.has_own_process:
            return was_called, False
        frame = sys._getframe()
        while (caller := frame.f_back) and caller.f_globals.get("__name__", "").partition(".")[
            0
        ] in _THE_ENGINES:
            frame = caller
        loop, self._loop = self._loop, frame
        return was_called, frame is not loop


def _visitors_of(wrapper: WorkerWrapper) -> Visitors | None:
    guard = getattr(wrapper.worker, "ascend_compile", None)
    return guard and guard.visitors


@patch(
    "vllm.v1.executor.uniproc_executor:UniProcExecutor.collective_rpc",
    "Any remote call may replace a weight, and nothing announces one.",
)
def note_direct_calls(original: Method) -> Method:
    def collective_rpc(executor: DirectExecutor, method: object, *args: object, **kwargs: object) -> object:
        if visitors := _visitors_of(executor.driver_worker):
            visitors.note_call(method)
        return original(executor, method, *args, **kwargs)

    return collective_rpc


@patch(
    "vllm.v1.executor.multiproc_executor:WorkerProc.worker_busy_loop",
    "Only here do all ranks see a remote call, even those on which it does nothing.",
)
def note_queued_calls(original: Method) -> Method:
    def worker_busy_loop(process: WorkerProcess) -> object:
        if visitors := _visitors_of(process.worker):
            visitors.has_own_process = True
            apply([_noting_each_call], visitors, to=process.rpc_broadcast_mq)
        return original(process)

    return worker_busy_loop


@patch(":dequeue", "The worker's loop has no hook between taking a call and making it.")
def _noting_each_call(visitors: Visitors, original: Method) -> Method:
    def dequeue(*args: object, **kwargs: object) -> object:
        call = original(*args, **kwargs)
        visitors.note_call(call[0])
        return call

    return dequeue
