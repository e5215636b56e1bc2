"""A client's side of a message: from Flower's ClientApp to a step, and back.

A site starts a process per message, so PyTorch is imported only by those that need it.
"""

import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedsyn.client.site import Node, is_site
from fedsyn.protocol.messages import DECLINED, Address, Parcel, Payload, Reply
from fedsyn.utils.errors import Declined, ForServer, InputError, RunError, cause_of
from fedsyn.utils.importing import heavy_imports

if TYPE_CHECKING:
    from fedsyn.client.handler import Site

Step = Callable[["Site", Payload], Payload | None]
Formality = Callable[[Node, Address, Payload], Payload]


class Router:
    def __init__(self, app: ClientApp) -> None:
        self._app = app
        self._steps: dict[str, Step] = {}
        self._formalities: dict[str, Formality] = {}
        self._register("query.mask")

    def on(self, kind: str) -> Callable[[Step], Step]:
        """Have a step answer that message type. A failure becomes a reply naming its cause."""
        self._register(kind)
        return partial(self._steps.setdefault, kind)

    def at_sites(self, kind: str, formality: Formality) -> None:
        """The same, for what only a site of a deployment is asked."""
        self._register(kind)
        self._formalities[kind] = formality

    def _register(self, kind: str) -> None:
        category, _, action = kind.partition(".")
        getattr(self._app, category)(action or "default")(self._handle)

    def _handle(self, message: Message, context: Context) -> Message:
        node, parcel, at_site = None, None, is_site(context.node_config)
        try:
            node = Node.of(context.node_config) if at_site else None
            parcel = Parcel.read(message.content)
            content = self._answer(parcel, node, message, context).content()
            if node:
                node.record(parcel, content)
            return Message(content, reply_to=message)
        except Exception as error:
            reason = report_failure(error, private=False, at_site=at_site)
            if at_site:
                reason = f"Site {context.node_config.get('id', 'without an id')}: {reason}"
            if node:
                node.record_refusal(parcel, reason)
            failed = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
            code = DECLINED if isinstance(error, Declined) else failed
            return Message(Error(code, reason), reply_to=message)

    def _answer(
        self, parcel: Parcel, node: Node | None, message: Message, context: Context
    ) -> Reply:
        if node:
            node.admit(parcel)
        if formality := self._formalities.get(parcel.address.kind):
            if node is None:
                raise InputError("It has no site settings. Start it with `fedsyn site start`.")
            return Reply(formality(node, parcel.address, parcel.requests[-1].body.decode()))
        if parcel.masking:
            from fedsyn.protocol.masking import take_part

            return take_part(message, context, parcel.masking, partial(self._work, parcel, node))
        return self._work(parcel, node)

    def _work(self, parcel: Parcel, node: Node | None) -> Reply:
        with heavy_imports():
            from fedsyn.client.handler import Site

        if not all(request.address.key for request in parcel.requests):
            raise RunError("The request has no key.")
        worker = node.worker(parcel.address) if node else None
        sites = [Site(request.address, worker) for request in parcel.requests]
        config = sites[0].worker.config
        try:
            with sites[0].at_work():
                for site, request in zip(sites, parcel.requests, strict=True):
                    answer = (
                        self._steps[site.address.kind](site, request.body.decode()) or Payload()
                    )
                usage = sites[0].usage(any(site.used_up for site in sites))
        except Exception as error:
            if node or not config.guarantee:
                raise
            raise RunError(report_failure(error, private=True)) from None
        if answer.tensors and config.federation.secure_aggregation and not parcel.masking:
            raise Declined("The run aggregates securely, so it sends nothing unmasked.")
        return Reply(answer, usage)


def report_failure(error: Exception, private: bool, at_site: bool = False) -> str:
    """Log an error, and say what to tell the server: a library's message may quote a row."""
    if at_site:  # its log stays with it
        traceback.print_exception(error)
        withheld = f"{type(error).__name__}, whose message is in the site's own log."
        return error.words if isinstance(error, ForServer) else withheld
    if isinstance(error, InputError | RunError):
        return str(error)
    if private:
        traceback.print_tb(error.__traceback__)
        return f"{type(error).__name__}, whose message is withheld since the run is private."
    traceback.print_exception(error)
    return cause_of(error)
