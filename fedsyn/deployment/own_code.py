"""Flower's `flwr-clientapp`, made to run the installed ClientApp and none of the submitted code."""

from importlib import import_module
from typing import Any

from flwr.supernode.cli import flwr_clientapp

from fedsyn.launch.staging import CLIENT_APP

if __name__ == "__main__":
    runtime: Any = import_module("flwr.supernode.runtime.run_clientapp")
    assert runtime.get_load_client_app_fn, "Flower has moved what this replaces"
    runtime.get_load_client_app_fn = lambda **_: lambda *bundle: import_module(CLIENT_APP).app
    flwr_clientapp()
