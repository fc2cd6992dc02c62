"""`BatchLayout` as kernel arguments."""

from ssd_kernels.operands import BatchLayout


def request_arguments(layout: BatchLayout) -> dict[str, object]:
    """Returns the arguments of kernels that look up a row's request.

    One binary serves every layout: `positions` stands in for a table that is absent, and is not read as it.
    """
    return {
        "positions": layout.positions,
        "requests": layout.packing.requests if layout.packing else layout.positions,
        "packed": int(layout.packing is not None),
        "width": layout.width,
    }


def slot_arguments(layout: BatchLayout) -> dict[str, object]:
    """Returns the arguments of kernels that look up slots. A scratch stride of 0 means no scratch slots."""
    return {
        **request_arguments(layout),
        "block_tables": layout.block_tables,
        "offset": layout.offset,
        "pages": layout.block_tables.shape[1],
        "forks": layout.scratch.forks if layout.scratch else layout.positions,
        "scratch_slots": layout.scratch.slots if layout.scratch else layout.positions,
        "scratch_stride": layout.scratch.stride if layout.scratch else 0,
        "PAGE": layout.page_size,
    }


def attention_arguments(layout: BatchLayout) -> dict[str, object]:
    """Returns `slot_arguments` for a kernel that goes from a request to its rows."""
    arguments = slot_arguments(layout)
    del arguments["requests"]
    return {**arguments, "starts": layout.packing.starts if layout.packing else layout.positions}
