"""What one worker's compiler, graphs and report share."""

import contextlib
import dataclasses
import logging
import os
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch.distributed
import vllm
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.distributed import get_dp_group, get_pcp_group, get_tp_group
from vllm.model_executor.offloader.base import NoopOffloader, get_offloader

from ascend_compile.backend.compiler import Compiler
from ascend_compile.backend.dump import Dump
from ascend_compile.backend.hoisted import HoistedValues
from ascend_compile.backend.program import Program
from ascend_compile.cache import Cache
from ascend_compile.devices.arithmetic import require_checked_results
from ascend_compile.devices.base import Device
from ascend_compile.frontends.capture.following.follower import Follower
from ascend_compile.frontends.capture.fuser import CaptureFuser
from ascend_compile.graph_capture.graph import DeviceGraph, GraphPool
from ascend_compile.graph_capture.observer import CaptureObserver
from ascend_compile.platform import compat
from ascend_compile.platform.config.effective import choose_rules, describe_settings
from ascend_compile.platform.config.user_settings import user_settings
from ascend_compile.platform.status import EngineStatus
from ascend_compile.platform.vllm_types import (
    CompileRange,
    GraphManager,
    Method,
    PaddedBatch,
    RankGroup,
    VllmConfig,
)
from ascend_compile.report import CapturedGraph, Leftover, Report, Setting

logger = logging.getLogger(__name__)

_THEIRS = "Dynamo and vLLM"
Model = Literal["target", "drafter"]


class Integration(Protocol):
    """What differs between the host platform and vllm-ascend."""

    device: Device

    @property
    def pool(self) -> GraphPool: ...

    token_multiple: int
    versions: dict[str, str]
    replaces: str
    """What our compiler switches off, for the log."""

    def capture_full(
        self, original: Method, check: bool, *args: Any, **kwargs: Any
    ) -> AbstractContextManager[DeviceGraph]:
        """Stands in for `torch.cuda.graph`, which is `original`."""

    def piece_scope(self) -> AbstractContextManager[Any]:
        """Surrounds a compiled piece inside its PIECEWISE capture."""

    def through_torchair(self, program: Program, inputs: Sequence[object], tokens: CompileRange) -> Method:
        """What takes the place of `program.run` under `executor=torchair`."""

    def observe_kernel_libraries(self) -> None:
        """Has captures see the launches that bypass torch. It is called once the model's code is loaded."""

    def rehearsing(self) -> AbstractContextManager[object]:
        """Has a forward outside any capture take the branches that it takes inside one."""

    def fencing(self) -> AbstractContextManager[object]:
        """Has a followed forward see each stream switch, event and task group."""

    def updating(self, metadata: object) -> AbstractContextManager[object]:
        """Gives a rehearsed forward what a FULL replay takes from this step's attention metadata."""

    def why_not_rehearse(self) -> str | None: ...

    def adopt(self, wrapper: "GraphOwner") -> None:
        """Let whoever clears PIECEWISE graphs know of these."""


class GraphSize(NamedTuple):
    """Names a capture size: its mode, vLLM's description of the batch, and the model."""

    mode: str
    batch: PaddedBatch
    model: Model


class GraphOwner(Protocol):
    """Keeps PIECEWISE or breakable graphs."""

    def observers(self) -> Iterable[tuple[GraphSize, CaptureObserver]]: ...

    def clear_graphs(self) -> None: ...

    def take_graphs(self, batch: PaddedBatch, model: Model) -> list[object]:
        """Hands over the graphs of one size, which is then captured again."""


@dataclasses.dataclass
class CurrentStep:
    """The batch and the attention metadata of this step, which vLLM does not pass to a replay."""

    batch: Any = None
    metadata: Any = None


class FollowedPieces(NamedTuple):
    """The follower that a model's compiled pieces run under, while they are fused at capture."""

    follower: Follower
    is_rehearsal: bool
    """If so, the pieces run, and nothing is captured."""


class Session:
    """Holds one worker's options, compiler, report and graphs."""

    def __init__(self, vllm_config: VllmConfig, integration: Integration) -> None:
        self.vllm_config, self.integration = vllm_config, integration
        request = user_settings(vllm_config)
        _fall_back_from_unwritable_cache(vllm_config)
        self.options = dataclasses.replace(request.options, dump_dir=_dump_dir(vllm_config))
        require_checked_results(self.options, integration.device.torch_device)
        self.rules = choose_rules(request)
        self.report = Report(integration.device.name, vllm_config.model_config.model)
        self.dump = Dump(self.options.dump_dir, self.report) if self.options.dump_dir else None
        versions = {"vllm": vllm.__version__, **integration.versions}
        self.compiler = Compiler(
            self.options,
            integration.device,
            self.report,
            _cache(vllm_config),
            self.rules,
            versions,
            first_of_any_rank,
            self.dump,
            HoistedValues() if _can_hoist(vllm_config, integration.device) else None,
        )
        self.compiler.captured_sizes = lambda: vllm_config.compilation_config.cudagraph_capture_sizes or ()
        self.fuser = CaptureFuser(self.compiler, first_of_any_replica)
        self.wrappers: list[GraphOwner] = []
        self.managers: dict[GraphManager, Model] = {}
        """vLLM's graph managers, which hold the FULL graphs."""
        self.wrapped: dict[GraphSize, CaptureObserver] = {}
        """The FULL graphs of a runner that has no managers."""
        self.capturing_for: Model = "target"
        self.followed: FollowedPieces | None = None
        self.step = CurrentStep()
        self.is_weightless = self.is_serving = False
        self.has_skipped_a_graph, self.recaptures = False, 0
        self._capture_seconds = 0.0
        self.target: Callable[[], Any] = lambda: None
        """Gives the model that is served, as opposed to a drafter, with any wrapper round it."""
        vllm_config.compilation_config.ascend_compile_session = self
        if vllm_config.parallel_config.rank == 0:
            logger.info(
                "ascend_compile %s is attached. ASCEND_COMPILE=off detaches it", version("ascend-compile")
            )

    def __deepcopy__(self, memo: object) -> "Session":
        return self

    def __reduce__(self) -> Any:
        """A config that leaves this process leaves the session behind."""
        return type(None), ()

    def has_other_ranks_in_graphs(self) -> bool:
        """Whether the graphs may hold collectives, which all ranks must either replay or launch."""
        parallel = self.vllm_config.parallel_config
        return bool(parallel.world_size_across_dp > parallel.pipeline_parallel_size)

    def observers(self) -> dict[GraphSize, list[CaptureObserver]]:
        """What was seen of each capture size's graphs."""
        found = defaultdict(list, {size: [observer] for size, observer in self.wrapped.items()})
        for size, observer in (pair for wrapper in self.wrappers for pair in wrapper.observers()):
            found[size].append(observer)
        for manager, model in self.managers.items():
            for batch, graph in manager.graphs.items():
                found[GraphSize("FULL", batch, model)].append(graph.ascend_compile.observer)
        return found

    @contextlib.contextmanager
    def timing_capture(self) -> Iterator[None]:
        """What we compile during a capture is no part of vLLM's compilation time."""
        start = time.perf_counter()
        with self.report.timed("capture"):
            yield
        self._capture_seconds += time.perf_counter() - start

    def _unopened(self) -> list[Leftover]:
        """The opaque ops of several launches in the fullest graph, where nothing has looked inside them."""
        counts = (sum((each.opaque for each in seen), Counter[str]()) for seen in self.observers().values())
        why = "only fusion at capture looks inside: it needs -O3, and FULL or breakable graphs"
        fullest = max(counts, key=Counter.total, default=Counter[str]())
        return [Leftover(name, "all its launches", None, why, count) for name, count in fullest.items()]

    def write_report(self, planned: Sequence[CapturedGraph] = (), ignored: Sequence[Setting] = ()) -> None:
        """Brings the report up to date, and writes the dump. Only a dry run passes arguments."""
        report = self.report
        ours = sum(report.seconds.values()) - report.seconds.get(_THEIRS, 0) - self._capture_seconds
        report.seconds[_THEIRS] = max(self.vllm_config.compilation_config.compilation_time - ours, 0)
        report.settings = describe_settings(
            self.vllm_config, self.integration.device, self.rules, report.pieces > 0, report.segments > 0
        )
        report.graphs = [
            CapturedGraph(
                mode,
                batch.num_tokens,
                sum(w.launches for w in seen),
                sum(w.bytes_allocated for w in seen),
                len(seen),
                model,
            )
            for (mode, batch, model), seen in self.observers().items()
        ]
        report.opaque = report.opaque if report.segments else self._unopened()
        report.memory.pool = self.integration.pool.size() if report.graphs else 0
        report.graphs += planned
        report.settings += ignored
        if self.dump:
            self.dump.write()
        if self.is_serving and get_tp_group().rank_in_group == 0 and not self.is_weightless:
            facts = report.device, self.options.level, len(report.rules_off()), self.recaptures
            EngineStatus(version("ascend-compile"), *facts).write(self.vllm_config)

    def announce(self) -> None:
        self.is_serving = True
        self.write_report()
        for setting in self.report.settings:
            # vLLM turns this one on by itself.
            if (
                setting.reason
                and setting.requested is not None
                and setting.name != "pass_config.eliminate_noops"
            ):
                logger.warning(
                    "%s=%s became %s: %s", setting.name, setting.requested, setting.effective, setting.reason
                )
        if self.report.pieces:
            logger.info("ascend_compile replaces %s.", self.integration.replaces)
        self._announce_prompts()
        logger.info("%s", self.report.summary())

    def _announce_prompts(self) -> None:
        request, mode = user_settings(self.vllm_config), self.vllm_config.compilation_config.cudagraph_mode
        without, has_pieces = (
            request.about_prompts,
            any(each.mode == "PIECEWISE" for each in self.report.graphs),
        )
        if request.prompt_sizes and (has_pieces or mode == CUDAGraphMode.FULL):
            logger.info(
                "Steps with a prompt also get graphs, of %s tokens. Those take about %.0f MiB that the KV "
                "cache could have had; the option disable=prompt_graphs leaves them out.",
                ", ".join(map(str, request.prompt_sizes)),
                request.prompt_bytes / 2**20,
            )
        elif request.prompt_sizes or (without and not has_pieces and not request.config["cudagraph_mode"]):
            without = (
                "Steps with a prompt run without a graph, because vLLM cuts this model into pieces only "
                "with VLLM_USE_BREAKABLE_CUDAGRAPH=1"
            )
        if without:
            logger.info(
                "%s. Python then makes every launch, which `ascend-compile estimate --prompt 200` prices.",
                without,
            )


def session_of(vllm_config: VllmConfig) -> Session:
    session = getattr(vllm_config.compilation_config, "ascend_compile_session", None)
    if session is None:
        raise RuntimeError(
            "ascend_compile's compiler was reached outside its worker; ASCEND_COMPILE=off runs without it"
        )
    return session


def first_of_any_rank(finding: str | None) -> str | None:
    """Gives every tensor-parallel rank the first finding of any, so that all make the same choice."""
    return _first_in(get_tp_group(), finding)


def first_of_the_replica(finding: str | None) -> str | None:
    """The same for the ranks that take each step together, on one batch."""
    return _first_in(get_pcp_group(), first_of_any_rank(finding))


def first_of_any_replica(finding: str | None) -> str | None:
    """The same for all the ranks that run a forward together."""
    return _first_in(get_dp_group(), first_of_the_replica(finding))


def _first_in(group: RankGroup, finding: str | None) -> str | None:
    if group.world_size == 1:
        return finding
    findings: list[str | None] = [None] * group.world_size
    size = torch.tensor(len((finding or "").encode()))
    torch.distributed.all_reduce(size, torch.distributed.ReduceOp.MAX, group.cpu_group)
    if size:
        mine = torch.tensor(list((finding or "").encode().ljust(int(size))), dtype=torch.uint8)
        texts = [torch.empty_like(mine) for _ in findings]
        torch.distributed.all_gather(texts, mine, group.cpu_group)
        findings = [bytes(text.tolist()).decode().strip() for text in texts]
    return next(filter(None, findings), None)


def _can_hoist(vllm_config: VllmConfig, device: Device) -> bool:
    """Whether to take weights to hold still during a forward. Only a capture can confirm that."""
    is_offloaded = not isinstance(get_offloader(), NoopOffloader)
    has_graphs = vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    is_ours_to_run = user_settings(vllm_config).options.executor != "torchair"
    return bool(device.chip) and has_graphs and is_ours_to_run and not is_offloaded


def _dump_dir(vllm_config: VllmConfig) -> Path | None:
    parallel, folder = vllm_config.parallel_config, user_settings(vllm_config).options.dump_dir
    if folder:
        return folder / f"rank_{parallel.rank}_dp_{parallel.data_parallel_index}"
    return vllm_config.compile_debug_dump_path()


def _cache(vllm_config: VllmConfig) -> Cache | None:
    config, request, model = (
        vllm_config.compilation_config,
        user_settings(vllm_config),
        vllm_config.model_config,
    )
    if envs.VLLM_DISABLE_COMPILE_CACHE or config.inductor_compile_config.get("force_disable_caches"):
        return None
    # Not vLLM's hashed subfolder: there, a changed setting would leave nothing to compare with.
    folder = request.options.cache_dir or Path(
        request.config["cache_dir"] or envs.VLLM_CACHE_ROOT, "ascend_compile"
    )
    return Cache(
        folder, f"{model.model} rank {vllm_config.parallel_config.rank}", facts_of_model(vllm_config)
    )


def facts_of_model(vllm_config: VllmConfig) -> dict[str, object]:
    """The settings that shape a model's graph."""
    config, model = vllm_config.compilation_config, vllm_config.model_config
    return {
        **model.hf_text_config.to_dict(),
        "dtype": model.dtype,
        "quantization": model.quantization,
        "max_model_len": model.max_model_len,
        "max_num_batched_tokens": vllm_config.scheduler_config.max_num_batched_tokens,
        "tensor_parallel_size": vllm_config.parallel_config.tensor_parallel_size,
        "num_speculative_tokens": compat.query_length(vllm_config) - 1,
        **{name: getattr(config, name) for name in ("compile_sizes", "custom_ops", "splitting_ops")},
    }


def _fall_back_from_unwritable_cache(vllm_config: VllmConfig) -> None:
    """Gives vLLM a temporary cache folder where it cannot write its own, which would stop it."""

    def writable(folder: str) -> str:
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            logger.warning(
                "The cache folder %s cannot be written, so vLLM gets a temporary one: %s", folder, error
            )
            user_settings(vllm_config).reasons["cache_dir"] = f"{folder} cannot be written"
            return tempfile.mkdtemp(prefix="vllm_cache_")
        return folder

    config = vllm_config.compilation_config
    if config.cache_dir:
        config.cache_dir = writable(config.cache_dir)
    if (root := writable(envs.VLLM_CACHE_ROOT)) != envs.VLLM_CACHE_ROOT:
        os.environ["VLLM_CACHE_ROOT"] = root
