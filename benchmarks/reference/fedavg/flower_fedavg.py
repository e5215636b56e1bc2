"""Flower's own FedAvg, with a client that is tuned for speed, as the peer of ours.

Each worker has one thread, loads the model once and tokenizes a client's rows once. Batches hold
rows of like length and are padded to their longest, AdamW is fused, and nothing is evaluated but
the final model.
"""

import json
from functools import cache
from pathlib import Path

import torch
import transformers
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch.nn.utils.rnn import pad_sequence

client = ClientApp()
server = ServerApp()
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCHES_SORTED_TOGETHER = 50  # This is the default of transformers' `group_by_length`.

load_tokenizer = cache(transformers.AutoTokenizer.from_pretrained)


@cache
def load_model(name):
    return transformers.AutoModelForSequenceClassification.from_pretrained(name).to(DEVICE)


@cache
def load_rows(model, file):
    texts, labels = json.loads(file.read_text())
    ids = load_tokenizer(model)(texts, truncation=True, max_length=128)["input_ids"]
    return list(map(torch.tensor, ids)), torch.tensor(labels)


def batches(config, name):
    ids, labels = load_rows(config["model"], Path(config["folder"], f"{name}.json"))
    size, padding = config["batch-size"], load_tokenizer(config["model"]).pad_token_id
    lengths = torch.tensor(list(map(len, ids)))
    groups = torch.randperm(len(ids)).split(size * BATCHES_SORTED_TOGETHER)
    parts = [rows for group in groups for rows in group[lengths[group].argsort()].split(size)]
    for place in torch.randperm(len(parts)):
        rows = parts[place]
        padded = pad_sequence([ids[row] for row in rows.tolist()], True, padding)
        batch = {"input_ids": padded, "attention_mask": padded != padding, "labels": labels[rows]}
        yield {key: own.to(DEVICE) for key, own in batch.items()}


@client.train()
def train(message, context):
    torch.set_num_threads(1)
    config, examples = context.run_config, 0
    model = load_model(config["model"]).train()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["learning-rate"], fused=True)
    for _ in range(config["epochs"]):
        for batch in batches(config, context.node_config["partition-id"]):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            examples += len(batch["labels"])
    size = MetricRecord({"num-examples": examples})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": size})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    config = context.run_config
    clients = len(list(Path(config["folder"]).glob("[0-9]*.json")))
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=clients, min_available_nodes=clients)
    model = load_model(config["model"]).eval()
    result = strategy.start(grid, ArrayRecord(model.state_dict()), config["rounds"])
    model.load_state_dict(result.arrays.to_torch_state_dict())
    torch.save(model.state_dict(), Path(config["folder"], "model.pt"))
    with torch.no_grad():
        hits = [model(**own).logits.argmax(1) == own["labels"] for own in batches(config, "test")]
    scores = {"accuracy": torch.cat(hits).float().mean().item()}
    Path(config["folder"], "result.json").write_text(json.dumps(scores))
