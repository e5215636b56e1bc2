"""A Flower grid that calls the ClientApp in this process: the `local` engine."""

from collections.abc import Iterable, Sequence
from typing import Any
from uuid import uuid4

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = 1
NODE_ID = SUPERLINK_NODE_ID + 1


class LocalGrid(Grid):
    """Each pull runs the oldest waiting message, so progress shows as clients finish.

    It has a node for each of `node_configs`; those with settings are sites of a deployment.
    """

    def __init__(
        self, client_app: ClientApp, node_configs: Sequence[dict[str, Any]] = ({},)
    ) -> None:
        # Flower refuses to create a message outside a task.
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = (
            1,
            RUN_ID,
            SUPERLINK_NODE_ID,
        )
        self._client_app = client_app
        self.has_sites = any(node_configs)
        self.contexts = {
            node: Context(RUN_ID, node, own, RecordDict(), {})
            for node, own in enumerate(node_configs, NODE_ID)
        }
        self._run = Run.create_empty(RUN_ID)
        self._waiting: dict[str, Message] = {}

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = {uuid4().hex: message for message in messages}
        for id, message in pushed.items():
            message.metadata.__dict__["_message_id"] = id  # as Flower's own grids do
        self._waiting.update(pushed)
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        id = next((id for id in message_ids if id in self._waiting), None)
        if id is None:
            return []
        message = self._waiting.pop(id)
        return [self._client_app(message, self.contexts[message.metadata.dst_node_id])]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return [reply for id in self.push_messages(messages) for reply in self.pull_messages([id])]


def context_with(run_config: dict[str, Any]) -> Context:
    return Context(RUN_ID, NODE_ID, node_config={}, state=RecordDict(), run_config=run_config)
