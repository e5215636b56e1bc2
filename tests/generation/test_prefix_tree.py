import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsyn.generation.prefix_tree import MAX_NODES, PrefixTree, build_trees

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12)


@given(sequences)
def test_a_tree_has_one_node_per_distinct_prefix(sequences):
    tree = PrefixTree.of(sequences)
    prefixes = {tuple(s[:length]) for s in sequences for length in range(1, len(s) + 1)}
    assert len(tree.tokens) == len(prefixes)
    assert [[tree.tokens[node] for node in path] for path in tree.paths] == sequences


def test_many_sequences_are_split_into_bounded_trees():
    sequences = [[7] * 20 + [row % 90] * 30 for row in range(200)]
    trees = build_trees(sequences, torch.device("cpu"))
    assert sorted(row for rows, _ in trees for row in rows) == list(range(200))
    assert len(trees) > 1
    assert all(len(tree.tokens) <= MAX_NODES for _, tree in trees)
