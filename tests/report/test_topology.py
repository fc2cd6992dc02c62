"""The placement, drawn on the machine's links."""

from dataclasses import replace

from ssd_runtime.placement import Binding, Device, Placement
from ssd_tune.report.topology import placed_on
from support.search_records import eight_gpus


def outline(box):
    return box.title, [*map(outline, box.boxes), *(f"{each.name}: {each.caption}" for each in box.devices)]


def four_gpus(link):
    machine = eight_gpus()
    links = tuple(tuple(link(a, b) for b in range(4)) for a in range(4))
    return replace(machine, gpus=machine.gpus[:4], links=links)


def test_bridged_pairs_nest_inside_the_weaker_link():
    machine = four_gpus(lambda a, b: "nvlink" if a // 2 == b // 2 else "pcie-socket")
    binding = Binding((Device("cuda:2"), Device("cuda:3")), Device("cuda:0"))
    (box,) = placed_on(machine, binding, Placement("gpu", 2, draft="gpu"))
    assert outline(box) == (
        "PCIe across sockets",
        [
            ("NVLink", ["GPU 0: draft", "GPU 1: free"]),
            ("NVLink", ["GPU 2: target rank 0", "GPU 3: target rank 1"]),
        ],
    )


def test_a_ring_is_drawn_flat():
    (box,) = placed_on(four_gpus(lambda a, b: "nvlink" if (a - b) % 2 else "pcie-host"), None, None)
    assert (box.title, len(box.devices)) == ("Mixed links, the weakest PCIe host bridge", 4)


def test_a_draft_on_the_cpu_brings_the_cores_in():
    binding = Binding((Device("cuda:0"),), Device("cpu", (1, 2, 3, 4)))
    _, cores = placed_on(eight_gpus(), binding, Placement("gpu", draft="cpu", draft_cores=4))
    assert outline(cores) == ("Stand-in Xeon", ["Cores 1–4: draft", "Cores 0, 5–63: free"])
    binding = Binding((Device("cuda:0"),), Device("cpu", (0,)))
    _, cores = placed_on(eight_gpus(), binding, Placement("gpu", draft="cpu", draft_cores=1))
    assert outline(cores)[1] == ["Core 0: draft", "Cores 1–63: free"]


def test_a_shared_draft_is_shown_with_the_target():
    box, *_ = placed_on(eight_gpus(), Binding((Device("cuda:0"),)), Placement("gpu", draft="shared"))
    assert box.devices[0].caption == "target + draft"
