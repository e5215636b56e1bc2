"""The Flower ClientApp: one handler per request that a strategy can make.

Imports wait inside the handlers, since a site starts a process for every message.
"""

from typing import TYPE_CHECKING

from flwr.clientapp import ClientApp

from fedsyn.client.router import Router
from fedsyn.client.site import Node
from fedsyn.protocol.messages import Payload

if TYPE_CHECKING:
    from fedsyn.client.handler import Site

app = ClientApp()
router = Router(app)
router.at_sites("query.greet", Node.greet)
router.at_sites("query.join", Node.join)
router.at_sites("query.finish", Node.finish)


@router.on("train")
def train(site: "Site", request: Payload) -> Payload | None:
    if "proximal" in request.values:
        return Payload(tensors=site.train_from(request.tensors, request.values["proximal"]))
    borrowed = request.values.get("borrowed", ())
    site.train(request.values["keep_optimizer"], borrowed, request.tensors)
    return None


@router.on("train.load")
def load(site: "Site", request: Payload) -> None:
    site.load(request.tensors)


@router.on("query.score")
def score(site: "Site", request: Payload) -> Payload:
    from fedsyn.training.objectives import agreement

    logits = site.score(request.values["texts"], request.values.get("centred", False))
    # The server cannot work this out from a secure sum of logits.
    more = {"agreement": agreement(logits)} if request.values.get("agreement") else {}
    return Payload(tensors={"logits": logits, **more})


@router.on("train.distil")
def distil(site: "Site", request: Payload) -> None:
    from fedsyn.training.objectives import decode_lesson

    if "lesson" not in request.values:
        from fedsyn.client.student import Student

        site.distil_by(Student.of(site, request).learn)
        return
    objective = decode_lesson(request.values["lesson"], request.tensors)
    site.distil(request.values["texts"], objective, request.values["passes"])


@router.on("query.step")
def step(site: "Site", request: Payload) -> Payload:
    from fedsyn.client.holder import run_step
    from fedsyn.head.steps import STEPS

    return site.once(lambda: run_step(site, request, STEPS))


@router.on("query.alone")
def alone(site: "Site", request: Payload) -> Payload:
    from fedsyn.client.local_baseline import accuracy_alone

    return Payload({"accuracy": accuracy_alone(site, request.values["rounds"])})


@router.on("evaluate")
def evaluate(site: "Site", request: Payload) -> Payload:
    return Payload(site.evaluate())


@router.on("query.export")
def export(site: "Site", request: Payload) -> None:
    site.export(request.values["as_global"])
