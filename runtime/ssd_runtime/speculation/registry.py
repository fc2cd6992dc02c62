"""The one place where an engine's proposer is chosen."""

from ssd_runtime.placement import Binding
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.speculation.draft_model.imposed import ImposedProposer
from ssd_runtime.speculation.draft_model.proposer import DraftModelProposer
from ssd_runtime.speculation.grammar import GrammarProposer
from ssd_runtime.speculation.lookup import LookupProposer
from ssd_runtime.speculation.proposer import Proposer
from ssd_runtime.timeline import TimelineRecorder


def open_proposer(
    spec: EngineSpec, binding: Binding, options: Options, timeline: TimelineRecorder
) -> Proposer:
    """Returns the proposer that the spec asks for, with its workers started and `load` still to come."""
    draft = Proposer()
    if spec.draft and spec.target.acceptance is not None:
        draft = ImposedProposer(spec, binding, options, timeline, spec.target.acceptance)
    elif spec.draft:
        draft = DraftModelProposer(spec, binding, options, timeline)
    return GrammarProposer(LookupProposer(draft, timeline))
