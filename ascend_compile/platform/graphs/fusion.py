"""Has a graph manager capture its graphs fused: the capture front end, under vLLM."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from vllm.config import CUDAGraphMode
from vllm.model_executor.offloader.base import get_offloader

from ascend_compile.frontends.capture.following.follower import Crossing, Follower, fence
from ascend_compile.frontends.capture.following.guided import Guided
from ascend_compile.frontends.capture.forward_check import Around, Forward
from ascend_compile.frontends.capture.fuser import Guide
from ascend_compile.platform.config.user_settings import user_settings
from ascend_compile.platform.graphs.fused_check import FusedGraph, run_unfused
from ascend_compile.platform.graphs.trial_batch import ManagersTrial, TrialBatch
from ascend_compile.platform.patching import applied, patch
from ascend_compile.platform.session import FollowedPieces, Session, first_of_any_replica
from ascend_compile.platform.vllm_types import BatchDescriptor, GraphManager, Method, ModelRunner, PaddedBatch

B = TypeVar("B")


def fuses_at_capture(session: Session, model: nn.Module, why_not: Callable[[], str | None]) -> bool:
    """Whether this model's graphs are to be rehearsed. The report names any obstacle."""
    options, config = session.options, session.vllm_config
    is_compiled = _is_compiled(model)
    is_ours = not user_settings(config).config["backend"]
    if not (options.capture_fusion and is_ours and options.level >= (3 if is_compiled else 1)):
        return False
    if lacking := why_not():
        user_settings(config).reasons["capture_fusion"] = lacking
        return False
    obstacles = {
        "VLLM_BATCH_INVARIANT needs captured and uncaptured steps to round alike": (
            session.integration.device.batch_invariant
        ),
        "dual-batch overlap runs the forward on other threads": config.parallel_config.use_ubatching,
    }
    why = next(filter(obstacles.get, obstacles), None) or session.integration.why_not_rehearse()
    if why:
        user_settings(config).reasons["capture_fusion"] = why
    return not why


def fuses_pieces(session: Session) -> bool:
    """Whether a model that `fuses_at_capture` does so in the graphs of its compiled pieces too."""
    is_ours_to_run = session.integration.device.chip and session.options.executor != "torchair"
    # Under `check`, each replay of a piece must round as that piece does outside its graph.
    return bool(is_ours_to_run and not session.options.check and session.capturing_for == "target")


@contextlib.contextmanager
def following_pieces(session: Session, follower: Follower, is_rehearsal: bool) -> Iterator[None]:
    """Surrounds a forward. Attention runs between the pieces, where the follower does not see it."""
    session.followed = FollowedPieces(follower, is_rehearsal)
    try:
        with session.integration.fencing(), applied([fenced_address]), follower.following_pieces():
            yield
    finally:
        session.followed = None


def take_pieces(session: Session, batch: PaddedBatch) -> list[object]:
    """Hands over the PIECEWISE graphs of one size of the model that is being captured."""
    return [graph for each in session.wrappers for graph in each.take_graphs(batch, session.capturing_for)]


def departed(guided: Mapping[B, Guided], batches: Iterable[B], guesses: bool) -> dict[B, str]:
    """The graphs that left their record's path on any rank, and how."""
    mine = {batch: each.departure for batch, each in guided.items() if each.is_guess == guesses}
    if not first_of_any_replica("some" if any(mine.values()) else None):
        return {}
    return {batch: how for batch in batches if (how := first_of_any_replica(mine.get(batch)))}


def _is_compiled(model: nn.Module) -> bool:
    """vLLM's decorator sets this on each module that it takes."""
    return not all(getattr(module, "do_not_compile", True) for module in model.modules())


def model_of(session: Session, runner: ModelRunner) -> nn.Module:
    is_target = session.capturing_for == "target"
    return runner.model if is_target else getattr(runner.speculator, "model", runner.model)


@patch("torch:Tensor.data_ptr", "A launcher that we do not know reads its tensors' addresses through this.")
def fenced_address(original: Method) -> Method:
    def data_ptr(tensor: Tensor) -> int:
        with fence("data_ptr", Crossing.ADDRESS, tensor):
            return int(original(tensor))

    return data_ptr


@dataclass(eq=False)
class _Forward:
    """One size's forward, as `Forward` describes it."""

    session: Session
    manager: GraphManager
    create: Method
    trial: TrialBatch
    batch: BatchDescriptor
    is_warm: bool = False

    def __post_init__(self) -> None:
        self.tokens, self.visible = self.batch.num_tokens, self.trial.visible
        self.in_pieces = self.batch.cg_mode != CUDAGraphMode.FULL and not self.manager.breakable_cg_runner
        # A drafter's graph moves its own positions on.
        self.is_one_graph = (
            self.batch.cg_mode == CUDAGraphMode.FULL and self.session.capturing_for == "target"
        )

    def warm_up(self) -> None:
        self.manager._warmup_for_capture(self.create(self.batch))
        self.is_warm = True

    def run(
        self, follower: Follower, distinct: int | None = None, around: Around = contextlib.nullcontext
    ) -> None:
        forward = self.create(self.batch)
        with self.trial.filled(self.tokens, distinct) if distinct else contextlib.nullcontext(), around():
            self.rehearse(follower, forward)

    def rehearse(self, follower: Follower, forward: Method) -> object:
        with contextlib.ExitStack() as stack:
            get_offloader().sync_prev_onload()  # a capture starts and ends in the same way
            stack.callback(get_offloader().join_after_forward)
            if self.in_pieces:
                return self.follow(follower, forward, is_rehearsal=True)
            stack.enter_context(self.session.integration.rehearsing())
            if self.batch.cg_mode == CUDAGraphMode.PIECEWISE:
                self.manager.breakable_cg_runner.is_rehearsing = True
                stack.callback(setattr, self.manager.breakable_cg_runner, "is_rehearsing", False)
            return self.follow(follower, forward)

    def follow(self, follower: Follower, forward: Method, is_rehearsal: bool = False) -> object:
        if self.in_pieces:
            with following_pieces(self.session, follower, is_rehearsal):
                return forward(CUDAGraphMode.PIECEWISE)
        with self.session.integration.fencing(), applied([fenced_address]):
            if self.batch.cg_mode == CUDAGraphMode.FULL:
                with follower.following():
                    return forward(CUDAGraphMode.FULL)
            # A breakable graph's capture begins inside the forward, round the model alone.
            graphs = self.manager.breakable_cg_runner
            graphs.followers = [follower]
            try:
                return forward(CUDAGraphMode.PIECEWISE)
            finally:
                graphs.followers = []


@dataclass(frozen=True)
class Fused:
    """What `check=true` keeps of a fused capture, to make its launches again outside the graph."""

    graph: FusedGraph
    rehearse: Callable[[Follower, Method], object]
    forward: Method
    """vLLM's forward, as it was prepared for the capture."""


class FusedCapture:
    """One call of a manager's `capture`. A mode's sizes are all planned before its first is captured."""

    def __init__(self, session: Session, runner: ModelRunner, manager: GraphManager, create: Method) -> None:
        self._session, self._manager, self._create = session, manager, create
        self._model = model_of(session, runner)
        self._forward = functools.partial(
            _Forward, session, manager, create, ManagersTrial(runner, session.is_serving)
        )
        self._modes = [
            CUDAGraphMode.FULL,
            *([CUDAGraphMode.PIECEWISE] if manager.breakable_cg_runner or fuses_pieces(session) else []),
        ]
        self._forwards: dict[BatchDescriptor, _Forward] = {}
        self._guides: dict[Forward, Guide] = {}
        self._departures: dict[BatchDescriptor, Guided] = {}
        self._is_thorough = False
        self._is_checked = session.options.check and session.capturing_for == "target"
        self._to_check: dict[BatchDescriptor, FusedGraph] = {}
        self.fused: dict[BatchDescriptor, Fused] = {}
        """The graphs that were captured fused, if their replays are to be checked."""

    def run(self, capture_with: Callable[[Method], None]) -> None:
        """A size that is unlike its neighbours gets its own rehearsal, and if it leaves that, no fusion."""
        capture_with(self._create_fused)
        if guessed := self._departed(guesses=True):
            self._is_thorough = True
            with self._again(guessed):
                capture_with(self._create_fused)
        if failed := self._departed(guesses=False):
            for batch, how in failed.items():
                self._session.fuser.refuse(self._name(batch), (batch.num_tokens, batch.num_tokens), how)
            with self._again(failed):
                capture_with(self._create)

    def _create_fused(self, batch: BatchDescriptor) -> Method:
        if batch.cg_mode not in self._modes:
            return self._create(batch)
        if batch not in self._forwards:
            self._plan(batch)
        ours = self._forwards[batch]
        if self._is_checked and ours in self._guides and batch not in self._to_check:
            ours.warm_up()
            guide, device = self._guides[ours], self._session.integration.device.torch_device
            run = functools.partial(ours.rehearse, forward=self._create(batch))
            _, steps = run_unfused(guide, run, device.type)
            self._to_check[batch] = FusedGraph(guide, steps)
        theirs = self._create(batch)

        def forward(mode: CUDAGraphMode) -> None:
            if mode != CUDAGraphMode.NONE and ours in self._guides:
                guided = self._guides.pop(ours)()
                try:
                    ours.follow(guided, theirs)
                except Exception:
                    if not guided.departure:  # with one, the graph is captured again
                        raise
                self._departures |= {batch: guided} if guided.departure else {}
                if graph := self._to_check.pop(batch, None):
                    self.fused[batch] = Fused(graph, ours.rehearse, theirs)
            elif mode != CUDAGraphMode.NONE or not ours.is_warm:
                theirs(mode)

        return forward

    def _plan(self, first: BatchDescriptor) -> None:
        def kind(batch: Any) -> Any:
            return dataclasses.replace(batch, num_tokens=0, num_reqs=0)

        batches = self._manager._capture_descs[first.cg_mode]
        forwards = {batch: self._forward(batch) for batch in batches if kind(batch) == kind(first)}
        self._forwards |= forwards
        fuser, name = self._session.fuser, self._name(first)
        largest = forwards[first]
        if not _is_compiled(self._model) or fuser.can_add_to_dynamo(name, largest, largest.in_pieces):
            self._guides |= fuser.plan(name, [*forwards.values()], self._model, self._is_thorough)

    def _departed(self, guesses: bool) -> dict[BatchDescriptor, str]:
        batches = (batch for mode in self._modes for batch in self._manager._capture_descs.get(mode, ()))
        return departed(self._departures, batches, guesses)

    @contextlib.contextmanager
    def _again(self, batches: Collection[BatchDescriptor]) -> Iterator[None]:
        """Has the manager capture just these graphs again. The old ones keep the pool usable meanwhile."""
        manager, every = self._manager, self._manager._capture_descs
        old = [manager.graphs.pop(batch) for batch in batches if batch.cg_mode == CUDAGraphMode.FULL]
        for batch in batches:
            del self._forwards[batch]
            self._departures.pop(batch, None)
            self.fused.pop(batch, None)
            if batch.cg_mode == CUDAGraphMode.PIECEWISE:
                old += take_pieces(self._session, batch)
        manager._capture_descs = {mode: [b for b in some if b in batches] for mode, some in every.items()}
        try:
            yield
        finally:
            manager._capture_descs = every
            old.clear()

    def _name(self, batch: BatchDescriptor) -> str:
        model = "drafter's " if self._session.capturing_for == "drafter" else ""
        is_breakable = batch.cg_mode == CUDAGraphMode.PIECEWISE and self._manager.breakable_cg_runner
        return f"the {model}{'breakable' if is_breakable else batch.cg_mode.name} graphs"
