"""What a client does for a request."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from fedsyn.client.transaction import Change, Transaction
from fedsyn.config.schema import PrivacyConfig
from fedsyn.data.examples import Examples, Text
from fedsyn.data.units import units_of
from fedsyn.models.classifier import Classifier
from fedsyn.models.sentence_classifier import SentenceClassifier
from fedsyn.models.tokens import Inputs
from fedsyn.problems import Scores
from fedsyn.protocol.messages import PRETRAINED
from fedsyn.runs.breakdown import write_breakdown
from fedsyn.runs.embedding_cache import kept_embeddings, scratch_of
from fedsyn.strategy import strategy_settings
from fedsyn.training.averaging import Weights
from fedsyn.training.objectives import DistillationLoss, balanced_mean, objective_of
from fedsyn.training.schedules import schedule_of
from fedsyn.training.synthetic_negatives import fill_missing_classes
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import Declined
from fedsyn.utils.seeds import random_stream

if TYPE_CHECKING:
    from fedsyn.privacy.step import DpSgd

CENTRING_ROWS = 1000


class RequestHandler(Transaction):
    """The work that requests ask for, such as training, scoring and exporting."""

    def head_embeddings(self) -> torch.Tensor:
        """Embed its rows with the embedder beneath the run's closed-form head.

        Where clients fine-tune that embedder, it is the one that this client holds now.
        """
        config = self.worker.config
        version = self.header.version if config.clients.head == "ridge" else PRETRAINED

        def embed() -> torch.Tensor:
            tuned = cast(SentenceClassifier, self.classifier) if version else None
            embedder = tuned.embedder if tuned else self.worker.embedder(config.server.model)
            texts = self.worker.examples(self.header.client).texts
            return embedder(texts, alone=bool(config.dp_guarantee))

        is_shared = config.dp_guarantee and self.header.folder  # a private, simulated run's folder
        folder = scratch_of(self.header.run) if is_shared else self.store.folder
        file = folder / f"embeddings-{self.header.client}-{version}"
        return kept_embeddings(file, self.header.cache_key, embed)

    def load(self, weights: Weights) -> None:
        """Overwrite those tensors of its model."""
        if self.settings.head != "ridge":
            raise Declined(
                "It takes weights only in a run that fine-tunes from a closed-form head."
            )

        def overwrite(trainer: Trainer) -> None:
            trainer.classifier.load_weights(trainer.classifier.weights() | weights)

        self.update(overwrite, self.settings, keep_optimizer=False)

    def train(self, keep_optimizer: bool, borrowed: Sequence[Text], frozen: Weights) -> None:
        """`frozen` is the closed-form head, if its model has one."""
        if borrowed and self.worker.config.dp_noise:
            raise Declined("Borrowing counts its labels without noise, and the run is private.")

        def on_all_ranks(trainer: Trainer) -> None:
            self.load_head(trainer.classifier, frozen)
            if self.may_train():
                if self.process_group.is_main:
                    request = [asdict(self.header), keep_optimizer, borrowed]
                    self.process_group.broadcast_text(json.dumps(request))
                self._share_head(trainer.classifier)
                self.fit_own_rows(trainer, borrowed)

        self.update(on_all_ranks, self.settings, keep_optimizer)

    def load_head(self, model: Classifier, tensors: Weights) -> Weights:
        """Load the closed-form head that came with a request, and return the other tensors."""
        head = {name: tensors[name] for name in tensors.keys() & model.frozen()}
        model.load_weights(model.weights() | head)
        return {name: tensor for name, tensor in tensors.items() if name not in head}

    def train_from(self, weights: Weights, proximal: float) -> Weights:
        def from_there(trainer: Trainer) -> None:
            trainer.classifier.load_trained(weights)
            trainer.add_proximal_term(proximal)
            if self.may_train():
                self.fit_own_rows(trainer)

        client = self.header.client
        if not self.worker.strategy.spec.is_client_level_dp:
            self.update(from_there, self.settings, keep_optimizer=False, overwrites=True)
            return self.as_sent(self.worker.classifier(client, self.header.key).trained(), weights)
        # A saved state would show that this client took part.
        if not len(self.worker.examples(client)):
            return {}
        trainer = Trainer(self.worker.classifier(client, None), self.settings)
        self.worker.mark(client, None)
        from_there(trainer)
        return self.as_sent(trainer.classifier.trained(), weights)

    def score(self, texts: list[Text], centred: bool) -> torch.Tensor:
        if centred and self.worker.config.dp_guarantee:
            raise Declined("Centring reads its rows without noise, and the run is private.")
        if self.worker.strategy.clients_distil(strategy_settings(self.worker.config.strategy)):
            self.store.commit_texts(self.header.key, texts)  # distillation may refer to them
        model = self.classifier
        logits = model.logits(self.worker.shared_tokens(self.header.client, model, texts))
        logits = logits - self._centre() if centred else logits
        return self.as_sent({"logits": logits}, {})["logits"]

    def distil(self, texts: list[Text], objective: DistillationLoss, passes: int) -> None:
        def on_shared_texts(trainer: Trainer) -> None:
            tokens = self.worker.shared_tokens(self.header.client, trainer.classifier, texts)
            trainer.fit(tokens, objective, passes, self.seed)

        self.distil_by(on_shared_texts)

    def distil_by(self, change: Change) -> None:
        # A new optimizer for every exchange would turn Adam into sign descent.
        self.update(change, self.settings.for_distilling(), keep_optimizer=True)

    def evaluate(self) -> Scores:
        client, version = self.header.client, self.header.version
        if version == PRETRAINED:
            return self.worker.untrained_scores(client)
        evaluator = self.worker.evaluator(client, self.classifier)
        scores = evaluator(self.classifier)
        averaged = self.settings.ema_decay and self.worker.strategy.spec.is_centralized
        if averaged and (moments := self.store.read(version, ["moments"]).moments):
            trainer = Trainer(self.classifier, self.settings)
            self.worker.mark(client, None)
            trainer.load_optimizer_state(moments)
            trainer.undo_averaging()
            metric = self.worker.task.metric
            scores[f"{metric}_unaveraged"] = evaluator(trainer.classifier)[metric]
        return scores

    def export(self, as_global: bool) -> None:
        """Save the working state as a model folder."""
        client, folder, model = self.header.client, self.worker.folder, self.classifier
        is_adapter = self.worker.strategy.spec.tunes_generator and self.settings.tuning == "lora"
        model.save(folder.adapter if is_adapter else folder.model(None if as_global else client))
        if as_global:
            task, answers = self.worker.task, self.worker.evaluator(client, model).answers(model)
            write_breakdown(folder, task.problem, task.label_names, *answers)

    def _centre(self) -> torch.Tensor:
        """Estimate its label prior, as its mean logits on a class-balanced sample of its rows."""
        own = self.worker.examples(self.header.client)
        order = random_stream(self.seed).permutation(len(own))
        labels = np.unique(own.labels)
        each = max(CENTRING_ROWS // len(labels), 1)
        sample = own.take(np.concatenate([order[own.labels[order] == y][:each] for y in labels]))
        logits = self.classifier.logits(self.classifier.read(sample))
        return balanced_mean(logits, torch.from_numpy(sample.labels))

    def _share_head(self, classifier: Classifier) -> None:
        """Send the closed-form head to the other ranks, since only the main one received it."""
        head = [classifier.weights()[name] for name in classifier.frozen()]
        self.process_group.all_reduce(
            head if self.process_group.is_main else [tensor.zero_() for tensor in head]
        )

    def fit_own_rows(self, trainer: Trainer, borrowed: Sequence[Text] = ()) -> None:
        client, model = self.header.client, trainer.classifier
        examples = self.worker.examples(client)
        if borrowed:
            random = random_stream(self.seed, "borrowed")
            examples = fill_missing_classes(examples, borrowed, model.classes, random)
        self.fit(
            trainer,
            examples,
            model.read(examples) if borrowed else self.worker.tokens(client, model),
        )

    def fit(self, trainer: Trainer, examples: Examples, tokens: Inputs) -> None:
        """Do this round's training on labelled rows, by DP-SGD if the run has noise."""
        config, settings, names = self.worker.config, self.settings, self.worker.task.label_names
        trainer.schedule = schedule_of(settings, self.header.round, config.rounds)
        trainer.views, trainer.process_group = settings.views, self.process_group
        labels = torch.from_numpy(examples.labels)
        objective = objective_of(trainer.classifier, labels, settings.class_weights, names)
        with trainer.averaging(settings.ema_decay):
            if config.dp_noise is None or self.worker.strategy.spec.is_client_level_dp:
                trainer.fit(tokens, objective, settings.epochs, self.seed, steps=settings.steps)
            else:
                dp = self._dp_sgd(config.dp_noise, trainer)
                trainer.fit_privately(tokens, objective, units_of(examples), dp, self.seed)

    def _dp_sgd(self, noise: PrivacyConfig, trainer: Trainer) -> "DpSgd":
        from fedsyn.privacy.step import DpSgd  # Opacus is slow to import

        ghost_clipping = self.worker.can_ghost_clip(self.header.client, trainer.classifier)
        if trainer.custom_loss and trainer.custom_loss.reads_parameters(trainer.classifier):
            ghost_clipping = False
        if not ghost_clipping and noise.gradients != "one-at-a-time":
            self.worker.one_at_a_time.add(self.header.client)
        # A low-batch proxy run promises nothing, and so has no ledger.
        charge = self.charge if self.privacy else lambda phase: None
        return DpSgd(
            noise, self.budget(), charge, ghost_clipping, self.header.round, self.process_group
        )
