"""Running one of Flower's own strategies, or a subclass of one, on fedsyn's clients."""

import random
from functools import cache
from typing import Any, ClassVar, cast

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from pydantic import ConfigDict

from fedsyn import (
    PROBLEMS,
    Cohort,
    Config,
    InputError,
    RunError,
    Server,
    Settings,
    Spec,
    Weights,
    derive_seed,
)
from strategies.fedavg import FedAvg

FIRST_NODE = 2  # Flower keeps the lower ids for itself


class Arguments(Settings):
    """Whatever the class's constructor takes, in kebab-case."""

    model_config = ConfigDict(extra="allow")


class FlowerStrategy(FedAvg):
    """Flower chooses among the round's clients and aggregates; fedsyn trains and evaluates."""

    settings_class = Arguments
    spec = Spec(sends_weights=True, problems=PROBLEMS)
    flower_class: ClassVar[Any]

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        if config.federation.aggregation != "mean":
            raise InputError("Flower's strategy aggregates; leave out federation.aggregation.")
        cls._build(settings)
        return super().configure(config, settings)

    def __init__(self, server: Server, settings: Arguments) -> None:
        super().__init__(server, settings)
        self.flower = self._build(settings)

    def run_round(self, number: int) -> dict[str, float]:
        server, members = self.server, self.server.clients.sample(number).members
        random.seed(derive_seed(server.config.seed, "flower", number))  # Flower samples with it
        arrays = _to_record(server.model.trained())
        nodes = cast(Grid, _Nodes([FIRST_NODE + client.id for client in members]))
        requests = self.flower.configure_train(number, arrays, ConfigRecord(), nodes)
        by_content: dict[int, list[Message]] = {}
        for request in sorted(requests, key=lambda request: request.metadata.dst_node_id):
            by_content.setdefault(id(request.content), []).append(request)
        replies = [reply for alike in by_content.values() for reply in self._train(alike)]
        aggregate, _ = self.flower.aggregate_train(number, replies)
        if aggregate is None:
            raise RunError(f"{self.flower_class.__name__} gave no weights in round {number}.")
        server.model.load_trained(_from_record(aggregate))
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return the attributes of Flower's strategy, such as its momentum."""
        own = {name: value for name, value in vars(self.flower).items() if not callable(value)}
        records = {n: _to_arrays(own.pop(n)) for n in list(own) if isinstance(own[n], ArrayRecord)}
        return {"attributes": own, "records": records}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.flower).update(state["attributes"])
        for name, arrays in state["records"].items():
            setattr(self.flower, name, ArrayRecord({k: Array(v) for k, v in arrays.items()}))

    def _train(self, requests: list[Message]) -> list[Message]:
        """Answer requests that have the same content as a client of Flower's tutorials would."""
        content, clients = requests[0].content, self.server.clients
        ((key, arrays),) = content.array_records.items()
        options = {k: v for record in content.config_records.values() for k, v in record.items()}
        asked = {request.metadata.dst_node_id - FIRST_NODE: request for request in requests}
        cohort = Cohort(clients, [clients.all[id] for id in asked])
        proximal = cast(float, options.get("proximal-mu", 0.0))
        messages = []
        for reply in cohort.train_from(_from_record(arrays), proximal):
            metrics = MetricRecord({"num-examples": clients.weight_of(clients.all[reply.client])})
            answer = RecordDict({key: _to_record(reply.value), "metrics": metrics})
            messages.append(Message(answer, reply_to=asked[reply.client]))
        return messages

    @classmethod
    def _build(cls, settings: Arguments) -> Any:
        arguments = {key.replace("-", "_"): value for key, value in settings.as_table().items()}
        try:
            return cls.flower_class(**arguments)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Cannot make a {cls.flower_class.__name__} ({error}). Its arguments go "
                'in the table [strategy."module:Class"].'
            ) from error


@cache
def adapt(flower_class: type) -> type[FlowerStrategy]:
    return type(flower_class.__name__, (FlowerStrategy,), {"flower_class": flower_class})


class _Nodes:
    """As much of a grid as a strategy needs in order to sample."""

    PATIENCE = 5  # Flower asks twice, and then once a second for as long as there are too few

    def __init__(self, ids: list[int]) -> None:
        self.ids, self.asked = ids, 0

    def get_node_ids(self) -> list[int]:
        self.asked += 1
        if self.asked > self.PATIENCE:
            raise RunError(
                f"Flower's strategy waits for more than the round's {len(self.ids)} client(s). "
                "Lower its min-train-nodes and min-available-nodes, or raise clients.fraction."
            )
        return self.ids


def _to_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in weights.items()})


def _to_arrays(record: ArrayRecord) -> dict[str, Any]:
    return {name: array.numpy() for name, array in record.items()}


def _from_record(record: ArrayRecord) -> Weights:
    """Some of Flower's strategies turn float32 into float64."""
    return {
        name: torch.tensor(array.numpy(), dtype=torch.float32) for name, array in record.items()
    }
