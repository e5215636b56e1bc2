"""The Flower ClientApp: one handler per request that a strategy can make."""

from flwr.clientapp import ClientApp

from fedsyn.federation.messages import Payload
from fedsyn.federation.site import Site, handler
from fedsyn.training.objectives import Distillation

app = ClientApp()


@app.train()
@handler
def train(site: Site, request: Payload) -> Payload:
    site.train(request.values["keep_optimizer"])
    return Payload({"epsilon": site.ledger.epsilon()} if site.privacy else {})


@app.query("score")
@handler
def score(site: Site, request: Payload) -> Payload:
    tokens = site.classifier.tokenize(request.values["texts"])
    return Payload(tensors={"logits": site.classifier.logits(tokens)})


@app.train("distil")
@handler
def distil(site: Site, request: Payload) -> None:
    objective = Distillation(**request.tensors, temperature=request.values["temperature"])
    site.distil(request.values["texts"], objective, request.values["passes"])


@app.evaluate()
@handler
def evaluate(site: Site, request: Payload) -> Payload:
    return Payload(site.evaluate())


@app.query("export")
@handler
def export(site: Site, request: Payload) -> None:
    site.export(request.values["as_global"])
