"""report.html: one file that runs no script and fetches nothing."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from fedsyn.privacy.accounting import round_up
from fedsyn.report import audit_findings as findings
from fedsyn.report import synthetic_sets
from fedsyn.report.classes import Classes
from fedsyn.report.drawing import Chart, capital
from fedsyn.report.rows import ReportedRun, Row
from fedsyn.report.tables import Verdict
from fedsyn.report.texts import text_of
from fedsyn.runs.held_out import MAX_LISTED, HeldOut
from fedsyn.runs.scores import IN_TABLES, problem_in, score_names, score_text
from fedsyn.utils.files import read_versioned

# The template is in this module because a Flower bundle carries no HTML files.
TEMPLATE = """\
{% macro cells_of(tag, cells, words=1) %}{% for cell in cells %}
<{{ tag }}{% if loop.index == words %} class="words"{% endif %}>{{ cell }}</{{ tag }}>
{%- endfor %}{% endmacro %}
{% macro table_of(header, lines) %}<div class="wide"><table>
<thead><tr>{{ cells_of("th", header) }}</tr></thead>
{% for cells in lines %}<tr><th scope="row">{{ cells[0] }}</th>{% for cell in cells[1:] %}
<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table></div>{% endmacro %}
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
       max-width: 1220px; margin: 2rem auto; padding: 0 1.25rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin: 0 } h2 { font-size: 1.15rem; margin: 2.2rem 0 .3rem }
p, ul { color: #4d5661; margin: .3rem 0 .7rem } ul { padding-left: 1.2rem; font-size: 13.5px }
img { max-width: 100% } summary { cursor: pointer; padding: .15rem 0 }
.wide { overflow-x: auto } details table { margin: .3rem 0 1rem 1rem }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums;
        overflow-wrap: normal }
th, td { padding: .3rem .42rem; text-align: right; border-bottom: 1px solid #e3e6ea }
td { white-space: nowrap } th[scope=row], .words { text-align: left; white-space: normal }
td.words { overflow-wrap: anywhere; min-width: 6em } .generated { white-space: pre-wrap }
thead th { border-bottom: 1.5px solid #1c2128; vertical-align: bottom }
#verdict table { width: 100%; margin-bottom: .8rem }
th[scope=rowgroup] { text-align: left; background: #eef2f6 }
.best { color: #0a6b3d; font-weight: 600 } .noise { color: #6a737d }
td.unit { white-space: normal }
</style>
<h1>{{ title }}</h1>
<p>{{ subtitle }}</p>

<section id="verdict"><h2>Verdict</h2><div class="wide"><table>
<thead><tr>{{ cells_of("th", verdict.header) }}</tr></thead>
{% for heading, lines in verdict.blocks %}<tbody>
<tr><th scope="rowgroup" colspan="{{ verdict.header | length }}">{{ heading }}</th></tr>
{% for cells in lines %}<tr><th scope="row">{{ cells[0] }}</th>{% for cell in cells[1:] %}
{% set kind = "noise" if "≈" in cell else "unit" if " per " in cell else "" %}
<td class="{{ 'best' if cell == 'best' else kind }}">{{ cell }}</td>
{% endfor %}</tr>{% endfor %}
</tbody>{% endfor %}
</table></div>
<ul>{% for note in notes %}<li>{{ note }}</li>{% endfor %}</ul></section>

{% if sets %}<section id="synthetic-sets"><h2>Synthetic data sets</h2>
<p>The Fréchet distance between the embeddings of synthetic texts and of scored rows; lower is
closer. Real text would score as in "Real to real", which compares two halves of those rows.
Compare distances only at the same sample size and embedder. Like the scores, they read the scored
rows without noise.</p>
{{ table_of(sets_header, sets) }}</section>{% endif %}

{% for heading, tables in audits %}
<section class="audit"><h2>Audit of {{ heading }}</h2>
{% for header, lines, warnings in tables %}{{ table_of(header, lines) }}
<ul>{% for warning in warnings %}<li>{{ warning }}</li>{% endfor %}</ul>{% endfor %}</section>
{% endfor %}

{% for chart, svg in charts %}
<section id="{{ chart.name }}"><h2>{{ chart.title }}</h2><p>{{ chart.caption }}</p>
<img alt="{{ chart.title }}" src="data:image/svg+xml;base64,{{ svg }}">
{% if chart.name == "clients" %}{% for heading, header, lines in clients %}
<details{% if loop.length == 1 %} open{% endif %}><summary>{{ heading }}</summary><table>
<thead><tr>{{ cells_of("th", header, 2) }}</tr></thead>
{% for cells in lines %}<tr>{{ cells_of("td", cells, 2) }}</tr>{% endfor %}
</table></details>
{% endfor %}{% endif %}
</section>
{% endfor %}

{% if held_out %}<section id="held-out"><h2>Is it worth it for each client?</h2>
<p>Each client's own held-out rows, from the client that gains least. Few rows say little.</p>
{% for heading, table in held_out %}
<details{% if loop.first %} open{% endif %}><summary>{{ heading }}: {{ table.verdict }}</summary>
<table><thead><tr>{{ cells_of("th", table.header | map("capital")) }}</tr></thead>
{% for cells in table.lines %}<tr>{{ cells_of("td", cells) }}</tr>{% endfor %}
</table></details>
{% endfor %}</section>{% endif %}

{% if classes %}<section id="classes">{% if is_multi_label %}<h2>Each label</h2>
<p>The global model on the scored rows. All the counts are in labels.csv in its run folder.</p>
{% else %}<h2>Each class</h2>
<p>The global model on the scored rows. The whole matrix is confusion.csv in its run folder.</p>
{% endif %}
{% for heading, table in classes %}
<details{% if loop.first %} open{% endif %}><summary>{{ heading }}: {{ table.scores }}</summary>
<div class="wide"><table><thead><tr>{{ cells_of("th", table.header) }}</tr></thead>
{% for cells in table.lines %}<tr>{{ cells_of("td", cells) }}</tr>{% endfor %}
</table></div></details>
{% endfor %}</section>{% endif %}

{% if samples %}<section id="texts"><h2>Sample texts</h2>
<p>From the last round, each with the label that its prompt asked for.</p>
{% for heading, texts in samples %}
<details{% if loop.first %} open{% endif %}><summary>{{ heading }}</summary><table>
{% for label, text in texts %}
<tr><td class="words">{{ label }}</td><td class="words generated">{{ text }}</td></tr>
{% endfor %}</table></details>
{% endfor %}</section>{% endif %}

<p>{{ versions }}</p>
</html>
"""


def page(
    rows: Sequence[Row],
    verdict: Verdict,
    notes: Sequence[str],
    charts: Sequence[tuple[Chart, bytes]],
) -> str:
    done = [row for row in rows if row.runs]
    runs = [run for row in done for run in row.runs]
    names = dict.fromkeys(row.strategy for row in rows)
    data = (run.config.data for run in runs)
    tasks = dict.fromkeys(
        Path(d.train).name if d.train else d.name or "the sites' files" for d in data
    )
    what = next(iter(names)) if len(names) == 1 else f"{len(names)} strategies"
    versions = runs[0].result["versions"] if runs else {}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters["capital"] = capital
    return environment.from_string(TEMPLATE).render(
        title=f"{what} on {', '.join(tasks)}" if tasks else what,
        subtitle=_subtitle(done),
        verdict=verdict,
        notes=notes,
        charts=[(chart, b64encode(svg).decode()) for chart, svg in charts],
        audits=list(_audits(done)),
        sets=synthetic_sets.table_rows(done),
        sets_header=synthetic_sets.HEADER,
        clients=list(_client_tables(done)),
        held_out=[(_heading(row), table) for row in done if (table := _held_out(row.runs[0]))],
        classes=[(_heading(row), own) for row in done if (own := Classes.of(row.runs[0]))],
        is_multi_label=all(problem_in(run.result) == "multi-label" for run in runs),
        samples=[
            (_heading(row), [(record["label"], text_of(record)) for record in samples])
            for row in done
            if (samples := row.runs[0].texts.samples)
        ],
        versions=", ".join(f"{name} {version}" for name, version in versions.items() if version),
    )


def _held_out(run: ReportedRun) -> HeldOut | None:
    return HeldOut.of(run.result, run.result.get("held_out", {}))


def _audits(rows: Sequence[Row]) -> Iterator[tuple[str, list[findings.Table]]]:
    for row, run in ((own, r) for own in rows for r in own.runs if r.folder.audit.is_file()):
        found = read_versioned(run.folder.audit, findings.FORMAT, "an audit's folder")
        yield row.full_name(f"seed {run.seed}"), findings.tables(found)


def _subtitle(rows: Sequence[Row]) -> str:
    """List what all runs have in common."""
    runs = [run for row in rows for run in row.runs]
    partitioned = [run for run in runs if run.is_partitioned]
    scored = {(run.result["data"]["test_rows"], run.config.data.score_on) for run in runs}
    facts = [
        {_counted(run.config.clients.count, "client") for run in partitioned},
        {_client_models(run) for run in partitioned},
        {_partition(run) for run in partitioned},
        {_counted(run.config.rounds, "round") for run in runs},
        {f"scored on {count:,} {split} rows" for count, split in scored},
    ]
    return " · ".join(fact.pop() for fact in facts if len(fact) == 1)


def _client_models(run: ReportedRun) -> str:
    recorded = [client["model"] for client in run.result["clients"]]
    names = recorded or [model.name for model in run.config.clients.models]
    return " and ".join(dict.fromkeys(Path(name).name for name in names))


def _partition(run: ReportedRun) -> str:
    if run.result.get("deployed") or run.config.data.sites:
        return "a file at each site"
    partition = run.config.partition
    if partition.column:
        return f"a client for each {partition.column}"
    skew = "Dirichlet" if partition.kind == "dirichlet" else "quantity skew,"
    return "IID" if partition.kind == "iid" else f"{skew} α = {partition.alpha:g}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _heading(row: Row) -> str:
    return row.full_name(f"seed {row.runs[0].seed}")


def _client_tables(rows: Sequence[Row]) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    for row in (row for row in rows if row.runs[0].has_clients):
        clients, guarantee = row.runs[0].result["clients"], row.guarantee
        if len(clients) > MAX_LISTED:  # Those that were scored come first.
            clients = sorted(clients, key=lambda client: client.get(row.runs[0].metric) is None)
        size = "Disclosed size" if guarantee.unit else "Rows"
        problem = problem_in(row.runs[0].result)
        keys, names = IN_TABLES[problem], score_names(problem)
        header = ["Client", "Model", size, *(capital(names[key]) for key in keys)]
        lines = [
            [str(client["id"]), client["model"], f"{client['examples']:,}"]
            + ["" if client.get(k) is None else score_text(k, client[k]) for k in keys]
            + ([round_up(client["epsilon"])] if row.is_private else [])
            for client in clients[:MAX_LISTED]
        ]
        shown = f" (the first {MAX_LISTED} of {len(clients):,})" * (len(clients) > MAX_LISTED)
        yield _heading(row) + shown, header + [f"ε per {guarantee.unit}"] * row.is_private, lines
