"""What two attackers among ten clients do to fedavg and fedstg-plus, with and without a defence.

The attackers are clients 6 and 8, the two largest with seed 0, since small ones hardly hurt even
a plain mean. Override attack.clients to try others. The median was chosen on validation rows.
"""

import argparse
import tempfile

import fedsyn
from fedsyn.runs.summary import plain_table

ATTACKS = ("none", "flip-labels", "scale", "random")
FACTORS = {"fedavg": -10, "fedstg-plus": -100}
FIXED = (
    *("attack.clients=[6, 8]", "evaluation.every=1000"),
    *("clients.keep-models=false", "tracking.report=false"),
)
# These let one core finish in a quarter of an hour.
SMALL = (
    *("data.limit=20000", "generator.texts-per-round=256"),
    *("strategy.fedstg-plus.splices=1000", "strategy.fedstg-plus.final-splices=8000"),
    *("strategy.fedstg-plus.client-texts=0", "strategy.fedstg-plus.borrowed-texts=0"),
)


def outcome(config, overrides):
    """Return the global model's score, with the clients that the run pointed out."""
    with tempfile.TemporaryDirectory() as folder:
        result = fedsyn.run(config, overrides, out=folder)
    outliers = [client["id"] for client in result.record["clients"] if client.get("outlier")]
    return f"{result.score:.3f} {outliers or ''}".strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config", default="cpu/sst2")
    parser.add_argument("--strategies", nargs="+", choices=FACTORS, default=list(FACTORS))
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=ATTACKS)
    parser.add_argument("--rules", nargs="+", default=["median", "mean"])
    parser.add_argument("--small", action="store_true", help="Use fewer rows and texts.")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        common = [*FIXED, f"generator.cache={cache}", *SMALL * args.small, *args.overrides]
        for rule in args.rules:
            for strategy in args.strategies:
                own = [*common, f"strategy.name={strategy}", f"federation.aggregation={rule}"]
                own.append(f"attack.factor={FACTORS[strategy]}")
                cells = [outcome(args.config, [*own, f"attack.kind={k}"]) for k in args.attacks]
                rows.append([strategy, rule, *cells])
    print(plain_table(["strategy", "aggregation", *args.attacks], sorted(rows)))
    print("In brackets are the clients that a run pointed out.")


if __name__ == "__main__":
    main()
