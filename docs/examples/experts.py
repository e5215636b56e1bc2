"""A strategy in one file. From its folder:

fedsyn run quickstart strategy.name=experts:Experts
"""

import torch

from fedsyn import Imitation, Payload, Spec, Strategy, client_step


class Experts(Strategy):
    """The global model imitates the clients, and trusts each on the labels that it holds."""

    spec = Spec(generator="public-or-frozen")

    @classmethod
    def releases(cls, rounds, settings):
        return 1

    @client_step
    def count_labels(client, request):
        classes = len(client.labels)

        def votes(rows):
            return torch.from_numpy(rows.labels).bincount(minlength=classes) / len(rows)

        return Payload(tensors={"counts": client.private_sum(votes, classes, bound=1.0)})

    def run_round(self, number):
        cohort = self.server.clients.everyone()
        if number == 1:
            replies = cohort.run(self.count_labels)
            pairs = zip(cohort.present, replies, strict=True)  # some may have dropped out
            # Noise can make a count negative.
            self.held = {c.id: reply.tensors["counts"].clamp(min=1) for c, (_, reply) in pairs}
        cohort.train()
        texts = self.server.shared_texts()
        logits = torch.stack([logits for _, logits in cohort.score(texts)])
        unknown = torch.ones(len(self.server.labels))
        held = torch.stack([self.held.get(client.id, unknown) for client in cohort.present])
        teacher = ((held / held.sum(0))[:, None] * logits).sum(0)
        self.server.fit(texts, Imitation(teacher), passes=2)
        return {}
