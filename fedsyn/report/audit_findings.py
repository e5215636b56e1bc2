"""The tables and the caveats of audit.json, for the terminal and the report."""

import math
from collections import defaultdict
from statistics import fmean

from fedsyn.privacy.accounting import round_up
from fedsyn.runs.folder import Record
from fedsyn.runs.summary import plain_table

FORMAT = 1
HEADER = ["Attacked", "Right guesses", "ε is at least", "Proven ε", "AUC", "TPR at 1% FPR"]
SECRETS_HEADER = ["Secrets", "Reappeared", "Ranks", "Mean exposure"]

Table = tuple[list[str], list[list[str]], list[str]]  # its header, its rows and its caveats


def table_rows(findings: Record) -> list[list[str]]:
    proven = "none" if findings["epsilon"] is None else round_up(findings["epsilon"])
    return [
        [
            view["attacked"],
            f"{view['right_guesses']:,} of {view.get('guesses', findings['guesses']):,}",
            f"{math.floor(view['epsilon_lower_bound'] * 1000) / 1000:.3f}",
            proven,
            f"{view['auc']:.3f}",
            f"{view['tpr_at_1_percent_fpr']:.3f}",
        ]
        for view in findings["views"]
    ]


def is_contradicted(findings: Record) -> bool:
    highest = max(view["epsilon_lower_bound"] for view in findings["views"])
    return findings["epsilon"] is not None and highest > findings["epsilon"]


def warnings(findings: Record) -> list[str]:
    return [
        *["A BOUND IS ABOVE THE PROVEN ε, which points to a bug."] * is_contradicted(findings),
        "A low bound proves nothing: another attack may do better. On a model, perfect guesses "
        f"would give {findings['highest_possible_bound']:.2f}, with 95% confidence.",
        f"Of {findings['canaries']:,} canaries, about half were planted at client "
        f"{findings['client']}. An attack that learns nothing has an AUC near 0.5.",
        "These figures come from the rows without noise, so the guarantee does not cover them.",
    ]


def secret_rows(secrets: Record) -> list[list[str]]:
    by_repeats: dict[int, list[Record]] = defaultdict(list)
    for secret in secrets["planted"]:
        by_repeats[secret["repeats"]].append(secret)
    return [
        [
            f"planted in {repeats:,} row{'s' * (repeats > 1)}" if repeats else "never planted",
            f"{sum(secret['reappearances'] > 0 for secret in own)} of {len(own)}",
            ", ".join(map(str, sorted(secret["rank"] for secret in own))),
            f"{fmean(secret['exposure'] for secret in own):.1f}",
        ]
        for repeats, own in sorted(by_repeats.items())
    ]


def secret_warnings(secrets: Record) -> list[str]:
    count = secrets["candidates"]
    return [
        f"A secret has reappeared if any of {secrets['texts']:,} synthetic texts has its digits.",
        f"The tuned generator ranks each among {count:,} candidates, and 1 is the likeliest. "
        f"Exposure is about 1.4 bits by chance, and {math.log2(count):.0f} at rank 1.",
        "ε is for one row, so a secret that is in many rows can leak from a correct run.",
    ]


def tables(findings: Record) -> list[Table]:
    found = [(HEADER, table_rows(findings), warnings(findings))]
    if secrets := findings.get("secrets"):
        found.append((SECRETS_HEADER, secret_rows(secrets), secret_warnings(secrets)))
    return found


def describe(findings: Record) -> str:
    return "\n".join(
        line
        for header, rows, caveats in tables(findings)
        for line in ("", plain_table(header, rows, left=1), "", *caveats)
    )
