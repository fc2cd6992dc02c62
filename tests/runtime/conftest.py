import pytest

from ssd_runtime import Engine


@pytest.fixture(scope="package")
def engine(tiny_target, tiny_draft):
    """A draft worker and small pages. Tests set the policy that they need."""
    with Engine.from_models(
        tiny_target, tiny_draft, page_size=4, prefill_chunk=16, max_context=256
    ) as engine:
        yield engine
