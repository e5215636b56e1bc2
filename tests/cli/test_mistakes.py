"""Ordinary mistakes: one line that names the cause, status 2, and nothing written."""

import shlex

import pytest

FILES = {
    "one.csv": "text,label\na,x\nb,x\n",
    "several.csv": 'text,label\na,x\nb,y\nc,"x, y"\n',
    "unseen.csv": "text,label\na,neutral\n",
    "glue.csv": "text,label\na,-1\n",
    "ragged.csv": "text,label\na,b,c\n",
    "empty.csv": "",
    "old.xls": "",
    "broken.toml": "rounds = ",
    **{f"deep{n}.toml": f'extends = "deep{n + 1}.toml"' for n in range(40)},
}
MISTAKES = {
    "run TOY data.label=stars": "has no column 'stars'",
    "run TOY data.text=label": "both data.text and data.label",
    """run TOY 'data.label=["a", "b"]'""": "multi-label",
    "run TOY data.train=missing.csv": "There is no file",
    "run TOY data.train=~nobody-at-all/a.csv": "There is no file",
    "run TOY data.train=one.csv": "1 distinct label",
    "run TOY data.train=several.csv": "lists of labels",
    "run TOY data.train=ragged.csv": "line 2: 3 fields",
    "run TOY data.train=empty.csv": "is empty",
    "run TOY data.train=old.xls": "save it as",
    "run TOY data.test=unseen.csv": "'neutral' is not among the task's",
    "run TOY data.test=glue.csv": "unlabelled rows",
    "run TOY data.name=sst": "Did you mean 'sst2'",
    "run TOY data.max-length=5000": "lower it",
    "run TOY partition.alpha=-1": "greater than 0",
    "run TOY partition.column=site": "which partition.column names",
    "run TOY clients.count=401": "only 400 training rows",
    "run TOY clients.count=1000000": "100000",
    "run TOY clients.learning-rate=fast": "should be a valid number",
    "run TOY clients.class-weights.postive=2": "Did you mean 'positive'",
    "run TOY clients.class-weights.positive=-2": "greater than 0",
    "run TOY clients.class-weights=balanced privacy.epsilon=1": "outside ε",
    "run TOY privacy.epsilon=1": "List every label in data.labels",
    "run TOY server.model=/no/such/folder": "Cannot open the model",
    "run TOY strategy.name=fedavgg": "Did you mean 'fedavg'",
    "run TOY strategy.name=fedavg": "are heterogeneous",
    "run TOY generator.top_k=5": "Did you mean 'generator.top-k'",
    "run TOY prompt.user=Write": "{label}",
    "run TOY rounds 2": "KEY=VALUE",
    "run TOY --out one.csv/run": "Cannot create the run folder",
    "run quikstart": "Did you mean 'quickstart'",
    "run broken.toml": "not valid TOML",
    "run one.csv": "fedsyn init",
    "run deep0.toml": "32 files deep",
    "init missing.csv": "There is no file",
    "init one.csv": "name one with --",
    "init several.csv --text text --label label --class x --class y": "and --label-separator",
    "predict . one.csv": "not a run folder",
    "report .": "no run folder",
}


@pytest.mark.parametrize(("command", "cause"), MISTAKES.items(), ids=list(MISTAKES))
def test_a_mistake_is_one_line_and_status_2(fedsyn, toy_config, tmp_path, command, cause):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    status, out, err = fedsyn(*(toy_config if w == "TOY" else w for w in shlex.split(command)))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert {file.name for file in tmp_path.iterdir()} == FILES.keys()
