import json

from fedsyn.runs.folder import RunFolder


class FinishedRun(RunFolder):
    def lines(self, name):
        return [json.loads(line) for line in (self.path / name).read_text().splitlines()]

    def numbers(self, *also_ignored):
        """All that a run computed: its figures, its texts and every weight, but no timing."""
        ignored = {"seconds", "seconds_saved", "run_id", "server_threads", "peak_memory_bytes"}
        ignored.update(["code", *also_ignored])
        records = [self.read_result(), *self.lines("metrics.jsonl"), *self.read_texts()]
        weights = {
            f.relative_to(self.path): f.read_bytes() for f in self.path.rglob("*.safetensors")
        }
        return _without(ignored, records), weights


def _without(keys, value):
    if isinstance(value, dict):
        return {key: _without(keys, item) for key, item in value.items() if key not in keys}
    return [_without(keys, item) for item in value] if isinstance(value, list) else value
