"""What every back end provides. The `reference` back end defines each op's exact meaning.

Ops write into buffers that the caller owns, read nothing back to the host, and have no data-dependent
shapes, so a sequence of them can be captured. A matrix has unit stride along its last axis and any row
stride. Vectors are contiguous. Token ids are int32. A row's result never depends on the other rows, the
thread count or, except for `order_parameters`, the tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ssd_kernels.errors import allocating
from ssd_kernels.formats import Quantization
from ssd_kernels.numerics import Numerics
from ssd_kernels.operands import BatchLayout, HeadNorm, LayerCache, Routing, Weight
from ssd_kernels.peers import PeerBuffers
from ssd_kernels.quantized import Quantized
from ssd_kernels.rounding import round_matrix
from ssd_kernels.tiles import AttentionShape, ExpertsShape, LinearShape, Shape, Tile

Step = Callable[[], None]
NO_TOKEN = -1
MAX_TOP_TOKENS = 32
MAX_BIASES = 1024
NO_MASK = -1


def top_count(tokens: Tensor, logprobs: Tensor) -> int:
    """Returns how many tokens of each row `top_tokens` is asked for, after checking its outputs' shapes."""
    if tokens.shape != logprobs.shape or not 1 <= tokens.shape[1] <= MAX_TOP_TOKENS:
        shapes = f"{tuple(tokens.shape)} and {tuple(logprobs.shape)}"
        raise ValueError(f"expected tokens and logprobs of [rows, 1 to {MAX_TOP_TOKENS}], not {shapes}")
    return tokens.shape[1]


class Backend(ABC):
    numerics: Numerics
    device: torch.device
    buffer_type: torch.dtype = torch.float32
    """The type of the buffers between ops, wherever an op does not ask for fp32."""
    captured_op_bytes = 512
    """An allowance for the memory that a captured step holds for each op."""
    fast_paths: tuple[str, ...] = ()
    """The optional fast paths that passed their check when the back end opened."""
    reads_peer_memory = False
    """Whether it has `reduce_rms_norm`."""
    fuses_rope = False
    """Whether `linear_rope` is one kernel, where there is no head norm."""

    # Running

    def claim_thread(self) -> None:  # noqa: B027
        """Ties the calling thread to this device for good. Only for threads that the engine owns."""

    def capture(self, step: Step) -> Step:
        """Records the ops that `step` calls, and returns a function that runs them again.

        The result keeps every operand alive. Capturing may also run `step`, so its rows should be padding.
        """
        return step

    def call_torch(self, step: Step) -> None:
        """Runs plain torch code, such as a collective, as part of the step being captured."""
        step()

    def synchronize(self) -> None:  # noqa: B027
        """Waits until queued work has ended."""

    def close(self) -> None:  # noqa: B027
        """Stops threads and releases workspaces."""

    @allocating()
    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocates a long-lived buffer of zeros."""
        return torch.zeros(tuple(shape), dtype=dtype, device=self.device)

    def lazy_zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocates a long-lived buffer of zeros that fills gradually, in many places at once."""
        return self.zeros(shape, dtype)

    # Tiles

    def tile_choices(self, shape: Shape) -> Mapping[str, Sequence[int]]:
        """Returns each tile parameter and the values that it accepts."""
        return {}

    def default_tile(self, shape: Shape, rows: int) -> Tile:
        return {}

    def tile_problem(self, shape: Shape, rows: int, tile: Tile) -> str | None:
        """Returns why this tile cannot run, or None if it can."""
        choices = self.tile_choices(shape)
        if set(tile) != set(choices):
            return f"its parameters are {sorted(tile)}, not {sorted(choices)}"
        wrong = [name for name, value in tile.items() if value not in choices[name]]
        return f"{wrong[0]}={tile[wrong[0]]} is not one of {list(choices[wrong[0]])}" if wrong else None

    def order_parameters(self, shape: Shape) -> Sequence[str]:
        """Returns the tile parameters that set a sum's order, which a deterministic model holds fixed."""
        return ()

    # Layers

    def round(self, matrix: Tensor, form: Quantization, importance: Tensor | None = None) -> Quantized:
        """Rounds floats on this device, as `round_matrix` defines."""
        return round_matrix(matrix, form, self.device, importance)

    @abstractmethod
    def pack(self, shape: LinearShape, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        """Copies a CPU matrix [outputs, or 2 * outputs if gated, inputs]. Floats are rounded to `shape`."""

    def pack_experts(self, shape: ExpertsShape, matrices: Iterable[Tensor | Quantized]) -> Weight:
        """Packs each expert's matrix as `pack` does, and stacks them. It reads one at a time."""
        stacks: list[Tensor | None] = []
        for index, matrix in enumerate(matrices):
            packed = self.pack(shape.expert, matrix)
            parts = packed.data, packed.scale, packed.zeros
            stacks = stacks or [
                None if each is None else self.zeros((shape.experts, *each.shape), each.dtype)
                for each in parts
            ]
            for stack, part in zip(stacks, parts, strict=True):
                if stack is not None and part is not None:
                    stack[index] = part
        data, scale, zeros = stacks
        assert data is not None
        return Weight(shape, data, None, scale, zeros)

    def empty_routing(self, rows: int, experts: int, active: int) -> Routing:
        return Routing(
            self.zeros((rows, active), torch.int32),
            self.zeros((rows, active), torch.float32),
            self.zeros((rows * active,), torch.int32),
            self.zeros((experts + 1,), torch.int32),
        )

    @abstractmethod
    def embed(
        self, table: Weight, tokens: Tensor, out: Tensor, first_token: int = 0, scale: float = 1
    ) -> None:
        """Sets out[r] (fp32) to `scale` times the table's row `tokens[r] - first_token`, or to zeros."""

    @abstractmethod
    def add_rms_norm(
        self,
        parts: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        *,
        first: bool = False,
        post_norm: Tensor | None = None,
    ) -> None:
        """Adds `parts` (fp32 [n, rows, hidden], contiguous) to `residual` (fp32) in order, then normalises.

        With `first`, the residual starts from zero. With `post_norm`, the parts are summed apart, and their
        sum is normalised with that weight before it is added. Both weights are fp32.
        """

    def reduce_rms_norm(
        self,
        peers: PeerBuffers,
        slot: int,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        *,
        first: bool = False,
        post_norm: Tensor | None = None,
    ) -> None:
        """Waits until every rank has reached this op, then does `add_rms_norm` on their parts in `slot`."""
        raise NotImplementedError(f"The {self.numerics.backend} back end cannot read other ranks' memory.")

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, out: Tensor, tile: Tile) -> None:
        """Sets `out` (fp32 or `buffer_type`) to x @ weight.T + bias, or if gated to activation(gate) * up."""

    @abstractmethod
    def route(self, logits: Tensor, layout: BatchLayout, routing: Routing, *, normalise: bool = True) -> None:
        """Chooses the experts with each row's largest logits (fp32 [rows, experts]), the lowest on a tie.

        Their weights are the softmax of the chosen logits, or without `normalise` of all. A row with NaNs
        still chooses distinct experts, and gets NaN weights. The most is MAX_ACTIVE_EXPERTS of MAX_EXPERTS.
        """

    @abstractmethod
    def expert_linear(self, x: Tensor, weight: Weight, routing: Routing, out: Tensor, tile: Tile) -> None:
        """Does `linear` for each choice with its expert's matrix, and reads only the chosen experts.

        `out` has a row for each choice, by its number; the rows of padding are not written. `x` has the
        step's rows if the op is gated, and otherwise a row for each choice.
        """

    @abstractmethod
    def sum_experts(self, products: Tensor, routing: Routing, out: Tensor) -> None:
        """Sets out[r] to the weighted sum of its choices' `products`, best first. Both are fp32.

        Padding gets zeros, whatever its products hold.
        """

    @abstractmethod
    def rope_write(
        self,
        shape: AttentionShape,
        qkv: Tensor,
        layout: BatchLayout,
        rope: Tensor,
        cache: LayerCache,
        norm: HeadNorm | None = None,
    ) -> None:
        """Rotates the queries of qkv [rows, (heads + 2 * kv_heads) * head_dim] in place, and writes each
        row's rotated keys and its values to its slot.

        `rope` is fp32 [positions, head_dim]: cosines, then sines. Element i pairs with i + head_dim / 2.
        """

    def linear_rope(
        self,
        x: Tensor,
        weight: Weight,
        qkv: Tensor,
        tile: Tile,
        shape: AttentionShape,
        layout: BatchLayout,
        rope: Tensor,
        cache: LayerCache,
        norm: HeadNorm | None = None,
    ) -> None:
        """Does `linear` into `qkv`, then `rope_write`. The keys left in `qkv` may be rotated too."""
        self.linear(x, weight, qkv, tile)
        self.rope_write(shape, qkv, layout, rope, cache, norm)

    @abstractmethod
    def attention(
        self,
        shape: AttentionShape,
        queries: Tensor,
        layout: BatchLayout,
        cache: LayerCache,
        out: Tensor,
        tile: Tile,
    ) -> None:
        """Computes causal grouped-query attention. `queries` and `out` are [rows, heads * head_dim].

        The bits do not depend on whether a key lies in a page or in a scratch slot. Padding gets zeros.
        Under a window, keys before the window of a request's earliest row are not read.
        """

    @abstractmethod
    def copy_slots(self, storage: Tensor, history: Tensor, sources: Tensor, destinations: Tensor) -> None:
        """Copies slot `sources[i]` to `destinations[i]` (int32), in `history` and every plane of `storage`.

        `storage` is [planes, slots, head_dim], contiguous, of the KV type. A negative source is padding. No
        destination is a source, or is repeated.
        """

    # Sampling. A row at position p chooses the token for position p + 1. Logits and scores are fp32
    # [rows, vocabulary]; `settings` is int32 [requests, SETTINGS_WIDTH]. Temperature 0 means greedy.

    @abstractmethod
    def record_tokens(self, tokens: Tensor, layout: BatchLayout, history: Tensor) -> None:
        """Writes each row's token to its slot of `history` (int32 [slots]), which penalties read."""

    @abstractmethod
    def constrain(self, logits: Tensor, table: Tensor, words: Tensor, out: Tensor) -> None:
        """Writes logits plus each row's biases, and -inf where its mask forbids. The rest keep their bits.

        `out` is not `logits`. `table` (int32 [rows, 3], contiguous) gives the offset in `words` (int32) of
        each row's mask or NO_MASK, the offset of its biases, and their count, up to MAX_BIASES. Rows may
        share offsets. A mask allows token t if bit t % 32 of its word t // 32 is set. Biases are distinct
        token ids in rising order, followed by the fp32 bits of as many finite values.
        """

    @abstractmethod
    def process_logits(
        self, logits: Tensor, layout: BatchLayout, settings: Tensor, history: Tensor, scores: Tensor
    ) -> None:
        """Writes scores: logits after bans, penalties, temperature, min-p, top-k, top-p. Dropped is -inf.

        `scores` may be `logits`, which may hold -inf.
        """

    @abstractmethod
    def damp_top(
        self, scores: Tensor, layout: BatchLayout, settings: Tensor, top: int, factor: float
    ) -> None:
        """Multiplies the `top` largest probabilities of sampled rows by `factor`: Saguaro sampling."""

    @abstractmethod
    def softmax(self, scores: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def reject(
        self, scores: Tensor, layout: BatchLayout, settings: Tensor, drafted: Tensor, q: Tensor
    ) -> None:
        """Applies the rejection rule to sampled rows with `drafted[r] >= 0`, a token drawn from `q[r]`.

        Rewrites the row so that `sample` gives the drafted token if it is accepted, and otherwise a draw
        from the residual. `q` may have fewer columns than `scores`: the rest are zero. A NaN in `q`
        refuses the token and takes nothing from the residual, so a broken draft changes no distribution.
        """

    @abstractmethod
    def sample(
        self, scores: Tensor, layout: BatchLayout, settings: Tensor, tokens: Tensor, *, private: bool = False
    ) -> None:
        """Adds Gumbel noise to sampled rows in place, then writes each row's argmax (the lowest on a tie).

        Both models share the noise unless it is `private`, which draws from a stream of its own for each
        value of `layout.positions[r]`.
        """

    @abstractmethod
    def mark_nonfinite(self, logits: Tensor, tokens: Tensor) -> None:
        """Sets tokens[r] to NO_TOKEN where row r holds a NaN or an infinity."""

    @abstractmethod
    def top_tokens(self, scores: Tensor, layout: BatchLayout, tokens: Tensor, logprobs: Tensor) -> None:
        """Writes each row's best tokens, best first (the lowest on a tie), and their log-softmax.

        `tokens` and `logprobs` (fp32) are [rows, count], contiguous, with count up to MAX_TOP_TOKENS. The
        bits do not depend on count. A place with no finite candidate gets token 0 and -inf. A row with NaNs
        still gets tokens inside the vocabulary. Padding may be left unwritten.
        """

    @abstractmethod
    def fork(
        self,
        scores: Tensor,
        layout: BatchLayout,
        tokens: Tensor,
        counts: Tensor | None,
        sharpness: float,
        guesses: Tensor,
        positions: Tensor,
    ) -> None:
        """Guesses each request's likely outcomes: `budget` bonus tokens and the positions they would take.

        A request's rows read `tokens` = [last token, K drafted], and are all padding or all real. Row k
        offers every token but the one drafted after it. With `counts` (int32 [K + 1], summing to the
        budget), row k gives its `counts[k]` best. Without, the outcomes are the best by P(reach k) *
        P(token), under softmax(sharpness * scores). `guesses` and `positions` are int32 [requests * budget],
        in any order within a request; a place with no finite candidate gets position -1. The layout may not
        be packed.
        """
