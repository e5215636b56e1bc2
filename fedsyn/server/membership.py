"""Who joins a run and who is withdrawn from it, between its rounds."""

from fedsyn.protocol.messages import Payload
from fedsyn.runs.checks import fewest_clients
from fedsyn.runs.folder import Record
from fedsyn.runs.plan import Plan
from fedsyn.server.clients import Clients
from fedsyn.server.enrollment import Enrollment
from fedsyn.utils.errors import RunError


class Membership:
    def __init__(self, plan: Plan, clients: Clients, enrollment: Enrollment | None) -> None:
        self.plan, self.clients, self.enrollment = plan, clients, enrollment
        self.timetable = plan.config.membership

    def withdraw(self, round: int, was_begun: bool = False) -> None:
        """Withdraw the clients that the config names, and the sites whose keys have gone.

        If that round `was_begun` before a break, they may have spent ε in it.
        """
        keyless = self.enrollment.without_keys() if self.enrollment else ()
        for client in self.clients.all:
            is_over = self.timetable.is_withdrawn(client.id, round) or client.id in keyless
            if is_over and not client.withdrawn:
                client.withdrawn, client.scores = round, {}
                if client.sums_from:  # so that nothing of it is in this run
                    client.examples, client.sums_from = 0, None
                elif was_begun and client.examples:
                    self.clients.assume_spent(client)
                self.clients.progress.note(f"Client {client.id} is withdrawn from round {round}.")

    def update(self, round: int) -> bool:
        """Settle who takes part in that round, and say whether anyone has come or gone."""
        clients = self.clients
        before = [client.id for client in clients.members]
        self.withdraw(round)
        if not self.enrollment:
            for client in clients.all:
                if not client.examples and self.timetable.is_due(client.id, round):
                    client.examples, client.joined = self.plan.dataset.sizes[client.id], round
        elif round > 1:
            self.enrollment.admit(round)
        for client in clients.active:
            if client.id not in before:
                clients.progress.note(f"Client {client.id} joins in round {round}.")
        members, fewest = [c.id for c in clients.members], fewest_clients(self.plan.config)
        if len(members) < fewest and self.changes(round).get("withdrawn"):
            raise RunError(
                f"Round {round} is left with {len(members)} client(s), and needs {fewest}. "
                "Withdraw fewer, and resume the run."
            )
        return members != before

    def continue_models(self) -> None:
        """In an extension, each client starts its first round from its model of the earlier run."""
        ids = self.plan.extension.own_models if self.plan.extension else []
        if members := [c for c in self.clients.active if c.id in ids and not c.version]:
            request = Payload({"earlier": True})
            self.clients.tell("train.load", members, request, lambda client: 1, "clients")

    def changes(self, round: int) -> Record:
        """Return the fields of that round's line in metrics.jsonl."""
        record = self.record().get("membership", {})
        ids = {
            name: [int(id) for id, at in record.get(key, {}).items() if at == round]
            for name, key in (("joined", "joins"), ("withdrawn", "withdrawn"))
        }
        return {name: own for name, own in ids.items() if own}

    def record(self) -> Record:
        """Return the field of result.json, unless the same clients took part throughout."""
        clients = self.clients.all
        joins = {str(c.id): c.joined for c in clients if c.examples and c.joined > 1}
        withdrawn = {str(c.id): c.withdrawn for c in clients if c.withdrawn}
        return {"membership": {"joins": joins, "withdrawn": withdrawn}} if joins | withdrawn else {}
