import pytest

from ssd_runtime import Engine
from ssd_runtime.speculation.draft_model.client import RemoteDraft


@pytest.fixture(scope="package")
def engine(tiny_target, tiny_draft):
    """A draft worker and small pages. Tests set the policy that they need."""
    with Engine.from_models(
        tiny_target, tiny_draft, page_size=4, prefill_chunk=16, max_context=256
    ) as engine:
        yield engine


@pytest.fixture
def proposals(monkeypatch):
    """Every (query, proposal) that crosses the link."""
    seen, draft = [], RemoteDraft.draft

    def spy(self, queries, strategy):
        answers = draft(self, queries, strategy)
        seen.extend(zip(queries, answers, strict=True))
        return answers

    monkeypatch.setattr(RemoteDraft, "draft", spy)
    return seen
