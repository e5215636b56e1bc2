"""Many token sequences in one forward pass, with every shared prefix computed once.

The sequences are merged into a tree, whose nodes are laid out as a single row. Each node keeps its
own position and attends only to its ancestors, so it gets the values it would have had alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Attention over the row is quadratic: beyond this it costs more than further sharing saves.
MAX_NODES, MAX_NODES_ON_GPU = 256, 512


@dataclass(frozen=True)
class PrefixTree:
    tokens: list[int]  # Each node has a token and a depth.
    depths: list[int]
    paths: list[list[int]]  # A path lists the nodes of one sequence.

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "PrefixTree":
        tree = cls([], [], [])
        children: dict[tuple[int, int], int] = {}
        for sequence in sequences:
            node, path = -1, []
            for depth, token in enumerate(sequence):
                node = children.setdefault((node, token), len(tree.tokens))
                if node == len(tree.tokens):
                    tree.tokens.append(token)
                    tree.depths.append(depth)
                path.append(node)
            tree.paths.append(path)
        return tree

    def inputs(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        visible = torch.eye(len(self.tokens), dtype=torch.bool)
        for path in map(torch.tensor, self.paths):
            visible[path[:, None], path] = True
        return {
            "input_ids": torch.tensor([self.tokens], device=device),
            "position_ids": torch.tensor([self.depths], device=device),
            # An ancestor always stands before its descendants.
            "attention_mask": additive_mask(visible.tril()[None, None].to(device), dtype),
        }


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)


def build_trees(
    sequences: Sequence[list[int]], device: torch.device
) -> list[tuple[list[int], PrefixTree]]:
    """Split the sequences into trees of bounded size. Return each tree with its rows.

    Only a tree's first node escapes quantization, and only if others follow it. So a tree has one
    root, and a sequence of one token shares its tree with no longer one.
    """
    groups: list[list[int]] = []
    previous: list[int] = []
    nodes, most = 0, MAX_NODES if device.type == "cpu" else MAX_NODES_ON_GPU
    for row in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[row]
        new_nodes = len(sequence) - _shared_length(previous, sequence)
        is_apart = new_nodes == len(sequence) or len(previous) == 1
        is_full = nodes + new_nodes > max(most, 2 * len(sequence))
        if not groups or (new_nodes and (is_apart or is_full)):
            groups.append([])
            nodes, new_nodes = 0, len(sequence)
        groups[-1].append(row)
        nodes += new_nodes
        previous = sequence
    return [(rows, PrefixTree.of([sequences[row] for row in rows])) for rows in groups]


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
