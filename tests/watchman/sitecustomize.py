"""Loaded by every Python process of a test run: records, and stops, traffic beyond loopback."""

import os
import sys

LOOPBACK = {None, "", "localhost", "127.0.0.1", "::1"}


def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with open(os.environ.get("WATCHMAN_LOG", os.devnull), "a") as log:  # noqa: PTH123
        log.write(f"{host}\n")
    if host not in LOOPBACK:
        raise OSError(f"{host} is beyond loopback")


sys.addaudithook(watch)
watch("socket.gethostbyname", ["localhost"])  # shows that it was loaded
