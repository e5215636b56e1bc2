"""A linear head on frozen sentence embeddings, solved for from sums over the clients."""
