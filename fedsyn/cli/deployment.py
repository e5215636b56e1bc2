"""The commands for a deployment's server: `deploy`, `serve` and `status`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedsyn.cli.options import JsonOption
from fedsyn.utils.errors import InputError

app = typer.Typer()

ServerFolder = Annotated[Path, typer.Argument(help="A deployment's server folder.")]
NEXT_STEPS = (
    "At each site, run `fedsyn site init` in its folder, and save the site.key.pub that it writes "
    "as server/sites/site-<id>.pub. Then start server/start.sh on the server. At each "
    "site, edit site.toml, run `fedsyn site check`, and start start.sh."
)


@app.command()
def deploy(
    out: Annotated[Path, typer.Argument(help="A new folder, or a deployment to add to.")],
    sites: Annotated[int | None, typer.Option(help="A new deployment's number of sites.")] = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where sites reach the server; 127.0.0.1:8000."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The name to give to --federation; by default, sites.")
    ] = None,
    max_epsilon: Annotated[float | None, typer.Option(help="Each site's limit on ε.")] = None,
    max_delta: Annotated[float | None, typer.Option(help="Each site's limit on δ.")] = None,
    add_site: Annotated[
        int | None, typer.Option(metavar="ID", help="Add this site's folder to the deployment.")
    ] = None,
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Write wheels and models for sites without internet.")
    ] = False,
    model: Annotated[
        list[str] | None, typer.Option(help="A model for the bundle. May be repeated.")
    ] = None,
) -> None:
    """Write a deployment: a folder for the server and one for each site."""
    from fedsyn.deployment import scaffold
    from fedsyn.deployment.bundle import check_bundle, write_bundle

    out, models = out.expanduser().resolve(), list(dict.fromkeys(model or []))
    if sites is not None and add_site is not None:
        raise InputError("Give --sites for a new deployment, or --add-site for an existing one.")
    if sites is None and (address or name):
        raise InputError("--address and --name go with --sites; a deployment keeps its own.")
    if sites is None and add_site is None and not (bundle and (out / "server").is_dir()):
        raise InputError("Give --sites, or else --add-site or --bundle for an existing deployment.")
    if models and not bundle:
        raise InputError("--model names a model for the bundle; add --bundle.")
    if bundle:
        check_bundle(models)
    if sites is not None:
        place = "127.0.0.1:8000" if address is None else address, "sites" if name is None else name
        scaffold.Deployment(sites, *place, max_epsilon, max_delta).write(out)
        print(f"Wrote {out}. {NEXT_STEPS}")
    if add_site is not None:
        print(f"Wrote {scaffold.add_site(out, add_site, max_epsilon, max_delta)}. {NEXT_STEPS}")
    if bundle:
        write_bundle(out / "bundle", models)
        print(f"Wrote {out / 'bundle'}. At a site, first run `bundle/install.sh SITE_FOLDER`.")


@app.command()
def serve(folder: ServerFolder) -> None:
    """Run a deployment's SuperLink, with TLS, for the sites whose keys it has."""
    from fedsyn.deployment.serving import serve as serve_sites

    serve_sites(folder)


@app.command()
def status(folder: ServerFolder = Path(), as_json: JsonOption = False) -> None:
    """Show which sites are connected, each run's round, and why a site declined."""
    from fedsyn.deployment import overview

    facts = overview.status(folder)
    print(json.dumps(facts, indent=2) if as_json else overview.describe(facts))
