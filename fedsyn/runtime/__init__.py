"""Where computation runs: devices, threads, process groups and Ray clusters."""
