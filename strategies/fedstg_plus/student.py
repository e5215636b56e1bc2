"""A client's last distillation, whose result it keeps only if that beats training alone.

On banking77's validation rows, one client scored 0.386 alone, 0.397 with 261 generated texts, and
0.426 with 3,000 splices too. Words of the labels' names in the splices gave 0.572, and logit
adjustment then 0.613. Words from exact per-label counts gave 0.536 instead, and strings of those
words alone 0.462 (0.471 from noisy counts), so no counts are released.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsyn import (
    Classifier,
    Examples,
    Head,
    Holder,
    Imitation,
    Payload,
    Problem,
    SquaredError,
    Text,
    Trainer,
    random_stream,
    to_device,
)

TEXTS_WORTH = 2  # so many held-out rows, in the estimate of a label's recall


def distil_and_choose(client: Holder, request: Payload) -> Payload:
    head = Head.of(request.tensors) if "output.weight" in request.tensors else None
    student = Student(client, teacher=request.tensors["teacher"], head=head, **request.values)
    (student.learn_privately if client.config.dp_noise else student.learn)()
    return Payload()


def loss_towards(teacher: Tensor, problem: Problem) -> SquaredError | Imitation:
    """A squared error would spend most of its effort on the many labels that a text lacks."""
    kind = SquaredError if problem.name == "single-label" else Imitation
    return kind(teacher, problem=problem)


@dataclass
class Student:
    client: Holder
    texts: list[Text]
    teacher: Tensor  # the teacher's logits on those texts
    head: Head | None  # the global model's head, which labels the client's own rows
    checks: int  # so many of the last texts judge a model, and are not learnt from
    held_out: float  # likewise this fraction of its own rows
    rounds: dict[str, list[int]]  # those that each client was sampled in, by its id
    was_alone: bool  # whether its model so far has learnt from nobody else

    def learn(self) -> None:
        client, trainer, own = self.client, self.client.trainer, self.client.rows
        model, rounds = trainer.classifier, self.rounds[str(client.id)]
        order = random_stream(client.seed, "held out").permutation(len(own))
        held, kept = map(np.sort, np.split(order, [int(self.held_out * len(own))]))
        if len(held):  # its model has seen those rows, so a new one starts without them
            trainer = Trainer(client.trained_alone(rounds, own.take(kept)), trainer.settings)
        student, start = trainer.classifier, model.trained()
        before = self._estimate(student, own.take(held))
        self._distil(trainer, kept)
        if self._estimate(student, own.take(held)) >= before:
            model.load_trained(student.trained())
        elif self.was_alone:
            model.load_trained(start)
        else:
            model.load_trained(client.trained_alone(rounds, own).trained())

    def learn_privately(self) -> None:
        """Keep the model that agrees best with the teacher. No row is read, so this costs no ε."""
        trainer, model = self.client.trainer, self.client.classifier
        candidates, students = [(self._estimate(model), model.trained())], [trainer]
        if self.held_out and self._has_ridge_teacher:  # DP noise can make a worse start than none
            students.append(Trainer(self.client.new_classifier(), trainer.settings))
        for student in students:
            self._distil(student)
            candidates.insert(0, (self._estimate(student.classifier), student.classifier.trained()))
        model.load_trained(max(candidates, key=lambda candidate: candidate[0])[1])

    @property
    def _has_ridge_teacher(self) -> bool:
        return self.client.config.server.head == "ridge"

    def _distil(self, trainer: Trainer, rows: np.ndarray | None = None) -> None:
        count, client, problem = len(self.texts) - self.checks, self.client, self.client.problem
        texts, teacher = self.texts[:count], self.teacher[:count]
        if not self._has_ridge_teacher:
            tokens = trainer.classifier.tokenize(texts)
            trainer.fit(tokens, loss_towards(teacher, problem), 1, client.seed)
            return
        priors = torch.zeros_like(teacher)
        if self.head and rows is not None and len(own := client.rows.take(rows)):
            # Real text carries a teacher best. Half of each target is the row's own label.
            taught = problem.expected(self.head(client.embeddings[rows]))
            truth = problem.targets(torch.from_numpy(own.labels), taught.shape[1])
            if problem.name == "single-label":
                # Logit adjustment (Menon et al., 2021). Without it the model would learn that real
                # text has only the labels that this client holds.
                blend, prior = (
                    ((taught + truth) / 2).clamp(min=1e-12).log(),
                    (truth.sum(0) + 0.5).log(),
                )
            else:
                blend, prior = ((taught + truth) / 2).logit(eps=1e-6), torch.zeros(taught.shape[1])
            texts, teacher = texts + own.texts, torch.cat([teacher, blend])
            priors = torch.cat([priors, prior.expand_as(taught)])
        imitation = Imitation(teacher + priors, problem=problem)

        def objective(logits: Tensor, rows: np.ndarray) -> Tensor:
            return imitation(logits + to_device(priors[rows], logits.device), rows)

        trainer.schedule = lambda done: 1 - done
        epochs = client.config.clients.settings_of(client.id).distil_epochs or 1
        trainer.fit(trainer.classifier.tokenize(texts), objective, epochs, client.seed)

    def _estimate(self, model: Classifier, held: Examples | None = None) -> float:
        """Estimate its mean recall, since the federation's labels may be spread unlike its own.

        Where few held-out rows have a label, agreement with the teacher stands in for them.
        """
        if not self.held_out:
            return 0.0
        start, classes, problem = (
            len(self.texts) - self.checks,
            self.teacher.shape[1],
            model.problem,
        )

        def counts(texts: list[Text], labels: Tensor) -> tuple[Tensor, Tensor]:
            said = problem.targets(problem.decode(model.logits(model.tokenize(texts))), classes)
            true = problem.targets(labels, classes)
            # With several labels, saying all of them would have the best recall, so it is F1.
            counted = true if problem.name == "single-label" else (true + said) / 2
            return (said * true).sum(0), counted.sum(0)

        agreed, asked = counts(self.texts[start:], problem.decode(self.teacher[start:]))
        hits, rows = counts(held.texts, torch.from_numpy(held.labels)) if held else (0, 0)
        recall = (hits + TEXTS_WORTH * agreed / asked.clamp(min=1)) / (rows + TEXTS_WORTH)
        return recall.mean().item()
