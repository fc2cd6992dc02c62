"""Replays captured collectives before the checkpoint loads, so that a broken link fails early and clearly."""

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_runtime.errors import EngineError
from ssd_runtime.steps.deadlines import failing_after
from ssd_runtime.steps.rank_group import RankGroup

CHECK_SECONDS = 60.0
_BYTES = {"cuda": (32 << 10, 32 << 20), "cpu": (4 << 10,)}  # NCCL picks its protocol by the size
_REPLAYS, _READ = 2, 256
_PERIOD = 251  # whole numbers below it are exact in every float type
_GPU_REMEDY = (
    " Run with NCCL_DEBUG=INFO, and run `ssd-tune bringup`. Likely causes are PCIe ACS or the IOMMU (try "
    "NCCL_P2P_DISABLE=1), a stopped nvidia-fabricmanager (try NCCL_NVLS_ENABLE=0), a small /dev/shm, and "
    "between nodes a wrong NCCL_SOCKET_IFNAME. fast_paths=false rules out our own fast paths."
)
_CPU_REMEDY = " Check that the ranks can reach each other on every TCP port, and run `ssd-tune bringup`."


def remedy(device: torch.device) -> str:
    return _GPU_REMEDY if device.type == "cuda" else _CPU_REMEDY


def check_collectives(group: RankGroup, backend: Backend, seconds: float) -> None:
    """Raises EngineError if a collective hangs or gives a wrong value. Every rank must call it."""
    late = f"The target ranks' first collectives did not end within {seconds:g} s.{remedy(backend.device)}"
    with failing_after(seconds, group, late):
        for nbytes in _BYTES[backend.device.type]:
            _check_size(group, backend, nbytes)
        group.barrier()


def _check_size(group: RankGroup, backend: Backend, nbytes: int) -> None:
    rank, size = group.rank, group.size
    shape = size, nbytes // (4 * size)
    sent, gathered, exchanged, summed = (backend.zeros(shape, torch.float32) for _ in range(4))
    own_rows, all_rows = (backend.zeros(each, backend.buffer_type) for each in (shape[1:], shape))

    def collectives() -> None:
        group.all_gather(gathered, sent[0])
        group.all_to_all(exchanged, sent)
        group.all_gather(all_rows, own_rows)
        group.all_reduce(summed)

    # A kernel reads the last collective's last values, since under dependent launch it may start early.
    tail, gain = summed.view(1, 1, -1)[..., -_READ:], backend.zeros((_READ,), torch.float32)
    read, normed = (backend.zeros((1, _READ), each) for each in (torch.float32, backend.buffer_type))

    def step() -> None:
        backend.call_torch(collectives)
        backend.add_rms_norm(tail, read, gain, 1.0, normed, first=True)

    replay = backend.capture(step)
    places = torch.arange(sent.numel(), dtype=torch.int32, device=backend.device).view(shape)

    def values(sender: int, turn: int) -> Tensor:
        return ((places + 7 * sender + 3 * turn) % _PERIOD).float()

    for turn in range(_REPLAYS):
        summed.copy_(sent.copy_(values(rank, turn)))
        own_rows.copy_(sent[0])
        replay()
        group.await_step()
        everyone = torch.stack([values(sender, turn) for sender in range(size)])
        results = [
            ("all-gather", gathered, everyone[:, 0]),
            ("all-gather", all_rows.float(), everyone[:, 0]),
            ("all-to-all", exchanged, everyone[:, rank]),
            ("all-reduce", summed, everyone.sum(0)),
            ("all-reduce", read, tail[0]),
        ]
        for name, result, expected in results:
            if not torch.equal(result, expected):
                raise EngineError(
                    f"An {name} of {nbytes >> 10} KiB gave rank {rank} wrong values.{remedy(backend.device)}"
                )
