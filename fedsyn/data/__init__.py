"""Tasks, file readers and partitions."""
