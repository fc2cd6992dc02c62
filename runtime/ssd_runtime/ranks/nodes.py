"""Ranks that torchrun started, on one node or several.

Rank 0 announces each engine in torchrun's store. The other processes connect to it, are sent their
Assignment, and serve it until it closes. They end when rank 0's process does.
"""

import gc
import hmac
import json
import logging
import secrets
import select
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import NoReturn

import torch
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import DistError
from torch.distributed.rendezvous import rendezvous

from ssd_runtime.checkpoint.locate import identify
from ssd_runtime.errors import EngineError
from ssd_runtime.placement import Binding, Device
from ssd_runtime.ranks.follower import Follower
from ssd_runtime.ranks.protocol import LOOPBACK, Assignment, Kind
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.torchrun import Job
from ssd_runtime.workers.link import Link, LinkError
from ssd_runtime.workers.messages import from_json

log = logging.getLogger(__name__)
_POLL = 0.1
_CONNECT_SECONDS = 30
_STORE_SECONDS = 120  # it is up before any rank starts, so a long silence means that the job is over
_TICKET_BYTES = 16


def take_part(job: Job) -> None:
    if job.rank > 0:
        _follow(job)
    _lifeline(job)


@dataclass(frozen=True)
class _Peer:
    link: Link
    name: str

    def death(self) -> None:
        """Only its own node knows."""


class JobCrew:
    pids = ()

    def __init__(self, job: Job, spec: EngineSpec, binding: Binding, options: Options) -> None:
        _lifeline(job)
        self._job, self._engine = job, f"engine/{_store(job).add('engines', 1)}"
        identity = identify(spec.target)
        spec = replace(spec, target=replace(spec.target, revision=identity.revision or spec.target.revision))
        with ExitStack() as on_error:
            connections = self._admit(options.load_timeout, on_error)
            # The last rank is on another node, if any is, and has found a route to this one.
            self.address: str = connections[job.size - 1].getsockname()[0]
            self.members = []
            for rank, connection in sorted(connections.items()):
                peer = _Peer(Link(connection), f"target rank {rank} (at {connection.getpeername()[0]})")
                task = Assignment(
                    rank, spec, binding.ranks[rank], options, self.address, identity.fingerprint
                )
                with suppress(LinkError):  # the watch will name it
                    peer.link.send(Kind.START, task.encode(), timeout=options.load_timeout)
                self.members.append(peer)
            on_error.pop_all()

    def open_store(self) -> tuple[Store, str]:
        return PrefixStore(self._engine, _store(self._job)), self._engine

    def store_is_open(self) -> None:
        """It is torchrun's, and stays."""

    def close(self) -> None:
        for member in self.members:
            member.link.close()

    def _admit(self, timeout: float, on_error: ExitStack) -> dict[int, socket.socket]:
        """Each rank shows a ticket of its own, which names it and keeps stray connections out."""
        tickets = {rank: secrets.token_hex(_TICKET_BYTES // 2) for rank in range(1, self._job.size)}
        connections: dict[int, socket.socket] = {}
        deadline = time.monotonic() + timeout
        with _listen(self._job) as listener:
            _store(self._job).set(self._engine, json.dumps([listener.getsockname()[1], tickets]))
            while missing := [rank for rank in tickets if rank not in connections]:
                if not select.select([listener], [], [], max(0, deadline - time.monotonic()))[0]:
                    raise EngineError(
                        f"Target rank {missing[0]} did not join within {timeout:g} s. Check that every node "
                        f"runs the same command and can reach {self._job.first_node}."
                    )
                connection, shown = on_error.enter_context(listener.accept()[0]), b""
                with suppress(OSError), connection.makefile("rb") as reader:
                    connection.settimeout(5)
                    shown = reader.read(_TICKET_BYTES)
                if known := [rank for rank in missing if hmac.compare_digest(tickets[rank].encode(), shown)]:
                    connections[known[0]] = _tuned(connection)
                else:
                    connection.close()
        return connections


@cache
def _store(job: Job) -> Store:
    try:
        store, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=_STORE_SECONDS)))
    except DistError as error:
        raise EngineError(f"Cannot reach torchrun's store at {job.first_node}: {error}") from None
    return PrefixStore(f"ssd/{job.attempt}", store)


@cache
def _lifeline(job: Job) -> socket.socket | None:
    """A listener that never accepts: its connections break when rank 0's process ends, however it ends.

    A child of that process, such as a search's trial, leads engines of its own but holds no lifeline.
    """
    if _store(job).add("leaders", 1) > 1:
        return None
    listener = _listen(job)
    _store(job).set("lifeline", str(listener.getsockname()[1]))
    return listener


def _first_node(job: Job) -> str:
    return LOOPBACK if job.nodes == 1 or job.first_node == "localhost" else job.first_node


def _listen(job: Job) -> socket.socket:
    """On every interface only if the job spans machines: a node's own name may resolve to its loopback."""
    host = _first_node(job)
    families = {family for family, *_ in socket.getaddrinfo(host, None)}
    family = socket.AF_INET if socket.AF_INET in families else socket.AF_INET6
    local = host.startswith("127.") or host == "::1"
    return socket.create_server((host if local else "", 0), family=family, backlog=max(128, job.size))


def _dial(job: Job, port: int) -> socket.socket:
    return _tuned(socket.create_connection((_first_node(job), port), _CONNECT_SECONDS))


def _tuned(connection: socket.socket) -> socket.socket:
    """Steps must not wait for a full packet, and a machine that vanishes sends no end-of-file."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection


def _follow(job: Job) -> NoReturn:
    """Exits with status 0: whatever goes wrong in an engine, rank 0 reports."""
    stopping = threading.Event()
    if threading.current_thread() is threading.main_thread():
        # torchrun signals every rank, and rank 0 needs the others while it drains its requests.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopping.set())
    store, announced = _store(job), 0
    engines: list[threading.Thread] = []
    with suppress(DistError, ConnectionRefusedError):  # rank 0 has already ended
        while not store.check(["lifeline"]):
            if stopping.wait(_POLL):
                raise SystemExit(0)
        with _dial_lifeline(job, int(store.get("lifeline"))) as lifeline:
            while not select.select([lifeline], [], [], _POLL)[0]:
                engines = [engine for engine in engines if engine.is_alive()]
                if stopping.is_set() and not engines:
                    break
                if store.check([name := f"engine/{announced + 1}"]):
                    announced += 1
                    port, tickets = json.loads(store.get(name))
                    arguments = (job, port, tickets[str(job.rank)])
                    engines.append(threading.Thread(target=_serve, args=arguments, daemon=True))
                    engines[-1].start()
    for engine in engines:
        engine.join(_CONNECT_SECONDS)
    raise SystemExit(0)


def _dial_lifeline(job: Job, port: int) -> socket.socket:
    try:
        return _dial(job, port)
    except ConnectionRefusedError:
        raise
    except OSError as error:
        raise EngineError(
            f"Rank {job.rank} cannot reach rank 0 at {job.first_node}:{port} ({error}). Allow TCP "
            "connections between the nodes on every port."
        ) from None


def _serve(job: Job, port: int, ticket: str) -> None:
    try:
        with _dial(job, port) as connection:
            connection.sendall(ticket.encode())
            link = Link(connection)
            task = from_json(Assignment, link.receive().json())
            address = task.address if job.node == 0 else connection.getsockname()[0]
            task = replace(task, device=task.device if job.node == 0 else _own_device(job, task.device))
            Follower(link, task, lambda name: PrefixStore(name, _store(job)), address).serve()
    except (OSError, LinkError) as error:
        log.warning("Rank %d could not join an engine of rank 0: %s", job.rank, error)
    gc.collect()  # captured steps hold the weights in reference cycles
    torch.cuda.empty_cache()


def _own_device(job: Job, planned: Device) -> Device:
    """Rank 0 knows only its own node's devices. On the others, torchrun's local rank picks the GPU."""
    return Device("cpu" if planned.name == "cpu" else f"cuda:{job.local_rank}", planned.cores, pin=False)
