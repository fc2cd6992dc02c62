"""`BatchLayout` as kernel arguments."""

from ssd_kernels.operands import BatchLayout


def slot_arguments(layout: BatchLayout) -> dict[str, object]:
    """Returns the arguments of kernels that look up slots. A scratch stride of 0 means no branches."""
    return {
        "positions": layout.positions,
        "block_tables": layout.block_tables,
        "width": layout.width,
        "offset": layout.offset,
        "pages": layout.block_tables.shape[1],
        "scratch_slot": layout.scratch.first_slot if layout.scratch else 0,
        "scratch_stride": layout.scratch.stride if layout.scratch else 0,
        "PAGE": layout.page_size,
    }
