"""The Flower ClientApp: one handler per request that a strategy can make."""

from flwr.clientapp import ClientApp

from fedsyn.federation.holder import run_step
from fedsyn.federation.messages import Payload
from fedsyn.federation.site import Site, handler
from fedsyn.training.objectives import decode_lesson

app = ClientApp()


@app.train()
@handler
def train(site: Site, request: Payload) -> Payload | None:
    if request.tensors:
        return Payload(tensors=site.train_from(request.tensors, request.values["proximal"]))
    site.train(request.values["keep_optimizer"])
    return None


@app.query("score")
@handler
def score(site: Site, request: Payload) -> Payload:
    tokens = site.classifier.tokenize(request.values["texts"])
    return Payload(tensors={"logits": site.classifier.logits(tokens)})


@app.train("distil")
@handler
def distil(site: Site, request: Payload) -> None:
    objective = decode_lesson(request.values["lesson"], request.tensors)
    site.distil(request.values["texts"], objective, request.values["passes"])


@app.query("step")
@handler
def step(site: Site, request: Payload) -> Payload:
    return run_step(site, request)


@app.evaluate()
@handler
def evaluate(site: Site, request: Payload) -> Payload:
    return Payload(site.evaluate())


@app.query("export")
@handler
def export(site: Site, request: Payload) -> None:
    site.export(request.values["as_global"])
