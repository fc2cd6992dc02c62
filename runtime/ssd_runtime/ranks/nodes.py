"""Ranks that torchrun started, on one node or several.

Rank 0 announces each engine in torchrun's store. The other processes connect to it, are sent their
RankSpec, and serve it until it closes. They end when rank 0's process does.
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
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import NoReturn

import torch
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import DistError
from torch.distributed.rendezvous import rendezvous

from ssd_kernels.system import STOP_SIGNALS
from ssd_runtime.checkpoint.locate import identify
from ssd_runtime.errors import EngineError
from ssd_runtime.hardware.job import Job
from ssd_runtime.placement import Binding, Device
from ssd_runtime.ranks.follower import Follower
from ssd_runtime.ranks.protocol import LOOPBACK, FollowerHandle, RankMessage, RankSpec
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.workers.link import Link, LinkError
from ssd_runtime.workers.messages import from_json

log = logging.getLogger(__name__)
_POLL = 0.1
_CONNECT_SECONDS = 30
_STORE_SECONDS = 120  # it is up before any rank starts, so a long silence means that the job is over
_RANK_KEY_BYTES = 16


def join_job(job: Job) -> None:
    if job.rank > 0:
        _follow(job)
    _liveness_listener(job)


class TorchrunFollowers:
    pids: tuple[int, ...] = ()

    def __init__(self, job: Job, spec: EngineSpec, binding: Binding, options: Options) -> None:
        _liveness_listener(job)
        self._job, self._engine = job, f"engine/{_store(job).add('engines', 1)}"
        identity, self.one_machine = identify(spec.target), job.nodes == 1
        spec = replace(spec, target=replace(spec.target, revision=identity.revision or spec.target.revision))
        with ExitStack() as on_error:
            connections = self._accept_ranks(options.load_timeout, on_error)
            # The last rank is on another node, if any is, and has found a route to this one.
            self.address: str = connections[job.size - 1].getsockname()[0]
            self.handles: list[FollowerHandle] = []
            for rank, connection in sorted(connections.items()):
                name = f"target rank {rank} (at {connection.getpeername()[0]})"
                handle = FollowerHandle(Link(connection), name, death=lambda: None)  # only its node knows
                device = binding.ranks[rank]
                rank_spec = RankSpec(
                    rank, spec, device, options, self.address, identity.fingerprint, self.one_machine
                )
                with suppress(LinkError):  # the monitor will name it
                    handle.link.send_json(RankMessage.START, rank_spec, timeout=options.load_timeout)
                self.handles.append(handle)
            on_error.pop_all()

    def open_store(self) -> tuple[Store, str]:
        return PrefixStore(self._engine, _store(self._job)), self._engine

    def store_is_open(self) -> None:
        """Does nothing: the store belongs to torchrun."""

    def close(self) -> None:
        for follower in self.handles:
            follower.link.close()

    def _accept_ranks(self, timeout: float, on_error: ExitStack) -> dict[int, socket.socket]:
        """Accepts a connection from each rank. A random key identifies the rank and keeps strays out."""
        rank_keys = {rank: secrets.token_hex(_RANK_KEY_BYTES // 2) for rank in range(1, self._job.size)}
        connections: dict[int, socket.socket] = {}
        deadline = time.monotonic() + timeout
        with _listen(self._job) as listener:
            _store(self._job).set(self._engine, json.dumps([listener.getsockname()[1], rank_keys]))
            while missing := [rank for rank in rank_keys if rank not in connections]:
                if not select.select([listener], [], [], max(0, deadline - time.monotonic()))[0]:
                    raise EngineError(
                        f"Target rank {missing[0]} did not join within {timeout:g} s. Check that every node "
                        f"runs the same command and can reach {self._job.first_node}."
                    )
                connection, shown = on_error.enter_context(listener.accept()[0]), b""
                with suppress(OSError), connection.makefile("rb") as reader:
                    connection.settimeout(5)
                    shown = reader.read(_RANK_KEY_BYTES)
                for rank in missing:
                    if hmac.compare_digest(rank_keys[rank].encode(), shown):
                        connections[rank] = _configured(connection)
                        break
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
def _liveness_listener(job: Job) -> socket.socket | None:
    """Opens a listener that never accepts, so that its connections break when rank 0's process ends.

    A child of that process, such as a search's trial, leads engines of its own but opens no such listener.
    """
    if _store(job).add("leaders", 1) > 1:
        return None
    listener = _listen(job)
    _store(job).set("liveness", str(listener.getsockname()[1]))
    return listener


def _first_node(job: Job) -> str:
    return LOOPBACK if job.nodes == 1 or job.first_node == "localhost" else job.first_node


def _listen(job: Job) -> socket.socket:
    """Opens a listener, on every interface if the job spans machines: a node's name may mean loopback."""
    host = _first_node(job)
    families = {family for family, *_ in socket.getaddrinfo(host, None)}
    family = socket.AF_INET if socket.AF_INET in families else socket.AF_INET6
    local = host.startswith("127.") or host == "::1"
    return socket.create_server((host if local else "", 0), family=family, backlog=max(128, job.size))


def _connect(job: Job, port: int) -> socket.socket:
    return _configured(socket.create_connection((_first_node(job), port), _CONNECT_SECONDS))


def _configured(connection: socket.socket) -> socket.socket:
    """Sets TCP_NODELAY for prompt steps, and keepalives since a lost machine sends no end-of-file."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection


def _follow(job: Job) -> NoReturn:
    """Serves each engine that rank 0 announces, then exits with status 0. Rank 0 reports any error."""
    stopping = threading.Event()
    if threading.current_thread() is threading.main_thread():
        # torchrun signals every rank, and rank 0 needs the others while it drains its requests.
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: stopping.set())
    store, announced = _store(job), 0
    engines: list[threading.Thread] = []
    with suppress(DistError, ConnectionRefusedError):  # rank 0 has already ended
        while not store.check(["liveness"]):
            if stopping.wait(_POLL):
                raise SystemExit(0)
        with _connect_to_liveness(job, int(store.get("liveness"))) as liveness:
            while not select.select([liveness], [], [], _POLL)[0]:
                engines = [engine for engine in engines if engine.is_alive()]
                if stopping.is_set() and not engines:
                    break
                if store.check([name := f"engine/{announced + 1}"]):
                    announced += 1
                    port, rank_keys = json.loads(store.get(name))
                    arguments = (job, port, rank_keys[str(job.rank)])
                    engines.append(threading.Thread(target=_serve, args=arguments, daemon=True))
                    engines[-1].start()
    for engine in engines:
        engine.join(_CONNECT_SECONDS)
    raise SystemExit(0)


def _connect_to_liveness(job: Job, port: int) -> socket.socket:
    try:
        return _connect(job, port)
    except ConnectionRefusedError:
        raise
    except OSError as error:
        raise EngineError(
            f"Rank {job.rank} cannot reach rank 0 at {job.first_node}:{port} ({error}). Allow TCP "
            "connections between the nodes on every port."
        ) from None


def _serve(job: Job, port: int, rank_key: str) -> None:
    try:
        with _connect(job, port) as connection:
            connection.sendall(rank_key.encode())
            link = Link(connection)
            rank_spec = from_json(RankSpec, link.receive().json())
            if job.node > 0:  # on a later node, torchrun's local rank picks the GPU
                device_name = "cpu" if rank_spec.device.name == "cpu" else f"cuda:{job.local_rank}"
                device = Device(device_name, rank_spec.device.cores, pin=False)
                rank_spec = replace(rank_spec, device=device, address=connection.getsockname()[0])
            Follower(link, rank_spec, lambda name: PrefixStore(name, _store(job))).serve()
    except (OSError, LinkError) as error:
        log.warning("Rank %d could not join an engine of rank 0: %s", job.rank, error)
    gc.collect()  # captured steps hold the weights in reference cycles
    torch.cuda.empty_cache()
