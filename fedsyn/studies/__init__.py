"""Many runs in one command: batches, comparisons and sweeps."""
