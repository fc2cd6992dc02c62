"""The NVIDIA driver answers, if the machine has any use for one."""

from ssd_runtime.wording import counted
from ssd_tune.bringup.checks.case import MACHINE, Case, Findings
from ssd_tune.bringup.record import CheckStatus, Finding
from ssd_tune.wording import known

THRESHOLD = "NVML answers"
REMEDY = (
    "To use GPUs, install the NVIDIA driver, or reboot after updating it, until `nvidia-smi` works. "
    "Start a container with `--gpus all`."
)


def findings(case: Case) -> Findings:
    driver = case.facts.driver
    status: CheckStatus
    if driver.state == "ready":
        status, value = "pass", f"{known(case.facts.machine.driver)}, for CUDA up to {known(driver.cuda)}"
    elif driver.state == "absent" and driver.on_bus:
        status, value = "warn", f"not installed, though the PCI bus holds {counted(driver.on_bus, 'GPU')}"
    elif driver.state == "absent":
        status, value = "skipped", "not installed"
    else:
        status = "fail" if driver.state == "broken" or driver.on_bus else "warn"
        value = known(driver.error)
    yield Finding(MACHINE, status, value, THRESHOLD, REMEDY)
