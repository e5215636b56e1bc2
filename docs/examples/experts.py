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
            # Noise can make a count negative.
            replies = cohort.run(self.count_labels)
            self.held = {r.client: r.value.tensors["counts"].clamp(min=1) for r in replies}
        cohort.train()
        texts = self.server.shared_texts()
        replies, unknown = list(cohort.score(texts)), torch.ones(len(self.server.labels))
        logits = torch.stack([reply.value for reply in replies])
        held = torch.stack([self.held.get(reply.client, unknown) for reply in replies])
        teacher = ((held / held.sum(0))[:, None] * logits).sum(0)
        self.server.fit(texts, Imitation(teacher), passes=2)
        return {}
