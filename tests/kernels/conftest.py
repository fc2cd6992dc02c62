import pytest
import torch


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """The reference runs many tiny ops, and torch's threads spin for each other on a loaded machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
