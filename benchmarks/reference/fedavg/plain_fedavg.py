"""FedAvg as Flower's tutorials lay it out, as the yardstick for ours.

Each message loads the model and tokenizes the client's rows; a shuffling DataLoader pads each batch
to its longest text; Flower's own FedAvg averages the state dicts.
"""

import json
from pathlib import Path

import torch
import transformers
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch.utils.data import DataLoader

client = ClientApp()
server = ServerApp()
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_model(config, arrays=None):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(config["model"])
    if arrays:
        model.load_state_dict(arrays.to_torch_state_dict())
    return model.to(DEVICE)


def load_rows(config, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"])
    texts, labels = json.loads(Path(config["folder"], f"{name}.json").read_text())
    ids = tokenizer(texts, truncation=True, max_length=128)["input_ids"]
    rows = [{"input_ids": own, "labels": label} for own, label in zip(ids, labels, strict=True)]
    pad = transformers.DataCollatorWithPadding(tokenizer)
    return DataLoader(rows, config["batch-size"], shuffle=True, collate_fn=pad)


@torch.no_grad()
def accuracy_of(model, config):
    rows, hits = load_rows(config, "test"), 0
    for batch in (batch.to(DEVICE) for batch in rows):
        hits += (model.eval()(**batch).logits.argmax(1) == batch["labels"]).sum().item()
    return hits / len(rows.dataset)


@client.train()
def train(message, context):
    config = context.run_config
    model = load_model(config, message.content["arrays"]).train()
    rows = load_rows(config, context.node_config["partition-id"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["learning-rate"])
    for batch in rows:
        model(**batch.to(DEVICE)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    size = MetricRecord({"num-examples": len(rows.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": size})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    model = load_model(context.run_config, message.content["arrays"])
    scores = MetricRecord({"accuracy": accuracy_of(model, context.run_config), "num-examples": 1})
    return Message(RecordDict({"metrics": scores}), reply_to=message)


@server.main()
def main(grid, context):
    config = context.run_config
    clients = len(list(Path(config["folder"]).glob("[0-9]*.json")))
    strategy = FedAvg(min_train_nodes=clients, min_available_nodes=clients)
    result = strategy.start(grid, ArrayRecord(load_model(config).state_dict()), config["rounds"])
    model = load_model(config, result.arrays)
    torch.save(model.state_dict(), Path(config["folder"], "model.pt"))
    scores = {"accuracy": accuracy_of(model, config)}
    Path(config["folder"], "result.json").write_text(json.dumps(scores))
