"""Collectives between the processes of one machine, over local sockets. The null NPU's move nothing.

A collective is two tasks: one sends this rank's part, and the next waits for the others'. So the CPU never
blocks in a call, and a thread keeps a rank's stream going while its host does something else.
"""

import collections
import ctypes
import functools
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.connection import Client, Connection, Listener

import torch
from torch import Tensor

from ascend_compile.standin import placeholders, settings
from ascend_compile.standin.cann import streams
from ascend_compile.standin.cann.abi import DeviceError, array, handles, int32, new, put, require
from ascend_compile.standin.cann.descriptors import Descriptor, tensor_at
from ascend_compile.standin.cann.memory import require_reachable
from ascend_compile.standin.cann.streams import Stream, Task, kernel_task, start
from ascend_compile.timing.work import LaunchedTensor

_DTYPES = (
    torch.int8, torch.int16, torch.int32, torch.float16, torch.float32, torch.int64, torch.uint64,
    torch.uint8,
    torch.uint16, torch.uint32, torch.float64, torch.bfloat16,
)  # fmt: skip
_REDUCTIONS: tuple[Callable[..., Tensor], ...] = torch.sum, torch.prod, torch.amax, torch.amin
_SECONDS_TO_CONNECT = 120
Parts = Callable[[], Mapping[int, Tensor]]
communicators: dict[str, "Peers"] = {}


class Peers:
    """One rank's end of a group."""

    def __init__(self, name: str, ranks: int, rank: int) -> None:
        self.name, self.ranks, self.rank = name, range(ranks), rank
        self._inboxes: list[collections.deque[bytes]] = [collections.deque() for _ in self.ranks]
        self._peers: dict[int, Connection] = {}
        communicators[name] = self
        if settings.computes():
            _in_background(self._accept, Listener(self._address(rank), backlog=ranks))
            _keep_streams_going()

    def exchange(
        self,
        name: str,
        parts: Parts,
        senders: Iterable[int],
        finish: Callable[[list[Tensor]], object],
        operands: Sequence[tuple[int, LaunchedTensor]] = (),
    ) -> list[Task]:
        """Sends each rank its part, and then calls `finish` with the bytes from each of `senders`."""
        if not settings.computes():
            return [kernel_task(name, None, operands, len(self.ranks))]
        inboxes = [self._inboxes[rank] for rank in senders]

        def send() -> None:
            for rank, part in parts().items():
                self._send(
                    rank, name.encode().ljust(32) + part.contiguous().view(torch.uint8).numpy().tobytes()
                )

        def receive(stream: Stream) -> None:
            messages = [inbox.popleft() for inbox in inboxes]
            names = {message[:32].decode().strip().replace("Send", "Recv") for message in messages}
            require(names <= {name}, f"another rank is in {names - {name}}")
            finish([torch.frombuffer(bytearray(message), dtype=torch.uint8)[32:] for message in messages])

        sending = kernel_task(name, send, operands, len(self.ranks))
        sending.involves_ranks = True
        return [sending, Task(name, receive, lambda: all(inboxes), involves_ranks=True)]

    def to_all(self, part: Callable[[], Tensor]) -> Parts:
        return lambda: dict.fromkeys(self.ranks, part())

    def _address(self, rank: int) -> str:
        return f"\0null-npu-{self.name}-{rank}"  # Linux's abstract namespace, so no file is left behind

    def _send(self, rank: int, message: bytes) -> None:
        if rank == self.rank:
            self._inboxes[rank].append(message)
            return
        deadline = time.monotonic() + _SECONDS_TO_CONNECT
        while rank not in self._peers:
            try:
                self._peers[rank] = Client(self._address(rank))
                self._peers[rank].send_bytes(bytes([self.rank]))
            except ConnectionRefusedError:
                require(time.monotonic() < deadline, f"rank {rank} never joined the communicator")
                time.sleep(0.05)
        self._peers[rank].send_bytes(message)

    def _accept(self, listener: Listener) -> None:
        while True:
            _in_background(self._read, listener.accept())

    def _read(self, peer: Connection) -> None:
        inbox = self._inboxes[peer.recv_bytes()[0]]
        try:
            while True:
                inbox.append(peer.recv_bytes())
                _arrived.set()
                with streams.news_from_ranks:
                    streams.news_from_ranks.notify_all()
        except (EOFError, ConnectionError):
            return  # that rank has ended, and a wait for it times out


_arrived = threading.Event()


def _in_background(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()


@functools.cache
def _keep_streams_going() -> None:
    def run() -> None:
        while _arrived.wait():
            _arrived.clear()
            try:
                streams.run_urgent_streams()
            except DeviceError as fault:
                streams.device.fault = fault  # the CPU's next wait raises it

    _in_background(run)


def reduce(parts: Sequence[Tensor], dtype: torch.dtype, how: int = 0) -> Tensor:
    require(all(len(part) == len(parts[0]) for part in parts), "the ranks' tensors differ in size")
    values = torch.stack([part.view(dtype) for part in parts])
    return _REDUCTIONS[how](values.double() if dtype.is_floating_point else values, 0).to(dtype)


def _buffer(address: int, count: int, dtype: int, offset: int = 0) -> Callable[[], Tensor]:
    def tensor() -> Tensor:
        if count:
            require_reachable(address)
        return tensor_at(address + offset * _DTYPES[dtype].itemsize, count, _DTYPES[dtype])

    return tensor


def _whole(address: int, count: int, dtype: int) -> list[tuple[int, LaunchedTensor]]:
    """All the ranks' parts together, for the clock."""
    return [(address, LaunchedTensor((count,), _DTYPES[dtype].itemsize))]


def _slices(address: int, counts: int, offsets: int, dtype: int, group: Peers) -> list[Callable[[], Tensor]]:
    sizes = zip(array(counts, len(group.ranks)), array(offsets, len(group.ranks)), strict=True)
    return [_buffer(address, count, dtype, offset) for count, offset in sizes]


def _store(places: Sequence[Callable[[], Tensor]]) -> Callable[[list[Tensor]], None]:
    def store(parts: list[Tensor]) -> None:
        for place, part in zip(places, parts, strict=True):
            require(place().nbytes == len(part), "the ranks' tensors differ in size")
            place().view(torch.uint8).copy_(part)

    return store


def _store_reduced(place: Callable[[], Tensor], how: int) -> Callable[[list[Tensor]], Tensor]:
    return lambda parts: place().copy_(reduce(parts, place().dtype, how))


def _one_each(parts: Sequence[Callable[[], Tensor]]) -> Parts:
    return lambda: {rank: part() for rank, part in enumerate(parts)}


@handles()
def HcclGetRootInfo(out: int) -> None:
    ctypes.memmove(out, uuid.uuid4().hex.encode(), 33)


@handles()
def HcclCommInitRootInfo(ranks: int32, name: str, rank: int32, out: int) -> None:
    put(out, new(Peers(name, ranks, rank)))


@handles()
def HcclCommInitRootInfoConfig(ranks: int32, name: str, rank: int32, config: int, out: int) -> None:
    HcclCommInitRootInfo(ranks, name, rank, out)


@handles()
def HcclGetCommName(group: Peers, out: int) -> None:
    ctypes.memmove(out, group.name.encode(), len(group.name) + 1)


@handles()
def HcclAllReduce(
    source: int, to: int, count: int, dtype: int32, how: int32, group: Peers, stream: Stream
) -> None:
    parts, finish = (
        group.to_all(_buffer(source, count, dtype)),
        _store_reduced(_buffer(to, count, dtype), how),
    )
    start(stream, group.exchange("HcclAllReduce", parts, group.ranks, finish, _whole(to, count, dtype)))


@handles()
def HcclAllGather(source: int, to: int, count: int, dtype: int32, group: Peers, stream: Stream) -> None:
    finish = _store([_buffer(to, count, dtype, rank * count) for rank in group.ranks])
    parts, whole = group.to_all(_buffer(source, count, dtype)), _whole(to, count * len(group.ranks), dtype)
    tasks = group.exchange("HcclAllGather", parts, group.ranks, finish, whole)
    if not settings.computes() and placeholders.holds_counts(source):
        # The CPU may size a tensor by these, so every rank seems to have this one's.
        def repeat() -> None:
            finish([_buffer(source, count, dtype)().view(torch.uint8)] * len(group.ranks))

        placeholders.note_counts(Descriptor([count * len(group.ranks)], [1], _DTYPES[dtype], to))
        tasks = [kernel_task("HcclAllGather", repeat, whole, len(group.ranks))]
    start(stream, tasks)


@handles()
def HcclAllGatherV(
    source: int,
    count: int,
    to: int,
    counts: int,
    offsets: int,
    dtype: int32,
    group: Peers,
    stream: Stream,
) -> None:
    parts, finish = (
        group.to_all(_buffer(source, count, dtype)),
        _store(_slices(to, counts, offsets, dtype, group)),
    )
    whole = _whole(to, sum(array(counts, len(group.ranks))), dtype)
    start(stream, group.exchange("HcclAllGatherV", parts, group.ranks, finish, whole))


@handles()
def HcclReduceScatter(
    source: int, to: int, count: int, dtype: int32, how: int32, group: Peers, stream: Stream
) -> None:
    parts = _one_each([_buffer(source, count, dtype, rank * count) for rank in group.ranks])
    finish = _store_reduced(_buffer(to, count, dtype), how)
    whole = _whole(source, count * len(group.ranks), dtype)
    start(stream, group.exchange("HcclReduceScatter", parts, group.ranks, finish, whole))


@handles()
def HcclReduceScatterV(
    source: int, counts: int, offsets: int, to: int, count: int, dtype: int32, how: int32,
    group: Peers, stream: Stream,
) -> None:  # fmt: skip
    parts = _one_each(_slices(source, counts, offsets, dtype, group))
    finish = _store_reduced(_buffer(to, count, dtype), how)
    whole = _whole(source, sum(array(counts, len(group.ranks))), dtype)
    start(stream, group.exchange("HcclReduceScatterV", parts, group.ranks, finish, whole))


@handles()
def HcclAlltoAll(
    source: int, count: int, dtype: int32, to: int, to_count: int, to_dtype: int32,
    group: Peers, stream: Stream,
) -> None:  # fmt: skip
    parts = _one_each([_buffer(source, count, dtype, rank * count) for rank in group.ranks])
    finish = _store([_buffer(to, to_count, to_dtype, rank * to_count) for rank in group.ranks])
    whole = _whole(source, count * len(group.ranks), dtype)
    start(stream, group.exchange("HcclAlltoAll", parts, group.ranks, finish, whole))


@handles()
def HcclAlltoAllV(
    source: int, counts: int, offsets: int, dtype: int32, to: int, to_counts: int, to_offsets: int,
    to_dtype: int32, group: Peers, stream: Stream,
) -> None:  # fmt: skip
    parts = _one_each(_slices(source, counts, offsets, dtype, group))
    finish = _store(_slices(to, to_counts, to_offsets, to_dtype, group))
    whole = _whole(source, sum(array(counts, len(group.ranks))), dtype)
    start(stream, group.exchange("HcclAlltoAllV", parts, group.ranks, finish, whole))


@handles()
def HcclBroadcast(address: int, count: int, dtype: int32, root: int32, group: Peers, stream: Stream) -> None:
    buffer = _buffer(address, count, dtype)
    parts = group.to_all(buffer) if group.rank == root else dict
    start(stream, group.exchange("HcclBroadcast", parts, [root], _store([buffer])))


@handles()
def HcclSend(address: int, count: int, dtype: int32, to: int32, group: Peers, stream: Stream) -> None:
    buffer = _buffer(address, count, dtype)
    start(stream, group.exchange("HcclSend", lambda: {to: buffer()}, [], _store([])))


@handles()
def HcclRecv(address: int, count: int, dtype: int32, source: int32, group: Peers, stream: Stream) -> None:
    start(stream, group.exchange("HcclRecv", dict, [source], _store([_buffer(address, count, dtype)])))
