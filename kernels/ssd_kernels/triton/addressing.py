"""`Rows` as kernel arguments."""

from ssd_kernels.operands import Rows


def slot_arguments(rows: Rows) -> dict[str, object]:
    """For kernels that look up slots. A scratch stride of 0 means that the rows are not branches."""
    return {
        "positions": rows.positions,
        "tables": rows.tables,
        "width": rows.width,
        "offset": rows.offset,
        "pages": rows.tables.shape[1],
        "scratch_slot": rows.scratch.first_slot if rows.scratch else 0,
        "scratch_stride": rows.scratch.stride if rows.scratch else 0,
        "PAGE": rows.page_size,
    }
