"""The table and the caveats of audit.json, for the terminal and the report."""

import math

from fedsyn.privacy.accounting import round_up
from fedsyn.runs.folder import Record
from fedsyn.runs.summary import plain_table

FORMAT = 1
HEADER = ["Attacked", "Right guesses", "ε is at least", "Proven ε", "AUC", "TPR at 1% FPR"]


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


def describe(findings: Record) -> str:
    table = plain_table(HEADER, table_rows(findings), left=1)
    return "\n".join(["", table, "", *warnings(findings)])
