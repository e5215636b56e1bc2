"""Per-sample gradients of a parameter that is used more than once, such as tied embeddings.

The norm of a sum is not the sum of the norms, so the uses must be joined before it is taken.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsyn.privacy.layers import ROUNDING_MARGIN, Gradients, Lookup, PerSampleGrad, Product


@dataclass(frozen=True)
class TiedEmbedding:
    """A language model's embedding matrix, which is also its output layer."""

    lookup: Lookup
    product: Product

    def squared_norms(self) -> Tensor:
        lookup, product = self.lookup, self.product
        ids = lookup.ids[:, None].expand(-1, product.grad_output.shape[1], -1)
        terms = product.grad_output.gather(2, ids) * (product.inputs @ lookup.grad_output.mT)
        sizes = product.inputs.norm(dim=2) * product.grad_output.norm(dim=2)
        most = lookup.grad_output.norm(dim=2).sum(1) * sizes.sum(1)
        inner = terms.sum((1, 2)) + ROUNDING_MARGIN * most
        return lookup.squared_norms() + product.squared_norms() + 2 * inner

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        self.lookup.add_to(total, weights)
        self.product.add_to(total, weights)


def plus(first: Gradients, second: Gradients, parameter: Tensor) -> Gradients:
    """An embedding matrix is too large to hold once for each example, so it keeps its factors."""
    if isinstance(first, Lookup) and isinstance(second, Lookup):
        ids = torch.cat([first.ids, second.ids], 1)
        return Lookup(ids, torch.cat([first.grad_output, second.grad_output], 1))
    if isinstance(first, Lookup) and isinstance(second, Product):
        return TiedEmbedding(first, second)
    return PerSampleGrad(_values(first, parameter) + _values(second, parameter))


def _values(gradients: Gradients, parameter: Tensor) -> Tensor:
    if isinstance(gradients, TiedEmbedding):
        return _values(gradients.lookup, parameter) + _values(gradients.product, parameter)
    if isinstance(gradients, Product):
        return gradients.grad_output.mT @ gradients.inputs
    if isinstance(gradients, Lookup):
        rows, places = gradients.grad_output, gradients.ids[..., None]
        zeros = rows.new_zeros(len(rows), *parameter.shape)
        return zeros.scatter_add_(1, places.expand_as(rows), rows)
    assert isinstance(gradients, PerSampleGrad)
    return gradients.values
