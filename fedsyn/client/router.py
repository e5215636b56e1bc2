"""Routes each Flower message to the function that answers it at a client.

A site starts a process per message, so PyTorch is imported only for the messages that need it.
"""

import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedsyn.client.site import Site, is_site
from fedsyn.client.site_log import log
from fedsyn.protocol.messages import DECLINED, Payload, Reply, RequestBatch, RequestHeader
from fedsyn.utils.errors import Declined, ForServer, InputError, RunError, cause_of
from fedsyn.utils.importing import heavy_imports

if TYPE_CHECKING:
    from fedsyn.client.handler import RequestHandler

RequestFunction = Callable[["RequestHandler", Payload], Payload | None]
ControlHandler = Callable[[Site, RequestHeader, Payload], Payload]


class Router:
    def __init__(self, app: ClientApp) -> None:
        self._app = app
        self._steps: dict[str, RequestFunction] = {}
        self._control_handlers: dict[str, ControlHandler] = {}
        self._register("query.mask")

    def on(self, kind: str) -> Callable[[RequestFunction], RequestFunction]:
        """Register a function for that message type. A failure becomes a reply naming its cause."""
        self._register(kind)
        return partial(self._steps.setdefault, kind)

    def at_sites(self, kind: str, control_handler: ControlHandler) -> None:
        """Register a handler for a message type that only the sites of a deployment receive."""
        self._register(kind)
        self._control_handlers[kind] = control_handler

    def _register(self, kind: str) -> None:
        category, _, action = kind.partition(".")
        getattr(self._app, category)(action or "default")(self._handle)

    def _handle(self, message: Message, context: Context) -> Message:
        site, batch, at_site = None, None, is_site(context.node_config)
        try:
            site = Site.of(context.node_config) if at_site else None
            batch = RequestBatch.read(message.content)
            content = self._answer(batch, site, message, context).content()
            if site:
                site.record(batch, content)
            return Message(content, reply_to=message)
        except Exception as error:
            reason = report_failure(error, private=False, at_site=at_site)
            if at_site:
                reason = f"Site {context.node_config.get('id', 'without an id')}: {reason}"
            if site:
                site.record_refusal(batch, reason, error)
            failed = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
            code = DECLINED if isinstance(error, Declined) else failed
            return Message(Error(code, reason), reply_to=message)

    def _answer(
        self, batch: RequestBatch, site: Site | None, message: Message, context: Context
    ) -> Reply:
        if site:
            site.admit(batch)
        if control_handler := self._control_handlers.get(batch.header.kind):
            if site is None:
                raise InputError("It has no site settings. Start it with `fedsyn site start`.")
            return Reply(control_handler(site, batch.header, batch.requests[-1].body.decode()))
        if batch.masking:
            from fedsyn.protocol.masking import take_part

            return take_part(message, context, batch.masking, partial(self._work, batch, site))
        return self._work(batch, site)

    def _work(self, batch: RequestBatch, site: Site | None) -> Reply:
        with heavy_imports():
            from fedsyn.client.handler import RequestHandler

        if not all(request.header.key for request in batch.requests):
            raise RunError("The request has no key.")
        worker = site.worker(batch) if site else None
        handlers = [RequestHandler(request.header, worker) for request in batch.requests]
        config = handlers[0].worker.config
        try:
            with handlers[0].at_work():
                for handler, request in zip(handlers, batch.requests, strict=True):
                    step = self._steps[handler.header.kind]
                    answer = step(handler, handler.read(request.body)) or Payload()
                usage = handlers[0].usage(any(handler.used_up for handler in handlers))
        except Exception as error:
            if site or not config.dp_guarantee:
                raise
            raise RunError(report_failure(error, private=True)) from None
        if answer.tensors and config.federation.secure_aggregation and not batch.masking:
            raise Declined("The run aggregates securely, so it sends nothing unmasked.")
        return Reply(answer, usage)


def report_failure(error: Exception, private: bool, at_site: bool = False) -> str:
    """Log an error, and return what the server may see. A library's message may quote a row."""
    if at_site:  # a site's log never leaves it
        if isinstance(error, ForServer):
            log(f"Declined a request of the server. {error}")
            return error.words
        traceback.print_exception(error)
        return f"{type(error).__name__}, whose message is in the site's own log."
    if isinstance(error, InputError | RunError):
        return str(error)
    if private:
        traceback.print_tb(error.__traceback__)
        return f"{type(error).__name__}, whose message is withheld since the run is private."
    traceback.print_exception(error)
    return cause_of(error)
