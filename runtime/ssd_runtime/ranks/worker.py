"""The process of a rank that rank 0 started."""

import torch

from ssd_runtime.ranks.follower import Follower
from ssd_runtime.ranks.local import open_file_store
from ssd_runtime.ranks.protocol import RankSpec
from ssd_runtime.workers.link import Link
from ssd_runtime.workers.messages import from_json
from ssd_runtime.workers.process import worker_main


def serve(link: Link) -> None:
    rank_spec = from_json(RankSpec, link.receive().json())
    torch.set_num_threads(len(rank_spec.device.cores))
    Follower(link, rank_spec, open_file_store).serve()


if __name__ == "__main__":
    worker_main(serve)
