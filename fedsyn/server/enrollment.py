"""The server's exchanges with its sites before their first round, and after the last."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from fedsyn.models.digests import digest_of
from fedsyn.protocol.messages import Body, Payload, Reply, Request, RequestBatch
from fedsyn.runs.federation import shared_models, terms_for_sites
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import guarantee_record
from fedsyn.runs.plan import Plan
from fedsyn.server.clients import Clients
from fedsyn.server.roster import Roster, Submission
from fedsyn.server.transport import Failure, Transport, Watch
from fedsyn.server.validation import ReplyValidator, expect_held_out
from fedsyn.utils.errors import InputError, listing, printable

MAX_SIZE = 10**10


class Enrollment:
    """None of this counts as traffic, so that a run's bytes compare with a simulation's."""

    def __init__(self, plan: Plan, clients: Clients, folder: RunFolder) -> None:
        self.plan, self.clients, self.progress = plan, clients, clients.progress
        self.folder, self.roster = folder, Roster.here()
        self.terms = terms_for_sites(plan.config, plan.task)
        self.keys: dict[bytes, int] = {}  # the sites' ids, by the keys with which they joined
        self.owners: dict[int, int] = {}  # by node, the site whose key it has
        self.transport = Transport(clients.transport.grid, plan.config.federation.join_timeout)
        self.ready: dict[int, int] = {}  # nodes by site
        self.failures: list[Failure] = []
        self.greeted: set[int] = set()  # nodes

    @property
    def has_enrolled(self) -> bool:
        return any(client.examples and not client.sums_from for client in self.clients.all)

    def handshake(self) -> None:
        """Hear from every site whether it can take part, and refuse the run if too few can."""
        count, is_start = len(self.clients.all), not self.has_enrolled
        shared = {name for id in range(count) for name in shared_models(self.plan.config, id)}
        cache = self.roster.folder / "digests" if self.roster else None
        self.terms["digests"] = {name: digest_of(name, cache) for name in sorted(shared)}
        self.terms |= {"extends": self.plan.extension.run} if self.plan.extension else {}
        self._record()
        awaited = self._due(1) if is_start else [client.id for client in self.clients.active]
        if awaited:
            self._greet(awaited, awaited)
        self._check_quorum(awaited, is_start)
        self._remember_keys()

    def enrol(self) -> None:
        """Each site sets the run's ε aside, and tells its size."""
        if awaited := self._due(1):
            self._join(awaited, 1)
            self._check_quorum(awaited, is_start=True)
            ids = [client.id for client in self.clients.active]
            self.progress.say(f"{len(ids)} site(s) have joined: {listing(ids)}")

    def admit(self, round: int) -> None:
        """Enrol the sites that have connected since. Wait only for those that are due just now."""
        due, known, joins = self._due(round), len(self.failures), self.plan.config.membership.joins
        if absent := [id for id in due if not self.clients.all[id].examples]:
            awaited = [id for id in absent if joins.get(str(id)) == round]
            self._greet(absent, awaited)
            self._join(absent, round)
            for failure in self.failures[known:]:
                self.progress.note(failure.words)
            if late := [id for id in awaited if id not in self.ready]:
                self.progress.note(f"Site(s) {listing(late)} did not join in round {round}.")

    def without_keys(self) -> set[int]:
        """Return the members whose keys the operator has removed or replaced."""
        if (ids := self._ids_by_key()) is None:
            return set()
        replaced = {id for key, id in self.keys.items() if key not in ids}
        return {c.id for c in self.clients.members if c.id in replaced or c.id not in ids.values()}

    def _ids_by_key(self) -> dict[bytes, int] | None:
        try:
            return self.roster.ids() if self.roster else None
        except InputError as error:
            if not self.progress.round:
                raise
            self.progress.note(str(error))  # a file that is still being copied must not end a run
            return None

    def _due(self, round: int) -> list[int]:
        free = (c.id for c in self.clients.all if not (c.withdrawn or c.sums_from))
        return [id for id in free if self.plan.config.membership.is_due(id, round)]

    def _greet(self, wanted: Sequence[int], awaited: Sequence[int]) -> None:
        """Greet the nodes that are connected, until each awaited site has answered."""
        deadline, known = time.monotonic() + self.transport.timeout, len(self.failures)
        waiting = self.progress.waiting_for(f"{len(awaited)} site(s) to connect")
        while True:
            online = set(self.transport.grid.get_node_ids())
            self.greeted &= online  # one that was turned away may come back put right
            nodes = self._with_known_keys(sorted(online - self.greeted - {*self.ready.values()}))
            nodes = [node for node in nodes if not self.roster or self.owners[node] in wanted]
            self.greeted.update(nodes)
            for node, answer in self._ask("query.greet", nodes, self.terms, _expect_greeting):
                self._welcome(answer["id"], node)
            silent = len(set(awaited) - self.ready.keys()) - len(self.failures[known:])
            if silent <= 0 or time.monotonic() > deadline:
                return
            waiting()
            self.transport.pause()

    def _join(self, ids: Sequence[int], round: int) -> None:
        tests = self.plan.task.tests if self.plan.scores_clients else {}
        rows = {suffix: (own.texts, own.labels.tolist()) for suffix, own in tests.items()}
        sites = {self.ready[id]: self.clients.all[id] for id in ids if id in self.ready}
        terms = self.terms | {"tests": rows}
        for node, answer in self._ask("query.join", list(sites), terms, _expect_enrollment):
            site = sites[node]
            site.examples, site.reserved = answer["examples"], answer["reserved"]
            site.joined = round
            if self.plan.spec.trains_clients and not self.plan.spec.sends_weights:
                site.model = answer["model"]
            if answer["sets_own_model_aside"]:
                self.progress.note(f"Site {site.id} uses the run's model, to average its weights.")
        for site in sites.values():
            if not site.examples:
                del self.ready[site.id]
        self._remember_keys()

    def _remember_keys(self) -> None:
        members = {client.id for client in self.clients.active} - {*self.keys.values()}
        self.keys |= {key: id for key, id in (self._ids_by_key() or {}).items() if id in members}

    def finish(self, final: Payload, epsilon: float | None, runs: list[Record]) -> Record:
        """Leave each site with the models. Return the scores that sites have chosen to release.

        `runs` are those that the models have learnt from.
        """
        clients, released = self.clients, {}
        sites, outcome = clients.everyone().members, guarantee_record(self.plan.config, [epsilon])
        dropouts = clients.dropouts
        watch = Watch(
            lambda at, failure: dropouts.miss(sites[at].id, f"{sites[at].name} {failure.words}"),
            self.progress.waiting_for("the sites to save their models"),
            lambda at: dropouts.is_needed(sites[at].id),
            expect_held_out(clients.metric),
        )
        payload = Payload(outcome | {"runs": runs} | final.values, final.tensors)
        batches = clients.batches("query.finish", sites, payload, "finish")
        transport = Transport(self.transport.grid, self.plan.config.clients.timeout)
        for site, reply in zip(sites, transport.exchange(batches, watch), strict=True):
            if reply and reply.payload.values:
                released[str(site.id)] = reply.payload.values
        return released

    def _ask(
        self, kind: str, nodes: Sequence[int], terms: Record, validator: ReplyValidator
    ) -> list[tuple[int, Record]]:
        def failed(position: int, failure: Failure) -> None:
            if failure.offline and kind == "query.greet":  # it is awaited like any that is absent
                self.greeted.discard(nodes[position])
            else:
                self._turn_away(nodes[position], failure)

        request = Request(replace(self.clients.common, kind=kind), Body.of(Payload(terms)))
        watch = Watch(failed, self.progress.waiting_for("the sites to answer"), validator=validator)
        replies = self.transport.exchange([RequestBatch([request], node) for node in nodes], watch)
        return [(n, reply.payload.values) for n, reply in zip(nodes, replies, strict=True) if reply]

    def _with_known_keys(self, nodes: list[int]) -> list[int]:
        """A key that has left the server's folder gets nothing, even before a restart."""
        if not (self.roster and nodes):
            return nodes
        ids, known = self._ids_by_key() or {}, self.transport.grid.get_nodes()
        self.owners = {node: id for node, id in self.owners.items() if node not in nodes}
        self.owners |= {n.node_id: ids[n.public_key] for n in known if n.public_key in ids}
        for node in sorted(set(nodes) - self.owners.keys()):
            self.progress.note(f"Node {node} takes no part: its key is not in the folder `sites`.")
        count, asked = len(self.clients.all), [node for node in nodes if node in self.owners]
        for id in sorted(self.owners[node] for node in asked if self.owners[node] >= count):
            self.progress.note(f"Site {id} takes no part: ids must be below clients.count.")
        return [node for node in asked if self.owners[node] < count]

    def _turn_away(self, node: int, failure: Failure) -> None:
        who = f"The node of site-{self.owners[node]}.pub" if node in self.owners else f"Node {node}"
        self.failures.append(replace(failure, words=f"{who} {failure.words}"))
        self._record()

    def _record(self) -> None:
        if self.roster:
            refusals = [failure.words for failure in self.failures]
            self.roster.record(Submission(self.clients.common.run, str(self.folder.path), refusals))

    def _welcome(self, id: int, node: int) -> None:
        if (owner := self.owners.get(node, id)) != id:
            fix = f"Set id = {owner} in its site.toml, or rename its key's file."
            self._turn_away(node, Failure(f"claims the id {id}, which is not its key's. {fix}"))
            return
        if id in self.ready and self.progress.round:  # a newcomer must not end a run
            self._turn_away(node, Failure(f"claims the id {id}, which another site has."))
            return
        if id in self.ready:
            raise InputError(
                f"Nodes {self.ready[id]} and {node} both have the id {id}; change one."
            )
        if id < len(self.clients.all):
            self.ready[id] = self.clients.all[id].node = node
        else:
            self.progress.note(f"Site {id} takes no part: ids must be below clients.count.")

    def _check_quorum(self, awaited: Sequence[int], is_start: bool) -> None:
        """A site is free to decline. Any other absence needs clients.min-replies."""
        reports = [failure.words for failure in self.failures]
        if absent := [id for id in awaited if id not in self.ready]:
            silent, timeout = len(absent) > len(self.failures), self.transport.timeout
            late = f" Not all connected within federation.join-timeout, {timeout:g} s."
            reports.append(f"Site(s) {listing(absent)} are not taking part.{late * silent}")
        declined = sum(failure.declined for failure in self.failures) if is_start else 0
        required = self.plan.config.clients.min_replies or max(len(awaited) - declined, 1)
        if (ready := len(awaited) - len(absent)) < (required := min(required, len(awaited))):
            head = f"{ready} site(s) can take part, and the run needs {required}."
            advice = "Put them right, or change clients.count, clients.min-replies or [membership]."
            raise InputError("\n".join([head, *reports, advice]))
        for report in reports:
            self.progress.note(report)


def _expect_greeting(reply: Reply) -> str | None:
    id = reply.payload.values["id"]
    return None if type(id) is int and id >= 0 else "its id is no whole number"


def _expect_enrollment(reply: Reply) -> str | None:
    values = reply.payload.values
    size, reserved, model = values["examples"], values["reserved"], values["model"]
    fits = type(size) is int and 0 < size < MAX_SIZE and "sets_own_model_aside" in values
    fits = fits and (reserved is None or 0 < reserved < math.inf)
    return None if fits and printable(model)[:500] == model else "its figures are out of range"
