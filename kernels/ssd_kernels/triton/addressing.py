"""`BatchLayout` as kernel arguments."""

from ssd_kernels.operands import BatchLayout


def slot_arguments(rows: BatchLayout) -> dict[str, object]:
    """For kernels that look up slots. A scratch stride of 0 means that the rows are not branches."""
    return {
        "positions": rows.positions,
        "block_tables": rows.block_tables,
        "width": rows.width,
        "offset": rows.offset,
        "pages": rows.block_tables.shape[1],
        "scratch_slot": rows.scratch.first_slot if rows.scratch else 0,
        "scratch_stride": rows.scratch.stride if rows.scratch else 0,
        "PAGE": rows.page_size,
    }
