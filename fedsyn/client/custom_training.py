"""Running a strategy's `LocalTraining` at a client."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fedsyn.client.handler import RequestHandler
from fedsyn.client.holder import Holder
from fedsyn.protocol.messages import Payload
from fedsyn.strategy import LocalTraining
from fedsyn.training.custom_loss import Batch, CustomLoss
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import RunError


def train_with(handler: RequestHandler, request: Payload) -> Payload:
    kind, is_private = handler.worker.strategy.local_training, bool(handler.worker.config.dp_noise)
    if kind is None:
        raise RunError("Its strategy has no `local_training`. Set that to a LocalTraining class.")
    if handler.process_group.size > 1:
        raise RunError("A strategy's own `local_training` runs on one rank; leave out torchrun.")

    def train(trainer: Trainer) -> Payload | None:
        tensors = handler.load_head(trainer.classifier, request.tensors)
        local = kind(Holder(handler, trainer=trainer), Payload(request.values["custom"], tensors))

        def stateless_loss(batch: Batch) -> Tensor:
            before, losses = _contents(local), local.loss(batch)
            if _contents(local) != before:
                raise RunError(
                    "In a private run, `loss` must store nothing, since that would escape the "
                    "noise. Use `client.feature_sum` or `client.private_sum` in a step."
                )
            return losses

        # Both slow training down, so they are left out unless the strategy overrides them.
        if kind.loss is not LocalTraining.loss:
            trainer.custom_loss = CustomLoss(
                stateless_loss if is_private else local.loss, row_by_row=is_private
            )
        if kind.correct_gradients is not LocalTraining.correct_gradients:
            trainer.correct_gradients = local.correct_gradients
        local.start()
        if handler.may_train():
            handler.fit_own_rows(trainer)
        reply = local.finish() or Payload()
        is_weights = reply.tensors.keys() & trainer.classifier.weights().keys()
        if is_weights and not handler.worker.strategy.spec.sends_weights:
            raise RunError("Its reply holds weights, so its Spec needs sends_weights=True.")
        return reply if request.values["replies"] else None

    reply = handler.update(train, handler.settings, keep_optimizer=False)
    weights = handler.worker.classifier(handler.header.client, None).weights()
    start = {name: own for name, own in request.tensors.items() if name in weights}
    return Payload(reply.values, handler.as_sent(reply.tensors, start))


def _contents(local: LocalTraining) -> list[Any]:
    """Summarise what it holds, so that a change shows. This guards against mistakes alone."""

    def summary(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value._version
        return value.tobytes() if isinstance(value, np.ndarray) else repr(value)

    own = {name: value for name, value in vars(local).items() if name not in ("client", "request")}
    return list(map(summary, tree_leaves([own, vars(local.request), local.client.state])))
