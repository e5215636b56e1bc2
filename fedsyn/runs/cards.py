"""The model card beside each saved model: its data, its scores, its ε, and how to open it."""

import re
from pathlib import Path

from fedsyn.config.schema import MAIN_METRICS, PROBLEMS, DataConfig, ProblemName
from fedsyn.models.pipeline import MODULES
from fedsyn.models.tokens import MAX_TOKENS
from fedsyn.privacy.accounting import round_up
from fedsyn.runs.card_code import logits_code
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import in_words
from fedsyn.runs.scores import metric_in, named_scores, problem_in, score_names
from fedsyn.runs.yardstick import Constant, of_sampled, shortfalls
from fedsyn.utils.errors import printable
from fedsyn.utils.files import write_text

DECODING = {
    "single-label": """\
probabilities = logits.softmax(-1)
labels = config.id2label
predictions = [labels[index] for index in probabilities.argmax(-1).tolist()]
""",
    "multi-label": """\
probabilities = logits.sigmoid()
predictions = [
    [config.id2label[index] for index, share in enumerate(own) if share > config.threshold]
    for own in probabilities.tolist()
]
""",
    "regression": "predictions = logits[:, 0].tolist()\n",
}


def write_cards(folder: RunFolder, result: Record, data: DataConfig) -> None:
    own = {client["id"]: client for client in result["clients"]}
    for client in [None, *own]:
        if folder.model(client).is_dir():
            scores = result if client is None else own[client]
            write_card(folder.model(client), client, result, _scores(result, scores), data)


def write_card(
    folder: Path, client: int | None, result: Record, scores: list[str], data: DataConfig
) -> None:
    """Write the card of that client's model, or of the global model if `client` is None."""
    own: Record = next((c for c in result["clients"] if c["id"] == client), {})
    site = result.get("site")
    is_pooled, holder = (folder / MODULES).is_file(), "Client" if site is None else "Site"
    library = "sentence-transformers" if is_pooled else "transformers"
    is_text = not result["data"].get("images")
    lines = [
        *[f"---\nlibrary_name: {library}\npipeline_tag: text-classification\n---\n"] * is_text,
        "# The global model\n" if client is None else f"# {holder} {client}'s own model\n",
        f"- Started from: {_code(own.get('model') or result['global_model'])}",
        f"- Trained by: {_code(result['strategy'])}, {result['rounds']} round(s)",
        f"- Run: {result['run_id']}",
        f"- Data: {_data(result, data)}",
        _labels(result),
        f"- Privacy{'' if site is None else ', as the server reports it for all sites'}: "
        f"{_guarantee(result)}.",
    ]
    spent = next((c["epsilon"] for c in result["clients"] if c["id"] == site), None)
    if spent is not None:
        lines.append(
            f"- Spent on this site's rows, by its own ledger: ε = {round_up(spent)}. "
            "Other runs on the same rows add to that."
        )
    if alone := [c["epsilon_own_noise"] for c in result["clients"] if "epsilon_own_noise" in c]:
        lines.append(f"- By a client's own share of the noise alone: ε = {round_up(max(alone))}.")
    option = "" if client is None else f" --client {client}"
    lines += [*scores, "\n## Using it\n"]
    lines.append(f"To label a file: `fedsyn predict RUN_FOLDER FILE{option}`\n")
    if is_text:
        lines.append(_usage(folder, len(result["data"]["text_columns"]), data, problem_in(result)))
    write_text(folder / "README.md", "\n".join(lines))


def score_table(scores: Record) -> list[str]:
    problem = next(kind for kind in reversed(PROBLEMS) if MAIN_METRICS[kind] in scores)
    rows = [f"| {name} | {value} |" for name, value in named_scores(problem, scores)]
    return ["| Score | Value |", "|---|---|", *rows]


def _labels(result: Record) -> str:
    names = ", ".join(map(_code, result["data"]["labels"]))
    return {
        "single-label": f"- Labels: {names}",
        "multi-label": f"- Labels: {names}. A text has each one whose probability is above "
        "`threshold` in config.json.",
        "regression": f"- Predicts: {names}, in its own units",
    }[problem_in(result)]


def _scores(result: Record, scores: Record) -> list[str]:
    problem, metric, data = problem_in(result), metric_in(result), result["data"]
    if scores.get(metric) is None:
        return []
    name = score_names(problem)[metric]
    lines = ["\n## Scores\n", f"On {data['test_rows']:,} {data['scored_on']} rows.\n"]
    lines += score_table(scores)
    if constant := Constant.of(problem, result):
        lines.append(f"| {name} of the {constant.title} | {constant.scores[metric]:.3f} |")
    clients = result["clients"] if scores is result else [scores]
    if alone := [client[key] for client in clients if (key := f"{metric}_alone") in client]:
        who = f"the best client{of_sampled(result)}" if scores is result else "this client"
        lines.append(f"| {name} of {who} training alone | {max(alone):.3f} |")
    return lines + [f"\n{_code(words)}" for words in shortfalls(result) if scores is result]


def _data(result: Record, data: DataConfig) -> str:
    is_deployed = result.get("deployed") or "site" in result
    source = data.train.name if data.train else None if data.sites else data.name
    words = "the sites' own files" if is_deployed or not source else _code(source)
    rows, clients = result["data"].get("train_rows"), len(result["clients"])
    words += f", {rows:,} training rows" if rows else ""
    return words + (f", at {clients:,} clients" if clients > 1 else "")


def _usage(folder: Path, columns: int, data: DataConfig, problem: ProblemName) -> str:
    imports, _, code = logits_code(folder, columns).partition("\n\n")
    example = '["A text."]' if columns == 1 else '[("A first text.", "A second text.")]'
    kept = {
        "all": f"up to {MAX_TOKENS:,} tokens, in windows",
        "head": "the start",
        "head-and-tail": "both ends",
    }[data.keep]
    return (
        f'Without fedsyn:\n\n```python\n{imports}\n\nfolder = "model"  # this folder\n'
        f"texts = {example}\n{code}{DECODING[problem]}```\n\n"
        f"Of a text over {data.max_length} tokens, these lines and `fedsyn predict` read {kept}.\n"
    )


def _guarantee(result: Record) -> str:
    if result["epsilon"] is None:
        return "no guarantee (ε = ∞), so the model may reveal the rows that it learnt from"
    return _code(in_words(result))


def _code(text: str) -> str:
    """Format untrusted text as code, so that it is not rendered as Markdown."""
    return f"`{re.sub('`', chr(39), printable(text))}`"
