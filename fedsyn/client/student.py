"""A client's last distillation, whose result it keeps only if that beats training alone."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.client.handler import RequestHandler
from fedsyn.client.local_baseline import Rounds, trained_alone
from fedsyn.data.examples import Examples, Text
from fedsyn.models.classifier import Classifier
from fedsyn.models.sentence_classifier import Head
from fedsyn.protocol.messages import Payload
from fedsyn.runtime.arithmetic import to_device
from fedsyn.training.objectives import Imitation, SquaredError
from fedsyn.training.trainer import Trainer
from fedsyn.utils.seeds import random_stream

TEXTS_WORTH = 2  # rows, in a label's estimated recall


@dataclass
class Student:
    handler: RequestHandler
    texts: list[Text]
    teacher: Tensor  # its logits on them
    head: Head | None  # the global model's, with which to label its own rows
    checks: int  # how many of the last texts are for judging a model, and not for learning from
    held_out: float  # the share of its own rows that are
    rounds: Rounds
    was_alone: bool  # whether its model so far has learnt from nobody else

    @classmethod
    def of(cls, handler: RequestHandler, request: Payload) -> "Student":
        head = Head.of(request.tensors) if "output.weight" in request.tensors else None
        return cls(handler, teacher=request.tensors["teacher"], head=head, **request.values)

    def learn(self, trainer: Trainer) -> None:
        """Leave the better model in `trainer`. In a private run no row is read."""
        model, own = trainer.classifier, self.handler.worker.examples(self.handler.header.client)
        size = 0 if self.handler.worker.config.dp_noise else len(own)
        order = random_stream(self.handler.seed, "held out").permutation(size)
        held, kept = map(np.sort, np.split(order, [int(self.held_out * size)]))
        if len(held):  # its model has seen those rows, so a new one starts without them
            trainer = Trainer(
                trained_alone(self.handler, self.rounds, own.take(kept)), trainer.settings
            )
        student, start = trainer.classifier, model.trained()
        before = self._estimate(student, own.take(held))
        self._distil(trainer, own, kept)
        if self._estimate(student, own.take(held)) >= before:
            model.load_trained(student.trained())
        elif self.was_alone or not size:
            model.load_trained(start)
        else:
            model.load_trained(trained_alone(self.handler, self.rounds, own).trained())

    def _distil(self, trainer: Trainer, own: Examples, rows: np.ndarray) -> None:
        count = len(self.texts) - self.checks
        texts, teacher, seed = self.texts[:count], self.teacher[:count], self.handler.seed
        if self.handler.worker.config.server.head != "ridge":
            trainer.fit(trainer.classifier.tokenize(texts), SquaredError(teacher), 1, seed)
            return
        priors = torch.zeros_like(teacher)
        if self.head and len(rows):
            # Real text carries a teacher best. Half of each target is the row's own label.
            taught = self.head(self.handler.head_embeddings()[rows]).softmax(1)
            truth = F.one_hot(torch.from_numpy(own.labels[rows]), taught.shape[1])
            texts = texts + own.take(rows).texts
            teacher = torch.cat([teacher, ((taught + truth) / 2).clamp(min=1e-12).log()])
            # Logit adjustment (Menon et al., 2021). Without it the model would learn that real
            # text has only the labels that this client holds.
            priors = torch.cat([priors, (truth.sum(0) + 0.5).log().expand_as(taught)])
        imitation = Imitation(teacher + priors)

        def objective(logits: Tensor, rows: np.ndarray) -> Tensor:
            return imitation(logits + to_device(priors[rows], logits.device), rows)

        trainer.schedule = lambda done: 1 - done
        epochs = self.handler.settings.distil_epochs or 1
        trainer.fit(trainer.classifier.tokenize(texts), objective, epochs, seed)

    def _estimate(self, model: Classifier, held: Examples) -> float:
        """Its mean recall, since the federation's labels need not be as common as its own.

        Where few held-out rows have a label, agreement with the teacher stands in for them.
        """
        if not self.held_out:
            return 0.0
        start, classes = len(self.texts) - self.checks, self.teacher.shape[1]

        def counts(texts: list[Text], labels: Tensor) -> tuple[Tensor, Tensor]:
            right = model.logits(model.tokenize(texts)).argmax(1) == labels
            return labels[right].bincount(minlength=classes), labels.bincount(minlength=classes)

        agreed, asked = counts(self.texts[start:], self.teacher[start:].argmax(1))
        hits, rows = counts(held.texts, torch.from_numpy(held.labels))
        recall = (hits + TEXTS_WORTH * agreed / asked.clamp(min=1)) / (rows + TEXTS_WORTH)
        return recall.mean().item()
