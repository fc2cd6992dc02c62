"""How much an error in each column of a matrix matters, estimated from the weights alone.

A few inputs of most matrices are tens of times larger than the rest. Training leaves small weights in their
columns: most clearly in the value and up projections, whose outputs no softmax or gate bounds. The MLP's
inner values also grow with the two rows that make them.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ssd_runtime.models.layers.part import Matrix

Reader = Callable[[str, range, range | None], Iterator[Tensor]]
"""Yields these rows and columns of a tensor, in blocks of rows."""

_SAMPLED_ROWS = 1024
_EXPONENT = -3  # of a column's mean square. Fitted on SmolLM2-1.7B, where -2 to -4 do almost as well.
_MOST = 256  # times a group's median


def input_importance(matrix: Matrix, columns: range, group: int, read: Reader) -> Tensor:
    """Estimates the mean square of a matrix's inputs, over their group's median. The least is 1."""
    clearest = matrix.blocks[-1]
    sample = read(f"{clearest.module}.weight", clearest.share()[:_SAMPLED_ROWS], columns)
    logs = _EXPONENT * torch.stack([_squares(each, 0) for each in sample]).sum(0).log2()
    for source in matrix.made_by:
        rows = read(f"{source.module}.weight", source.share()[columns.start : columns.stop], None)
        logs += torch.cat([_squares(each, 1) for each in rows]).log2()
    # Only ratios in a group count, so ranks need not compare theirs. Whole powers of two hide the last bits
    # of a sum, which differ between processors.
    groups = pad(logs, (0, -len(logs) % group), value=torch.nan).view(-1, group)
    above = (groups - groups.nanmedian(1, keepdim=True).values).flatten()[: len(logs)]
    return above.nan_to_num(0, posinf=0).round().exp2().clamp(1, _MOST)  # a column of zeros is unused


def _squares(block: Tensor, axis: int) -> Tensor:
    return block.to(torch.float32, copy=True).square_().sum(axis)
