"""Has a graph manager capture its FULL and breakable graphs fused: the capture front end, under vLLM."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import cudagraph_utils

from ascend_compile.graph_capture.follower import Crossing, Follower, fence
from ascend_compile.graph_capture.guided import Guided
from ascend_compile.platform.config.user_settings import user_settings
from ascend_compile.platform.graphs.trial_batch import TrialBatch
from ascend_compile.platform.patching import applied, patch
from ascend_compile.platform.session import Session, first_of_any_replica
from ascend_compile.platform.vllm_types import BatchDescriptor, GraphManager, ModelRunner

Method = Callable[..., Any]


def fuses_at_capture(session: Session, runner: ModelRunner) -> bool:
    """Whether this model's graphs are to be rehearsed. The report names any obstacle."""
    options, config = session.options, session.vllm_config
    model = _model(session, runner)
    # A vLLM that has dropped torch.compile has dropped this function too.
    is_compiled = getattr(cudagraph_utils, "has_compiled_submodule", lambda model: False)(model)
    is_ours = not user_settings(config).config["backend"]
    if not (options.capture_fusion and is_ours and options.level >= (3 if is_compiled else 1)):
        return False
    obstacles = {
        "check=true compares each replay with the unfused forward": options.check,
        "VLLM_BATCH_INVARIANT needs captured and uncaptured steps to round alike": (
            session.integration.device.batch_invariant
        ),
        "dual-batch overlap runs the forward on other threads": config.parallel_config.use_ubatching,
    }
    why = next(filter(obstacles.get, obstacles), None) or session.integration.why_not_rehearse()
    if why:
        user_settings(config).reasons["capture_fusion"] = why
    return not why


def _model(session: Session, runner: ModelRunner) -> Any:
    is_target = session.capturing_for == "target"
    return runner.model if is_target else getattr(runner.speculator, "model", runner.model)


@patch("torch:Tensor.data_ptr", "A launcher that we do not know reads its tensors' addresses through this.")
def fenced_address(original: Method) -> Method:
    def data_ptr(tensor: Tensor) -> int:
        with fence("data_ptr", Crossing.ADDRESS, tensor):
            return int(original(tensor))

    return data_ptr


@dataclass
class _Forward:
    """One size's forward, as `backend.capture_fusion.Forward` describes it."""

    session: Session
    manager: GraphManager
    create: Method
    trial: TrialBatch
    batch: BatchDescriptor

    def __post_init__(self) -> None:
        self.tokens, self.visible = self.batch.num_tokens, self.trial.visible

    def warm_up(self) -> None:
        self.manager._warmup_for_capture(self.create(self.batch))

    def run(self, follower: Follower, seed: int | None = None) -> None:
        forward = self.create(self.batch)
        with contextlib.ExitStack() as stack:
            if seed is not None:
                stack.enter_context(self.trial.filled(self.tokens, seed))
            stack.enter_context(self.session.integration.rehearsing())
            if self.batch.cg_mode == CUDAGraphMode.PIECEWISE:
                self.manager.breakable_cg_runner.is_rehearsing = True
                stack.callback(setattr, self.manager.breakable_cg_runner, "is_rehearsing", False)
            self.follow(follower, forward)

    def follow(self, follower: Follower, forward: Method) -> None:
        with self.session.integration.fencing(), applied([fenced_address]):
            if self.batch.cg_mode == CUDAGraphMode.FULL:
                with follower.following():
                    return forward(CUDAGraphMode.FULL)
            # A breakable graph's capture begins inside the forward, round the model alone.
            self.manager.breakable_cg_runner.followers = [follower]
            return forward(CUDAGraphMode.PIECEWISE)


class FusedCapture:
    """One call of a manager's `capture`. All sizes of a mode are rehearsed before its first is captured."""

    def __init__(self, session: Session, runner: ModelRunner, manager: GraphManager, create: Method) -> None:
        self._session, self._manager, self._create = session, manager, create
        self._model = _model(session, runner)
        modes = [CUDAGraphMode.FULL, *([CUDAGraphMode.PIECEWISE] if manager.breakable_cg_runner else [])]
        forward = functools.partial(_Forward, session, manager, create, TrialBatch(runner))
        self._forwards = {
            mode: {batch: forward(batch) for batch in manager._capture_descs.get(mode, ())} for mode in modes
        }
        self._guides: dict[CUDAGraphMode, dict[BatchDescriptor, Callable[[], Guided]]] = {}
        self._departures: dict[CUDAGraphMode, str | None] = {}

    def run(self, capture_with: Callable[[Method], None]) -> None:
        capture_with(self._create_fused)
        for mode in self._guides:
            if departure := first_of_any_replica(self._departures.get(mode)):
                self._session.fuser.refuse(self._name(mode), None, departure)
                with self._set_aside(mode):
                    capture_with(self._create)

    def _create_fused(self, batch: BatchDescriptor) -> Method:
        mode = batch.cg_mode
        if mode not in self._forwards:
            return self._create(batch)
        if mode not in self._guides:
            self._guides[mode] = self._session.fuser.plan(self._name(mode), self._forwards[mode], self._model)
        forward = self._create(batch)

        def run(runtime_mode: CUDAGraphMode) -> None:
            if runtime_mode == CUDAGraphMode.NONE:  # the warm-up came before the rehearsal
                return
            if batch not in self._guides[mode]:
                forward(runtime_mode)
                return
            guided = self._guides[mode].pop(batch)()
            self._forwards[mode][batch].follow(guided, forward)
            self._departures[mode] = self._departures.get(mode) or guided.departure

        return run

    @contextlib.contextmanager
    def _set_aside(self, mode: CUDAGraphMode) -> Iterator[None]:
        """Has the manager capture one mode's graphs again. The old ones keep the pool usable meanwhile."""
        manager, batches = self._manager, self._manager._capture_descs
        is_full = mode == CUDAGraphMode.FULL
        graphs = manager.graphs if is_full else manager.breakable_cg_runner.concrete_aclgraph_entries
        old = dict(graphs)
        graphs.clear()
        manager._capture_descs = {mode: batches[mode]}
        try:
            yield
        finally:
            manager._capture_descs = batches
            old.clear()

    def _name(self, mode: CUDAGraphMode) -> str:
        model = "drafter's " if self._session.capturing_for == "drafter" else ""
        return f"the {model}{'FULL' if mode == CUDAGraphMode.FULL else 'breakable'} graphs"
