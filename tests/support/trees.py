"""Runs a packed step of token trees, and the same paths one at a time in pages, on any back end."""

import random
from itertools import accumulate

import torch

from ssd_kernels.operands import TORCH_TYPES, BatchLayout, LayerCache, Packing, Scratch
from ssd_kernels.settings import pack_settings
from ssd_kernels.tiles import LinearShape

PAGE, PAGES, DEPTH, VOCABULARY = 8, 9, 4, 12
# A request is its first row's position, how many of its first rows lie in pages, and each row's parent.
TREES = [
    (61, 2, [-1, 0, 1, 1, 2, 0, 4, 6]),  # crosses a page and a block of keys, and fills the table's width
    (5, 0, []),
    (0, 0, [-1, 0, 0]),  # nothing of it is in pages
    (29, 5, [-1, 0, 1, 2, 3, 0]),  # the trunk goes on a block further than the branch
]
CHAINS = [(15, 3, [-1, 0, 1]), (0, 0, []), (70, 1, [-1]), (30, 5, [-1, 0, 1, 2, 3]), (9, 0, [])]


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def path_to(parents, node):
    return [] if node < 0 else [*path_to(parents, parents[node]), node]


class Forest:
    """Requests with a prefix in pages. Every other slot holds NaN, and stale table entries point at one."""

    def __init__(self, backend, shape, requests, tile=None, place=lambda tensor: tensor):
        self._backend, self._shape, self._requests, self._place = backend, shape, requests, place
        self._tile = tile or backend.default_tile(shape, 1)
        self._chance = random.Random(0)
        torch.manual_seed(0)
        self.nodes = [(n, node) for n, (_, _, parents) in enumerate(requests) for node in range(len(parents))]
        self._tables = 1 + torch.randperm(len(requests) * PAGES, dtype=torch.int32).view(-1, PAGES)
        paged = (1 + self._tables.numel()) * PAGE
        slots = self._chance.sample(range(paged, paged + 50), len(self.nodes))
        self._scratch_slots = dict(zip(self.nodes, slots, strict=True))
        kv = TORCH_TYPES[backend.numerics.kv]
        self._pools = torch.full((2, shape.kv_heads, paged + 50, shape.head_dim), torch.nan, dtype=kv)
        for table, (first, _, _) in zip(self._tables, requests, strict=True):
            prefix = table[torch.arange(first) // PAGE] * PAGE + torch.arange(first) % PAGE
            self._pools[:, :, prefix] = torch.randn(2, shape.kv_heads, first, shape.head_dim).to(kv)
        self._history = torch.randint(VOCABULARY, (paged + 50,), dtype=torch.int32)
        product = LinearShape(32, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, "fp32")
        self._weight = backend.pack(product, torch.randn(product.outputs, 32) / 6)
        self._rope = torch.randn(PAGES * PAGE, shape.head_dim)
        self._inputs = {node: torch.randn(32) for node in [None, *self.nodes]}
        settings = b"".join(
            pack_settings(temperature=1 + n, min_p=n / 50, frequency=0.3, repetition=1.2, seed=n)
            for n in range(len(requests))
        )
        self._settings = torch.frombuffer(bytearray(settings), dtype=torch.int32).view(len(requests), -1)

    def packed(self):
        """Returns each node's results from one step, with each request's rows shuffled among padding."""
        groups = [[node for node in self.nodes if node[0] == n] for n in range(len(self._requests))]
        groups = [self._chance.sample([*rows, None], len(rows) + 1) if rows else [] for rows in groups]
        rows, place = [row for group in groups for row in group], self._place
        positions, forks, tables = zip(*map(self._address, rows), strict=True)
        has_branches = any(trunk < len(parents) for _, trunk, parents in self._requests)
        scratch = Scratch(place(int32(forks)), place(int32(tables))) if has_branches else None
        requests = int32([n for n, group in enumerate(groups) for _ in group])
        packing = Packing(place(requests), place(int32([0, *accumulate(map(len, groups))])))
        width, positions = max(map(len, groups)) + 3, place(int32(positions))
        layout = BatchLayout(width, positions, place(self._tables), PAGE, 0, scratch, packing)
        return self._step(rows, layout, self._settings)

    def in_pages(self):
        """Returns each node's results from a plain step over a path from the root to a leaf."""
        results = {}
        for n, leaf in self.nodes:
            first, _, parents = self._requests[n]
            if leaf not in parents:
                path = [(n, node) for node in path_to(parents, leaf)]
                layout = BatchLayout(len(path), first + int32(range(len(path))), self._tables[n, None], PAGE)
                results |= self._step(path, layout, self._settings[n, None])
        return results

    def _address(self, row):
        """Returns the row's position, fork and scratch slots."""
        if row is None:
            return -1, -3, [0] * DEPTH
        n, node = row
        first, trunk, parents = self._requests[n]
        path = path_to(parents, node)
        slots = [self._scratch_slots[n, each] for each in path if each >= trunk]
        return first + len(path) - 1, first + len(path) - len(slots), slots + [0] * (DEPTH - len(slots))

    def _step(self, rows, layout, settings):
        ops, shape, place = self._backend, self._shape, self._place
        cache, history = LayerCache(*map(place, self._pools.clone())), place(self._history.clone())
        x, columns = torch.stack([self._inputs[row] for row in rows]), shape.heads * shape.head_dim
        qkv, out = torch.empty(len(rows), self._weight.shape.outputs), place(torch.empty(len(rows), columns))
        tile = ops.default_tile(self._weight.shape, 1)
        ops.linear_rope(x, self._weight, qkv, tile, shape, layout, self._rope, cache)
        ops.attention(shape, qkv[:, :columns], layout, cache, out, self._tile)
        tokens, scores = x[:, :VOCABULARY].argmax(1).int(), torch.empty(len(rows), VOCABULARY)
        ops.record_tokens(tokens, layout, history)
        ops.process_logits(x[:, :VOCABULARY], layout, settings, history, scores)
        ops.sample(scores, layout, settings, tokens)
        assert out.isfinite().all()
        return {row: torch.cat([out[r], scores[r]]).tolist() for r, row in enumerate(rows) if row}
