import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsyn import InputError
from fedsyn.config.schema import PartitionConfig
from fedsyn.data.partition import partition

TWO_CLASSES = np.repeat([0, 1], 1000)


@given(
    labels=st.lists(st.integers(0, 3), min_size=12, max_size=200).map(np.array),
    clients=st.integers(1, 12),
    kind=st.sampled_from(["iid", "dirichlet", "quantity"]),
    alpha=st.sampled_from([1e-6, 0.1, 1.0, 1e6]),
    seed=st.integers(0, 1000),
)
def test_every_row_goes_to_exactly_one_client(labels, clients, kind, alpha, seed):
    parts = partition(labels, clients, PartitionConfig(kind=kind, alpha=alpha), seed)
    assert len(parts) == clients
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))


@pytest.mark.parametrize("alpha", [0.1, 1.0, 100.0])
def test_proportions_of_a_class_have_the_dirichlets_variance(alpha):
    shares = [
        (TWO_CLASSES[rows] == 0).sum() / 1000
        for seed in range(400)
        for rows in partition(TWO_CLASSES, 10, PartitionConfig(alpha=alpha), seed)
    ]
    assert np.var(shares) == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.08)


def test_iid_clients_get_equal_and_mixed_parts_of_a_sorted_file():
    parts = partition(TWO_CLASSES, 7, PartitionConfig(kind="iid"), seed=0)
    assert {len(rows) for rows in parts} == {285, 286}
    assert all(0.4 < TWO_CLASSES[rows].mean() < 0.6 for rows in parts)


def test_quantity_skew_has_the_dirichlets_sizes_and_leaves_the_labels_mixed():
    config = PartitionConfig(kind="quantity", alpha=1.0)
    parts = [rows for seed in range(400) for rows in partition(TWO_CLASSES, 10, config, seed)]
    assert np.var([len(rows) / 2000 for rows in parts]) == pytest.approx(0.1 * 0.9 / 11, rel=0.08)
    assert all(0.35 < TWO_CLASSES[rows].mean() < 0.65 for rows in parts if len(rows) > 300)


def test_more_clients_than_rows_is_refused():
    with pytest.raises(InputError, match="only 2 training rows"):
        partition(np.array([0, 1]), 3, PartitionConfig(), seed=0)
