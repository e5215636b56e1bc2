"""What each part of fedstg-plus gives, on validation rows.

The clients train once and learn nothing from the server, so every line has the same teachers.
"""

import argparse
import tempfile

import torch

import fedsyn
from fedsyn.config.schema import StrategyConfig
from fedsyn.problems.single_label import log_odds, ranking_scores
from fedsyn.runs.planning import make_plan
from fedsyn.training.evaluator import Evaluator
from strategies.fedstg_plus import FedSTGPlus

KEYS = ("accuracy", "auroc")
# Each adds a part to the one before, and the last has the config's own settings.
STEPS = {
    "regression on the ensemble": {"centre": "none", "final_splices": 0},
    "+ centring": {"final_splices": 0},
    "+ splices": {"swaps": 0.0},
    "+ swaps": {},
}


class Ablation(FedSTGPlus):
    """Teaches a new global model in several ways."""

    def teach(self, cohort, number):
        if number < self.server.config.rounds:
            return {}
        server, whole, tests = self.server, self.settings, make_plan(self.server.config).task.tests
        evaluate, start = Evaluator(tests, server.model), server.model.trained()
        labels = fedsyn.Supervised(torch.tensor([label for _, label in self.kept]))
        texts = [text for text, _ in self.kept]
        server.fit_afresh(server.model, texts, labels, whole.passes, lambda done: 1 - done)
        scores = {"the prompts' labels": evaluate(server.model)}
        for name, changes in STEPS.items():
            server.model.load_trained(start)
            self.settings = whole.model_copy(update={"client_texts": 0, **changes})
            super().teach(cohort, number)
            scores[name] = evaluate(server.model)
        logits, true = cohort.weighted_logits(tests[""].texts, centred=True), tests[""].labels
        scores["the centred ensemble itself"] = ranking_scores(log_odds(logits).numpy(), true) | {
            "accuracy": (logits.argmax(1).numpy() == true).mean().item()
        }
        return {f"{name}: {key}": s[key] for name, s in scores.items() for key in KEYS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    fixed = ["strategy.name=fedstg-plus", "data.score-on=validation", "tracking.report=false"]
    config = fedsyn.load_config(args.config, [*args.overrides, *fixed])
    name, table = "ablation:Ablation", config.strategy.tables.get("fedstg-plus", {})
    config = config.model_copy(update={"strategy": StrategyConfig(name=name, **{name: table})})
    with tempfile.TemporaryDirectory() as folder:
        figures = fedsyn.run(config, out=folder).rounds[-1]
    for title, figure in figures.items():
        if ": " in title:
            print(f"{title} {figure:.4f}")


if __name__ == "__main__":
    main()
