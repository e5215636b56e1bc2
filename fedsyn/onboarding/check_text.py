"""The facts of `fedsyn check`, in words and a table."""

from fedsyn.config.schema import Config
from fedsyn.models.coverage import Coverage
from fedsyn.models.tokens import MAX_TOKENS
from fedsyn.onboarding import estimates
from fedsyn.privacy.accounting import round_up
from fedsyn.runs.folder import Record
from fedsyn.runs.guarantee import in_words
from fedsyn.runs.summary import MAX_CLIENT_ROWS, plain_table
from fedsyn.utils.errors import listing, printable

MAX_LABEL_COLUMNS = 8


def describe(config: Config, facts: Record) -> str:
    """Put the facts into words. Some are missing if no data was read."""
    device = f", on {facts['device']}" if "device" in facts else ""
    test = f" and {facts['test_rows']:,} test rows" if facts["test_rows"] else ", as declared"
    lines = [
        f"Strategy  {facts['strategy']}, {facts['rounds']} round(s){device}",
        f"Data      {facts['train_rows']:,} training rows{test}",
    ]
    if facts["labels"]:
        lines += [_labels(facts), *_length(config, facts)]
        lines += [f"Coverage  {Coverage(**own)}" for own in facts["coverage"]]
    lines.append(f"Privacy   {in_words(facts)}")
    if "estimates" in facts:
        lines += _cost(facts)
        for model, own in facts["settings"].items():
            lines.append(f"Training  {model}: {', '.join(f'{k} = {v:g}' for k, v in own.items())}")
        lines += estimates.describe(facts["estimates"])
    lines += [f"{'Prompt' * (not n):10}{part}" for n, part in enumerate(facts.get("prompt", []))]
    lines += [f"Note      {note}" for note in facts["notes"]]
    lines += [f"Not ready {missing}" for missing in facts.get("needed_to_run", [])]
    return "\n\n".join(filter(None, ["\n".join(map(printable, lines)), _partition(facts)]))


def _labels(facts: Record) -> str:
    if bounds := facts.get("range"):
        return "Values    a regression task, with a range from {:g} to {:g}".format(*bounds)
    counts = listing((f"{name} {count:,}" for name, count in facts["labels"].items()), most=30)
    several = " (multi-label: a row counts under each of its labels)"
    return f"Labels    {counts}" + several * (facts["problem"] == "multi-label")


def _length(config: Config, facts: Record) -> list[str]:
    cut, keep = facts["share_cut"], config.data.keep
    if cut is None:
        return []
    over = f"of texts are over data.max-length ({config.data.max_length} tokens)"
    if keep == "all":
        long = facts["share_in_windows"]
        limit = f"; {cut:.1%} are over {MAX_TOKENS:,} tokens, and lose their end" * bool(cut)
        return [f"Length    {long:.1%} {over}" + " and are read in windows" * bool(long) + limit]
    lost = f" and lose their {'end' if keep == 'head' else 'middle'}" * bool(cut)
    advice = '. With data.keep = "all" they are read whole' * (cut > 0.1)
    return [f"Length    {cut:.1%} {over}{lost}{advice}"]


def _cost(facts: Record) -> list[str]:
    examples, texts = facts["training_examples"], facts["synthetic_texts"]
    most = f"({facts['most_generated_texts']:,} at most, with replacements)"
    parts = [f"about {examples:,} training examples on clients"] * bool(examples)
    parts += [f"{texts:,} synthetic texts {most}"] * bool(texts)
    return [f"Cost      {'; '.join(parts)}"] if parts else []


def _partition(facts: Record) -> str:
    means = ["mean value"] * ("range" in facts)
    labels = [] if means else list(facts["labels"])[:MAX_LABEL_COLUMNS]
    rows = [
        [
            f"{c['id']}: {c['holder'][:30]}" if "holder" in c else str(c["id"]),
            c["model"],
            *(f"{n:,}" for n in (c["examples"], *(c["labels"][y] for y in labels))),
            *("" if c["mean"] is None else f"{c['mean']:.4g}" for _ in means),
            *(_budget_cells(c) if "steps" in c else []),
        ]
        for c in facts["clients"][:MAX_CLIENT_ROWS]
    ]
    if len(facts["clients"]) > MAX_CLIENT_ROWS or len(facts["labels"]) > MAX_LABEL_COLUMNS:
        rows.append(["…", "--json shows every client and label"])
    budget = ["sample rate", "steps", "noise", "ε"] * any("steps" in c for c in facts["clients"])
    return plain_table(["client", "model", "rows", *labels, *means, *budget], rows) if rows else ""


def _budget_cells(client: Record) -> list[str]:
    rate, steps, noise = (client[key] for key in ("sample_rate", "steps", "noise_multiplier"))
    spent = "none" if client["epsilon"] is None else round_up(client["epsilon"])
    return [f"{rate:.4g}", f"{steps:,}", f"{noise:.4g}", spent]
