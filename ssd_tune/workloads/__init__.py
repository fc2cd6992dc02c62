"""The prompts that a search is tuned on, and how they are decoded."""

from ssd_tune.workloads.loading import load_workload
from ssd_tune.workloads.settings import WorkloadSettings
from ssd_tune.workloads.workload import Prompt, Request, Workload

__all__ = ["Prompt", "Request", "Workload", "WorkloadSettings", "load_workload"]
