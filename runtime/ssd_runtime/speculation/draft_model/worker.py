"""The draft worker's process."""

import os

import torch

from ssd_runtime.placement import Device
from ssd_runtime.policy import Policy
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.speculation.draft_model.runner import LocalDraft, load_draft, open_draft_device
from ssd_runtime.speculation.draft_model.wire import DraftMessage, decode_query, encode_proposals
from ssd_runtime.steps.loading import memory_errors
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import BufferSizes
from ssd_runtime.timeline import TimelineRecorder
from ssd_runtime.workers.link import Link
from ssd_runtime.workers.messages import from_json
from ssd_runtime.workers.process import worker_main
from ssd_runtime.workers.shared_memory import SharedMatrix


@memory_errors("draft")
def serve(link: Link) -> None:
    start = link.receive().json()
    spec, device = from_json(EngineSpec, start[0]), from_json(Device, start[1])
    os.set_inheritable(start[4], False)
    shared_q = SharedMatrix(start[4], pin=device.name != "cpu")
    if device.name == "cpu":
        torch.set_num_threads(len(device.cores))
    backend = open_draft_device(spec, device, from_json(Options, start[2]))
    loaded, timeline, policy = load_draft(spec, backend), TimelineRecorder(), spec.policy
    backend.claim_thread()
    draft = LocalDraft(loaded, spec, timeline, from_json(BufferSizes, start[3]))
    _report_ready(link, draft, shared_q)

    while True:
        message = link.receive()
        if message.kind == DraftMessage.DRAFT:
            entry, *parts = message.parts
            queries = list(map(decode_query, parts[::2], parts[1::2]))
            strategy = policy.entries[int(entry)].strategy
            proposals = draft.draft(queries, strategy)
            reply = encode_proposals(proposals, shared_q.values)
            if any(each.q is not None for each in proposals):
                backend.synchronize()  # the engine reads q as soon as it has the reply
            link.send(DraftMessage.PROPOSALS, *reply)
            draft.look_ahead(queries, proposals, strategy)  # the target is verifying now
        elif message.kind == DraftMessage.PREFILL:
            draft.prefill(Segment.from_bytes(message.parts[0]))
            link.send(DraftMessage.PROGRESS)
        elif message.kind == DraftMessage.CONFIGURE:
            policy = from_json(Policy, message.json()[0])
            draft.configure(policy, from_json(Tiles, message.json()[1]))
            _report_ready(link, draft, shared_q)
        elif message.kind == DraftMessage.RECORD:
            link.send_json(DraftMessage.RECORD, timeline.spans or [])
            timeline.spans = [] if message.json() else None


def _report_ready(link: Link, draft: LocalDraft, shared_q: SharedMatrix) -> None:
    shared_q.resize(*draft.q_shape)
    link.send_json(DraftMessage.READY, draft.q_shape)


if __name__ == "__main__":
    worker_main(serve)
