"""Differential privacy: the DP-SGD step, its noise, its accounting and the ledger."""
