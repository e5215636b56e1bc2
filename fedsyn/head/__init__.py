"""A linear head on frozen sentence embeddings, fitted from sums over the clients."""
