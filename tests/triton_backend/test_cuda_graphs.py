"""The logic around CUDA graphs, against a stand-in for torch.cuda that enforces its documented rules."""

import gc
import sys
import weakref
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from ssd_kernels.errors import BackendUnavailable, InvalidTile  # noqa: E402
from ssd_kernels.numerics import Numerics  # noqa: E402
from ssd_kernels.registry import open_backend  # noqa: E402

NUMERICS = Numerics("triton", "bf16", "bf16")


class FakeCuda:
    """Two GPUs. `kernel(name)` is work that logs where it ran, or joins the graph being captured."""

    def __init__(self):
        self.current_device, self.streams, self.capturing = 0, {}, None
        self.log, self.graphs, self.capability = [], weakref.WeakSet(), (9, 0)
        self._pools, self._used_pools = count(), set()

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def get_device_capability(self, device):
        return self.capability

    def Stream(self, device, name="own", priority=0):
        def synchronize():
            assert not self.capturing, "a capturing stream cannot be waited for"

        return SimpleNamespace(
            index=device.index, name="urgent" if priority else name, synchronize=synchronize
        )

    def current_stream(self, device):
        return self.streams.setdefault(device.index, self.Stream(device, "default"))

    def set_device(self, device):
        self.current_device = device.index

    def set_stream(self, stream):
        self.streams[stream.index] = stream

    @contextmanager
    def device(self, device):
        before, self.current_device = self.current_device, device.index
        try:
            yield
        finally:
            self.current_device = before

    @contextmanager
    def stream(self, stream):
        before = self.current_stream(stream)
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(before)

    @property
    def place(self):
        return self.current_device, self.current_stream(torch.device("cuda", self.current_device)).name

    def kernel(self, name):
        return lambda: (
            self.capturing.nodes.append(name) if self.capturing else self.log.append((name, *self.place))
        )

    def graph_pool_handle(self):
        return next(self._pools)

    def CUDAGraph(self):
        return FakeGraph(self)

    def begin(self, graph, pool):
        assert self.place[1] != "default", "the default stream cannot capture"
        ran_on = {entry[1:] for entry in self.log}
        assert self.place not in ran_on, "the graph would share a cuBLAS workspace from outside its pool"
        assert pool not in self._used_pools or any(each.handle == pool for each in self.graphs), "a dead pool"
        self.capturing, graph.handle = graph, pool
        self._used_pools.add(pool)
        self.graphs.add(graph)


class FakeGraph:
    def __init__(self, cuda):
        self.cuda, self.nodes = cuda, []

    def capture_begin(self, pool, capture_error_mode):
        assert capture_error_mode == "thread_local" and not gc.isenabled()
        self.cuda.begin(self, pool)

    def capture_end(self):
        self.cuda.capturing = None

    def pool(self):
        return self.handle

    def replay(self):
        self.cuda.log += [(name, *self.cuda.place) for name in self.nodes]

    def reset(self):
        self.cuda.graphs.discard(self)


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(torch, "cuda", fake)
    monkeypatch.setattr(
        triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=tuple))
    )
    monkeypatch.setattr("ssd_kernels.triton.cuda._checked_once", lambda device, offered: offered)
    return fake


@pytest.fixture
def backend(cuda):
    return open_backend(NUMERICS, "cuda:1")


def capture(backend, *work):
    return backend.capture(lambda: [backend.call_torch(each) for each in work])


def test_a_step_warms_up_once_then_replays_on_its_device_and_leaves_the_callers_alone(cuda, backend):
    replay = capture(backend, cuda.kernel("linear"), cuda.kernel("all_gather"))
    assert cuda.log == [("linear", 1, "own"), ("all_gather", 1, "own")]
    replay()
    assert cuda.log[2:] == [("linear", 1, "default"), ("all_gather", 1, "default")]
    assert cuda.place == (0, "default") and gc.isenabled()


def test_a_claimed_thread_copies_and_replays_on_the_back_ends_stream(cuda, backend):
    backend.claim_thread()
    replay = capture(backend, cuda.kernel("step"))
    cuda.kernel("copy")()
    replay()
    assert cuda.log[1:] == [("copy", 1, "own"), ("step", 1, "own")]


def test_graphs_share_one_pool_for_as_long_as_it_lives(cuda, backend):
    replays = [capture(backend, cuda.kernel("a")) for _ in range(3)]
    other = capture(open_backend(NUMERICS, "cuda:1"), cuda.kernel("b"))
    assert len({replay.graph.handle for replay in replays}) == 1
    assert other.graph.handle != replays[0].graph.handle
    replays.clear()
    assert len(cuda.graphs) == 1
    capture(backend, cuda.kernel("c"))()


def test_a_graph_keeps_operands_alive_even_an_outgrown_workspace(backend):
    backend.launcher.device, kernel = torch.device("cpu", 1), {(1,): lambda **_: None}
    replay = backend.capture(
        lambda: backend.launcher.launch(kernel, (1,), sums=backend.launcher.workspace("s", 4))
    )
    old = weakref.ref(backend.launcher.workspace("s", 4))
    assert len(backend.launcher.workspace("s", 5)) == 8 and old() is not None
    del replay
    assert old() is None


def test_a_failed_capture_ends_and_the_next_one_works(cuda, backend):
    def fails_in_capture():
        if cuda.capturing:
            raise RuntimeError("not permitted")

    with pytest.raises(RuntimeError, match="not permitted"):
        capture(backend, fails_in_capture)
    assert not cuda.capturing and cuda.place == (0, "default") and gc.isenabled()
    capture(backend, cuda.kernel("next"))()
    assert cuda.log[-1][0] == "next"


def test_closing_releases_graphs_that_are_still_referenced(cuda, backend):
    replay = capture(backend, cuda.kernel("all_gather"))
    backend.close()
    assert replay.graph not in cuda.graphs


def test_a_gpu_launches_with_the_paths_that_passed_unless_they_are_switched_off(cuda):
    assert "dependent_launch" in open_backend(NUMERICS, "cuda:1").fast_paths
    assert open_backend(NUMERICS, "cuda:1", fast_paths=False).fast_paths == ()


def test_a_launch_that_the_driver_refuses_is_an_invalid_tile(backend):
    def too_large():
        raise triton.runtime.errors.OutOfResources(2, 1, "shared memory")

    with pytest.raises(InvalidTile, match="shared memory"):
        backend.call_torch(too_large)


@pytest.mark.parametrize(
    ("device", "capability", "remedy"),
    [
        ("cpu", (9, 0), "TRITON_INTERPRET=1"),
        ("cuda:2", (9, 0), "sees 2 CUDA devices"),
        ("cuda", (7, 5), "Ampere"),
    ],
)
def test_an_unusable_device_is_refused_with_a_remedy(cuda, device, capability, remedy):
    cuda.capability = capability
    with pytest.raises(BackendUnavailable, match=remedy):
        open_backend(NUMERICS, device)


def test_a_missing_triton_is_refused_with_a_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(BackendUnavailable, match="pip install"):
        open_backend(NUMERICS, "cuda:0")
