"""Has the first runner capture its model's graphs fused. A drafter's are not rehearsed."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.offloader.base import get_offloader

from ascend_compile.frontends.capture.following.follower import Crossing, Follower, fence
from ascend_compile.frontends.capture.following.guided import Guided
from ascend_compile.frontends.capture.forward_check import Around, Forward
from ascend_compile.frontends.capture.fuser import Guide
from ascend_compile.platform import compat
from ascend_compile.platform.ascend import fences
from ascend_compile.platform.first_runner.wrapper import reset_metadata_events
from ascend_compile.platform.graphs import fusion
from ascend_compile.platform.graphs.prompt_race import PromptRace, races_prompts
from ascend_compile.platform.graphs.trial_batch import TrialBatch, TrialBuffers
from ascend_compile.platform.patching import applied, incompatibility, patch
from ascend_compile.platform.session import Session
from ascend_compile.platform.vllm_types import (
    AttentionTasks,
    Feature,
    GraphMode,
    GraphWrapper,
    Method,
    ModelRunner,
    PaddedBatch,
)

_ONLY_IN_A_CAPTURE = "Attention calls this on the path of a capture, and outside one it would wait for ever."


def why_not(session: Session) -> str | None:
    if compat.uses_breakable_graphs(session.vllm_config.compilation_config):
        return "this model runner's breakable graphs are not rehearsed"
    return compat.why_without(Feature.FIRST_FUSION, "ascend") or incompatibility(fences.PATCHES)


@patch(":_capture_cudagraphs", "Only here are all the sizes of one mode known, before the first is captured.")
def fused_captures(session: Session, runner: ModelRunner, original: Method) -> Method:
    def capture(
        batch_descriptors: list[PaddedBatch], cudagraph_runtime_mode: GraphMode, **how: object
    ) -> None:
        def capture_only(batches: Sequence[PaddedBatch]) -> None:
            original(list(batches), cudagraph_runtime_mode, **how)

        is_full = cudagraph_runtime_mode == CUDAGraphMode.FULL
        may_fuse = batch_descriptors and (is_full or fusion.fuses_pieces(session))
        if may_fuse and fusion.fuses_at_capture(session, runner.get_model(), lambda: why_not(session)):
            _capture_fused(session, runner, cudagraph_runtime_mode, batch_descriptors, capture_only)
        else:
            capture_only(batch_descriptors)
        if batch_descriptors and not is_full and races_prompts(session) and not why_not(session):
            _race_prompts(session, runner, batch_descriptors)
        reset_metadata_events(runner)

    return capture


@torch.inference_mode()  # as every dummy run is, whose captures leave inference tensors in the generator
def _capture_fused(
    session: Session,
    runner: ModelRunner,
    mode: GraphMode,
    batches: Sequence[PaddedBatch],
    capture: Callable[[Sequence[PaddedBatch]], None],
) -> None:
    """A size that is unlike its neighbours gets its own rehearsal, and if it leaves that, no fusion."""
    unfused, old, rest = dict[PaddedBatch, str](), list[object](), batches

    def again(some: Collection[PaddedBatch]) -> list[PaddedBatch]:
        """The graphs of one size share their notes, and the old ones keep the pool usable meanwhile."""
        alike = [batch for batch in batches if batch.num_tokens in {each.num_tokens for each in some}]
        pieces = (graph for batch in alike for graph in fusion.take_pieces(session, batch))
        old.extend(_forget(runner, alike) if mode == CUDAGraphMode.FULL else pieces)
        return alike

    for thorough in False, True:
        guided = {batch: guide() for batch, guide in _plan(session, runner, mode, rest, thorough).items()}
        with (
            applied([_in_place_of_the_model], runner, functools.partial(_capture_guided, session, guided)),
            applied([_round_the_pieces], functools.partial(_capture_pieces, session, guided), to=runner),
        ):
            capture(rest)
        unfused |= fusion.departed(guided, rest, guesses=False)
        if not (rest := again(fusion.departed(guided, rest, guesses=True))):
            break
    for batch, how in unfused.items():
        session.fuser.refuse(f"the {mode.name} graphs", (batch.num_tokens, batch.num_tokens), how)
    capture(again(unfused))


def _plan(
    session: Session, runner: ModelRunner, mode: GraphMode, batches: Sequence[PaddedBatch], thorough: bool
) -> dict[PaddedBatch, Guide]:
    trial, guides = _WrappersTrial(runner, session.is_serving), dict[Forward, Guide]()
    name, is_full = f"the {mode.name} graphs", mode == CUDAGraphMode.FULL
    forwards = {batch: _DummyRun(session, runner, trial, batch, is_one_graph=is_full) for batch in batches}
    for adapters in dict.fromkeys(batch.num_active_loras for batch in batches):
        alike = [each for batch, each in forwards.items() if batch.num_active_loras == adapters]
        if is_full or session.fuser.can_add_to_dynamo(name, alike[0], in_pieces=True):
            guides |= session.fuser.plan(name, alike, runner.get_model(), thorough)
    return {batch: guides[each] for batch, each in forwards.items() if each in guides}


@torch.inference_mode()
def _race_prompts(session: Session, runner: ModelRunner, batches: Sequence[PaddedBatch]) -> None:
    """These dummy runs leave attention out, which both sides would launch alike."""

    def prepare(tokens: int, has_graphs: bool, run: Method) -> None:
        mode = CUDAGraphMode.PIECEWISE if has_graphs else CUDAGraphMode.NONE
        with applied([_round_the_pieces], run, to=runner), _without_the_drafter(runner):
            _dummy_run(runner, batches[0], tokens, cudagraph_runtime_mode=mode)

    for tokens in PromptRace(session, _WrappersTrial(runner, False), prepare).sooner_without_graphs(batches):
        runner.cudagraph_dispatcher._bs_to_padded_graph_size[tokens] = tokens


@patch(":_model_forward", "No hook surrounds all the pieces of one forward.")
def _round_the_pieces(intercept: Callable[[Method], object], original: Method) -> Method:
    return lambda *args, **kwargs: intercept(functools.partial(original, *args, **kwargs))


def _capture_pieces(session: Session, guided: dict[PaddedBatch, Guided], model: Method) -> object:
    context = get_forward_context()
    follower = guided.get(context.batch_descriptor)
    if not follower or context.cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE:
        return model()
    return _guided_or_plain(follower, fusion.following_pieces(session, follower, False), model)


def _guided_or_plain(
    follower: Guided, following: contextlib.AbstractContextManager[None], model: Method
) -> object:
    try:
        with following:
            return model()
    except Exception:
        if not follower.departure:
            raise
    return model()  # the graph will be captured again, but this dummy run needs a result


Interceptor = Callable[[GraphWrapper, Method, Method], object]
"""Takes the wrapper, the wrapper's own call and the model's, both with this step's arguments."""


@patch(
    "vllm_ascend.compilation.acl_graph:ACLGraphWrapper.__call__",
    "The wrapper opens the capture, and calls the model, with no hook between.",
)
def _in_place_of_the_model(runner: ModelRunner, intercept: Interceptor, original: Method) -> Method:
    def call(wrapper: GraphWrapper, *args: object, **kwargs: object) -> object:
        is_full = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.FULL
        if not (is_full and wrapper is runner.model):
            return original(wrapper, *args, **kwargs)
        theirs = functools.partial(original, wrapper, *args, **kwargs)
        model = functools.partial(wrapper.runnable, *args, **kwargs)
        return intercept(wrapper, theirs, model)

    return call


def _capture_guided(
    session: Session, guided: dict[PaddedBatch, Guided], wrapper: GraphWrapper, theirs: Method, model: Method
) -> object:
    if not (follower := guided.get(get_forward_context().batch_descriptor)):
        return theirs()

    def followed(*args: object, **kwargs: object) -> object:
        return _guided_or_plain(follower, _following(session, follower), model)

    plain, wrapper.runnable = wrapper.runnable, followed
    try:
        return theirs()
    finally:
        wrapper.runnable = plain


@contextlib.contextmanager
def _following(session: Session, follower: Follower) -> Iterator[None]:
    with (
        session.integration.fencing(),
        applied([fusion.fenced_address, _fenced_weak_ref]),
        follower.following(),
    ):
        yield


@patch("torch_npu:_C._weak_ref_tensor", "Attention keeps its arguments' addresses through this.")
def _fenced_weak_ref(original: Method) -> Method:
    def weak_ref(tensor: Tensor) -> object:
        with fence("a weak reference", Crossing.ADDRESS, tensor, is_sealed=True):
            return original(tensor)

    return weak_ref


def _does_nothing(original: Method) -> Method:
    return functools.wraps(original)(lambda *args, **kwargs: None)


_AS_IF_CAPTURED = [
    patch(f"torch_npu:npu.{name}", _ONLY_IN_A_CAPTURE)(_does_nothing)
    for name in (
        "ExternalEvent.wait",
        "ExternalEvent.reset",
        "graph_task_group_begin",
        "graph_task_group_end",
    )
]
_WITHOUT_THE_DRAFTER = patch(":drafter.dummy_run", "It would capture the drafter's graph.")(_does_nothing)


@dataclass(eq=False)
class _DummyRun:
    """One size's forward, as `Forward` describes it."""

    session: Session
    runner: ModelRunner
    trial: TrialBatch
    batch: PaddedBatch
    is_one_graph: bool
    """If not, it is in pieces."""

    def __post_init__(self) -> None:
        self.tokens, self.visible = self.batch.num_tokens, self.trial.visible

    def warm_up(self) -> None:
        """It also gives every token the slot -1, which a capture's dummy run counts on."""
        how = {"cudagraph_runtime_mode": CUDAGraphMode.NONE, "force_attention": self.is_one_graph}
        _dummy_run(self.runner, self.batch, self.tokens, **how)

    def run(
        self, follower: Follower, distinct: int | None = None, around: Around = contextlib.nullcontext
    ) -> None:
        @contextlib.contextmanager
        def as_in_a_capture() -> Iterator[None]:
            with self.trial.filled(self.tokens, distinct) if distinct else contextlib.nullcontext():
                get_offloader().sync_prev_onload()
                try:
                    yield
                finally:
                    get_offloader().join_after_forward()

        def whole(wrapper: GraphWrapper, theirs: Method, model: Method) -> object:
            get_forward_context().capturing = True
            torch.accelerator.synchronize()  # since no external event is waited for
            try:
                with (
                    as_in_a_capture(),
                    self.session.integration.rehearsing(),
                    applied(_AS_IF_CAPTURED),
                    around(),
                    _following(self.session, follower),
                ):
                    return model()
            finally:
                _forget(self.runner, [self.batch])

        def pieces(model: Method) -> object:
            with as_in_a_capture(), around(), fusion.following_pieces(self.session, follower, True):
                return model()

        mode, intercepting = (
            (CUDAGraphMode.FULL, applied([_in_place_of_the_model], self.runner, whole))
            if self.is_one_graph
            else (CUDAGraphMode.PIECEWISE, applied([_round_the_pieces], pieces, to=self.runner))
        )
        with intercepting, _without_the_drafter(self.runner):
            _dummy_run(
                self.runner, self.batch, self.tokens, cudagraph_runtime_mode=mode, is_graph_capturing=True
            )


def _without_the_drafter(runner: ModelRunner) -> contextlib.AbstractContextManager[None]:
    return applied([_WITHOUT_THE_DRAFTER] if compat.drafter(runner) else [], to=runner)


def _dummy_run(runner: ModelRunner, like: PaddedBatch, tokens: int, **how: object) -> None:
    alike = {"uniform_decode": like.uniform, "num_active_loras": like.num_active_loras}
    dummy_run: Method = runner._dummy_run
    dummy_run(tokens, skip_eplb=True, remove_lora=False, **alike, **how)


class _WrappersTrial(TrialBatch):
    """The first runner's buffers."""

    def _buffers(self, tokens: int) -> TrialBuffers:
        runner = self._runner
        ids, positions = [runner.input_ids.gpu[:tokens]], [runner.positions[:tokens]]
        positions += [runner.mrope_positions.gpu[:, :tokens].T] if runner.uses_mrope else []
        states = [runner.inputs_embeds.gpu, getattr(runner.intermediate_tensors, "tensors", None)]
        slots = [table.slot_mapping.gpu[:tokens] for table in runner.input_batch.block_table.block_tables]
        return TrialBuffers(ids, positions, states, [], slots, runner.model_config.get_vocab_size())


def _forget(runner: ModelRunner, batches: Sequence[PaddedBatch]) -> list[object]:
    """Takes these graphs from the wrapper, and drops what attention noted for their updates."""
    from vllm_ascend.compilation.acl_graph import get_graph_params

    tasks: AttentionTasks = get_graph_params()
    wrapper: GraphWrapper = runner.model  # type: ignore[assignment]
    for batch in batches:
        for notes in tasks.events, tasks.handles, tasks.attn_params:
            notes[batch.num_tokens] = []
        tasks.workspaces[batch.num_tokens] = None
    return [wrapper.concrete_aclgraph_entries.pop(batch, None) for batch in batches]
