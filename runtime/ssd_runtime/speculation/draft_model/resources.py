"""What the drafters of every strategy share: the model, its buffers and the captured steps."""

from dataclasses import dataclass

from torch import Tensor

from ssd_runtime.models.forward import Model
from ssd_runtime.spec import Capacity
from ssd_runtime.steps.step_cache import StepCache
from ssd_runtime.timeline import TimelineRecorder


@dataclass(frozen=True)
class DraftResources:
    model: Model
    capacity: Capacity
    steps: StepCache
    timeline: TimelineRecorder
    chain_q: Tensor
    """[rows, vocabulary], for the probabilities of the latest chains under `rejection`."""
    branch_q: Tensor
    """The same for the latest branches. A round has one strategy and every request, so one of each serves."""
    pass_q: Tensor
    """The same for the latest pass of proposals that grow."""
