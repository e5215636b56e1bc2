"""The `fedsyn site` commands."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedsyn.cli.options import JsonOption
from fedsyn.config.load import load_config

app = typer.Typer(help="Set up, check, start and audit a site.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(help="The site's folder, with its site.toml.")]


@app.command()
def check(
    folder: Folder = Path(),
    config: Annotated[
        str | None, typer.Option(help="Also check whether the site would join this run.")
    ] = None,
) -> None:
    """Read the site's settings, files and ledger, and send nothing."""
    from fedsyn.deployment.inspection import check_site

    print(check_site(folder, load_config(config) if config else None))


@app.command()
def start(folder: Folder = Path()) -> None:
    """Connect to the server, and answer it until stopped."""
    from fedsyn.deployment.starting import start_site

    start_site(folder)


@app.command()
def status(folder: Folder = Path(), as_json: JsonOption = False) -> None:
    """Show the remaining budget, each run, and everything that has left the site."""
    from fedsyn.client.site_settings import SiteSettings
    from fedsyn.deployment import inspection

    facts = inspection.status(SiteSettings.read(folder))
    print(json.dumps(facts, indent=2) if as_json else inspection.describe(facts))


@app.command()
def init(folder: Folder = Path()) -> None:
    """Make the site's key and start its ledger, unless it has them."""
    from fedsyn.client.site_settings import SiteSettings
    from fedsyn.deployment.scaffold import initialise_site

    public, id = initialise_site(folder), SiteSettings.read(folder).id
    print(
        f"Send {public} to the server's operator, who saves it as server/sites/site-{id}.pub. "
        "site.key is private, and stays here."
    )
