"""A loopback server that injects faults, in front of a real one or on its own."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

HANG_UP = object()


@contextmanager
def faulty_server(fault, upstream=None):
    """Yield its URL. `fault(path, body)` may edit the body, and returns (status, answer) with
    any headers as a third item, HANG_UP, or None to pass the request on."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.loads(sent) if sent else None
            outcome = fault(self.path, body)
            if outcome is HANG_UP:
                return
            if outcome is None:
                key = {k: v for k, v in self.headers.items() if k.lower() == "authorization"}
                url = upstream + self.path
                real = httpx.request(self.command, url, json=body, headers=key, timeout=None)
                status, content = real.status_code, real.content
            else:
                status, content = outcome[0], json.dumps(outcome[1]).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                headers = outcome[2] if outcome and len(outcome) > 2 else {}
                for name, value in {"Content-Length": str(len(content)), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
