"""The server's side of a run: what a strategy calls, and how that reaches the clients."""
