"""One round of FedSTG in the form of its authors' script, as the yardstick for a whole run.

One process; every text padded to 128 tokens; `generate` and an exchange for each 16 texts; a second
copy of the generator. Only the rows, their partition and the prompts come from fedsyn. It takes as
many optimizer steps, on as many texts, as the config asks of fedsyn. It prints the accuracies.
"""

import copy
import json
import sys

import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers

from fedsyn import load_config
from fedsyn.generation.chat import encode_chat, ending_tokens
from fedsyn.runs.planning import make_plan

EXCHANGE = 16


class Model:
    def __init__(self, name, classes, device):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.network = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=classes
        ).to(device)

    def __call__(self, texts):
        inputs = self.tokenizer(
            texts, padding="max_length", max_length=128, truncation=True, return_tensors="pt"
        )
        return self.network(**inputs.to(self.network.device)).logits.cpu()

    def start(self, rate):
        self.optimizer = torch.optim.AdamW(self.network.parameters(), lr=rate)

    def step(self, texts, labels, teacher=None):
        self.network.train()
        logits = self(texts)
        loss = F.cross_entropy(logits, labels)
        if teacher is not None:
            loss += F.kl_div(logits.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def score(self, texts):
        self.network.eval()
        return torch.cat([self(texts[i : i + EXCHANGE]) for i in range(0, len(texts), EXCHANGE)])


class Generator:
    def __init__(self, settings, device):
        self.settings = settings
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            settings.model, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32
        )
        self.endings = sorted(ending_tokens(self.tokenizer, model.generation_config))
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.1)
        self.policy = peft.get_peft_model(model, lora).to(device)
        self.old_policy = copy.deepcopy(self.policy)
        self.trained = [p for p in self.policy.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=settings.learning_rate)

    def write(self, chats):
        prompts = {"input_ids": [encode_chat(self.tokenizer, chat) for chat in chats]}
        inputs = self.tokenizer.pad(prompts, padding_side="left", return_tensors="pt")
        sampling = {"max_new_tokens", "temperature", "top_k", "top_p", "no_repeat_ngram_size"}
        sequences = self.policy.eval().generate(
            **inputs.to(self.policy.device),
            **self.settings.model_dump(include=sampling),
            do_sample=True,
            eos_token_id=self.endings,
        )
        new = sequences[:, inputs["input_ids"].shape[1] :]
        lines = self.tokenizer.batch_decode(new, skip_special_tokens=True)
        texts = [(c.reply + line).strip('"\n ') for c, line in zip(chats, lines, strict=True)]
        return texts, sequences

    def reinforce(self, sequences, rewards):
        real = sequences != self.tokenizer.pad_token_id

        def mean_log_prob(model):
            logits = model(sequences, attention_mask=real).logits[:, :-1]
            each = logits.log_softmax(-1).gather(2, sequences[:, 1:, None])[..., 0]
            return ((each * real[:, 1:]).sum(1) / real[:, 1:].sum(1)).cpu()

        with torch.no_grad():
            old = mean_log_prob(self.old_policy)
        (-(rewards * (mean_log_prob(self.policy.train()) - old)).mean()).backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 10)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.old_policy.load_state_dict(self.policy.state_dict())


def train_alone(client, examples, settings):
    client.start(settings.learning_rate)
    for _ in range(settings.epochs):
        for rows in torch.randperm(len(examples)).split(settings.batch_size):
            batch = examples.take(rows.tolist())
            client.step([text for (text,) in batch.texts], torch.from_numpy(batch.labels))
    client.start(settings.learning_rate)


def main():
    plan = make_plan(load_config(sys.argv[1], sys.argv[2:]))
    config, task, settings, device = plan.config, plan.task, plan.settings, plan.compute.device
    torch.manual_seed(config.seed)
    random, classes = np.random.default_rng(config.seed), len(task.label_names)
    generator, server = (
        Generator(config.generator, device),
        Model(config.server.model, classes, device),
    )
    server.start(config.server.learning_rate)
    ids = [client for client, size in enumerate(plan.dataset.sizes) if size]
    clients = [Model(plan.model_name(client), classes, device) for client in ids]
    shares = torch.tensor([plan.dataset.sizes[client] / len(task.train) for client in ids])
    for id, client in zip(ids, clients, strict=True):
        train_alone(client, plan.dataset.examples(id), config.clients)

    texts, labels, teacher = [], [], []
    for done in range(0, config.generator.texts_per_round, EXCHANGE):
        asked = torch.from_numpy(random.integers(classes, size=EXCHANGE))
        written, sequences = generator.write([plan.prompts.draw(y, random) for y in asked.tolist()])
        logits = torch.stack([client.score(written) for client in clients])
        if settings.reward_texts is None or done < settings.reward_texts:
            agreement = 2 * logits.softmax(-1)[:, range(EXCHANGE), asked] - 1
            generator.reinforce(sequences, shares @ agreement)
        texts += written
        labels.append(asked)
        teacher.append(torch.tensordot(shares, logits, 1))
        if len(texts) >= config.server.batch_size:
            for model in [server] * settings.passes + clients * (settings.client_passes or 0):
                model.step(texts, torch.cat(labels), torch.cat(teacher))
            texts, labels, teacher = [], [], []

    sentences = [text for (text,) in task.test.texts]
    own, *theirs = (
        float(np.mean(model.score(sentences).argmax(1).numpy() == task.test.labels))
        for model in (server, *clients)
    )
    print(json.dumps({"accuracy": own, "client_accuracy_mean": np.mean(theirs)}))


if __name__ == "__main__":
    main()
