"""Claims on cores, so that two engines on one host do not pin their threads to the same ones.

A claim is a lock on an empty file, one for each core. The system drops it when its process ends.
"""

import fcntl
import logging
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from ssd_runtime.hardware.host import probe_cpu
from ssd_runtime.placement import Binding, Device

logger = logging.getLogger(__name__)
FOLDER_VARIABLE = "SSD_TUNE_LOCK_DIR"
_DEFAULT_FOLDER = "/dev/shm/ssd-tune-cores"  # every user may write there, and systemd's PrivateTmp spares it
_TURN_SECONDS = 1.0
_locks: dict[int, list[int]] = {}  # by the id of a binding, the descriptors that hold its cores


def claim_cores(binding: Binding, *, shared: bool) -> Binding:
    """Returns the binding on cores that it has claimed: its own if they are free, or else other free ones.

    With too few free, it comes back unpinned. Engines that take turns make `shared` claims, which keep off
    only those that are not shared. A claim lasts until `release_cores`, or until its binding is collected.
    """
    devices = [device for device in (*binding.ranks, binding.draft) if device and device.pin]
    wanted = list(dict.fromkeys(core for device in devices for core in device.cores))
    if not wanted:
        return binding
    folder = Path(os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER)
    try:
        locks = _lock_cores(folder, wanted, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    except OSError as error:
        message = "Cannot claim cores in %s (%s), so this engine runs unpinned. Set %s to a writable folder."
        logger.warning(message, folder, error.strerror, FOLDER_VARIABLE)
        return _moved(binding, {})
    if not locks:
        logger.warning(
            "Other engines on this host leave too few cores free, so this one runs unpinned and slows them. "
            "Stop them, or tune each for fewer cores with objective.max_devices=."
        )
        return _moved(binding, {})
    spare = (core for core in locks if core not in wanted)
    claimed = _moved(binding, {core: core if core in locks else next(spare) for core in wanted})
    _locks[id(claimed)] = list(locks.values())
    weakref.finalize(claimed, _release, id(claimed))
    return claimed


def release_cores(binding: Binding) -> None:
    """Ends the claim of a binding that `claim_cores` returned."""
    _release(id(binding))


def _lock_cores(folder: Path, wanted: Sequence[int], mode: int) -> dict[int, int]:
    """Locks as many cores as are wanted, and returns their descriptors by core. With too few, locks none."""
    cpu, locks = probe_cpu(), {}
    others = cpu.cores[: max(cpu.physical_cores, len(wanted))]  # the SMT sibling of a busy core is not free
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    with ExitStack() as always, ExitStack() as on_failure:
        # Engines that start together choose in turn, or each could take a part of what the other needs.
        turn, deadline = _open(folder / "turn"), time.monotonic() + _TURN_SECONDS
        always.callback(_unlock, turn)
        while not _try_lock(turn, fcntl.LOCK_EX) and time.monotonic() < deadline:
            time.sleep(0.005)
        for core in dict.fromkeys((*wanted, *others)):
            with ExitStack() as if_taken:
                descriptor = _open(folder / str(core))
                if_taken.callback(os.close, descriptor)
                if _try_lock(descriptor, mode):
                    locks[core] = descriptor
                    on_failure.push(if_taken.pop_all())
            if len(locks) == len(wanted):
                on_failure.pop_all()
                return locks
    return {}


def _open(path: Path) -> int:
    """Opens a lock file, which any user can then lock too: reading it is enough."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
    except FileExistsError:  # Linux refuses O_CREAT on another user's file in a shared folder
        return os.open(path, flags)
    os.fchmod(descriptor, 0o444)  # whatever the umask is
    return descriptor


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that is just starting has a copy of the descriptor
    os.close(descriptor)


def _release(key: int) -> None:
    for descriptor in _locks.pop(key, ()):
        _unlock(descriptor)


def _moved(binding: Binding, moves: Mapping[int, int]) -> Binding:
    """Returns the binding with each pinned core replaced. With no `moves`, returns it unpinned."""

    def move(device: Device) -> Device:
        if device.pin and moves:
            return replace(device, cores=tuple(moves[core] for core in device.cores))
        return replace(device, pin=False)

    return Binding(tuple(map(move, binding.ranks)), move(binding.draft) if binding.draft else None)


def _forget_claims() -> None:
    """Closes a forked child's copies of the descriptors, which would keep a dead parent's claims."""
    while _locks:
        for descriptor in _locks.popitem()[1]:
            os.close(descriptor)


os.register_at_fork(after_in_child=_forget_claims)
