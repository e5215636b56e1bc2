"""The Flower ClientApp: one handler per request that a strategy can make.

Imports wait inside the handlers, since a site that runs submitted code starts a process for every
message.
"""

from typing import TYPE_CHECKING

from flwr.clientapp import ClientApp

from fedsyn.client.router import Router
from fedsyn.client.site import Site
from fedsyn.protocol.messages import Payload

if TYPE_CHECKING:
    from fedsyn.client.handler import RequestHandler

app = ClientApp()
router = Router(app)
router.at_sites("query.greet", Site.greet)
router.at_sites("query.join", Site.join)
router.at_sites("query.finish", Site.finish)


@router.on("train")
def train(handler: "RequestHandler", request: Payload) -> Payload | None:
    from fedsyn.client.custom_training import train_with

    if "custom" in request.values:
        return train_with(handler, request)
    if "proximal" in request.values:
        return Payload(tensors=handler.train_from(request.tensors, request.values["proximal"]))
    borrowed = request.values.get("borrowed", ())
    handler.train(request.values["keep_optimizer"], borrowed, request.tensors)
    return None


@router.on("train.load")
def load(handler: "RequestHandler", request: Payload) -> None:
    from fedsyn.client.earlier_model import load_earlier_model

    if "earlier" in request.values:
        load_earlier_model(handler)
    else:
        handler.load(request.tensors)


@router.on("query.score")
def score(handler: "RequestHandler", request: Payload) -> Payload:
    from fedsyn.training.objectives import agreement

    logits = handler.score(request.values["texts"], request.values.get("centred", False))
    # The server cannot work this out from a secure sum of logits.
    more = {"agreement": agreement(logits)} if request.values.get("agreement") else {}
    return Payload(tensors={"logits": logits, **more})


@router.on("train.distil")
def distil(handler: "RequestHandler", request: Payload) -> None:
    from fedsyn.client.holder import update_with
    from fedsyn.training.objectives import decode_loss

    if "step" in request.values:
        update_with(handler, request)
    else:
        objective = decode_loss(request.values["lesson"], request.tensors, handler.worker.problem)
        handler.distil(request.values["texts"], objective, request.values["passes"])


@router.on("query.step")
def step(handler: "RequestHandler", request: Payload) -> Payload:
    from fedsyn.client.holder import run_step
    from fedsyn.head.steps import STEPS

    return handler.once(lambda: run_step(handler, request, STEPS))


@router.on("query.alone")
def alone(handler: "RequestHandler", request: Payload) -> Payload:
    from fedsyn.client.local_baseline import score_alone

    return Payload({"score": score_alone(handler, request.values["rounds"])})


@router.on("evaluate")
def evaluate(handler: "RequestHandler", request: Payload) -> Payload:
    return Payload(handler.evaluate())


@router.on("query.held_out")
def held_out(handler: "RequestHandler", request: Payload) -> Payload:
    from fedsyn.client.held_out import in_simulation

    return in_simulation(handler, request)


@router.on("query.export")
def export(handler: "RequestHandler", request: Payload) -> None:
    handler.export(request.values["as_global"])
