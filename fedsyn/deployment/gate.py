"""Runs Flower's SuperLink behind an allowlist of submitters' addresses.

The SuperLink serves sites and submitters on one port, and does not authenticate submitters. So any
other address may call only the Fleet API, for which Flower demands a registered key.
"""

import os
from ipaddress import ip_address, ip_network
from typing import Any

SUBMITTERS = "FEDSYN_SUBMITTERS"
FOR_SITES = "/v1/fleet/"
OWN_PROCESSES = "127.0.0.1"  # the ServerApp calls the same port
# Each would undo the gate: by letting a header name the caller's address, or with another port.
UNSAFE_VARIABLES = ("FORWARDED_ALLOW_IPS", "FLWR_INTERNAL_")


def is_let_through(scope: dict[str, Any]) -> bool:
    if scope["type"] == "lifespan" or scope["path"].startswith(FOR_SITES):
        return True
    networks = map(ip_network, [OWN_PROCESSES, *os.environ[SUBMITTERS].split()])
    return any(ip_address(scope["client"][0]) in network for network in networks)


def drop_unsafe_variables() -> None:
    for name in [name for name in os.environ if name.startswith(UNSAFE_VARIABLES)]:
        del os.environ[name]


def main() -> None:
    drop_unsafe_variables()

    from fastapi import FastAPI
    from fastapi.responses import PlainTextResponse
    from flwr.superlink.cli import flower_superlink

    from fedsyn.deployment.reconnecting import track_connections

    track_connections()
    serve = FastAPI.__call__
    refusal = PlainTextResponse("This address is not among the server's `submitters`.", 403)

    async def gated(app: FastAPI, scope: Any, receive: Any, send: Any) -> None:
        if is_let_through(scope):
            await serve(app, scope, receive, send)
        else:
            await refusal(scope, receive, send)

    FastAPI.__call__ = gated  # type: ignore[method-assign, assignment]
    flower_superlink()


if __name__ == "__main__":
    main()
