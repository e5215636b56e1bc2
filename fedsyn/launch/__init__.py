"""Starting a simulated run: in this process, on Ray, or on the ranks of torchrun."""
