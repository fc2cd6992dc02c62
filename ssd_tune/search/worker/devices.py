"""What a deployment takes of its devices, and on which of them a worker may run its draft."""

from dataclasses import replace

from ssd_runtime.placement import Binding
from ssd_tune.search.candidates import Deployment


def memory_taken(deployment: Deployment) -> dict[str, float]:
    """Returns the share of each memory that the engine takes: all of a GPU that admits only one process."""
    return {**deployment.memory, **{gpu.uuid: 1.0 for gpu in deployment.gpus if gpu.exclusive}}


def architectures(deployment: Deployment) -> dict[str, int]:
    """Returns the compute capability, such as 90, for each role that is on a GPU."""
    binding = deployment.binding
    devices = {"target": binding.ranks[0]} | (
        {"draft": binding.draft or binding.ranks[0]} if deployment.draft else {}
    )
    known = {gpu.device: gpu.capability for gpu in deployment.gpus}
    return {
        role: 10 * found[0] + found[1] for role, each in devices.items() if (found := known.get(each.name))
    }


def draft_binding(deployment: Deployment, host: Deployment) -> Binding | None:
    """Returns the devices on which `host`'s worker runs this deployment's draft, or None if a helper must."""
    binding, own = deployment.binding, host.binding.ranks[0]
    name = (binding.draft or binding.ranks[0]).name
    if name in ("cpu", own.name):
        return binding
    is_closed = any(gpu.exclusive for gpu in deployment.gpus if gpu.device == name)
    return replace(binding, draft=own) if is_closed else None
