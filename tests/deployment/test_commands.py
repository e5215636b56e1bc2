import json
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import load_ssh_private_key, load_ssh_public_key

from fedsyn.client.site_ledger import Reservation, SiteLedger
from fedsyn.client.site_settings import SiteSettings
from fedsyn.deployment.gate import SUBMITTERS, is_let_through
from fedsyn.utils.errors import Declined, InputError

LIMIT = ["--max-epsilon", 0.3, "--max-delta", 1e-4]


@pytest.fixture
def site(fedsyn, tmp_path, site_files):
    assert fedsyn("deploy", "d", "--sites", 2, *LIMIT)[0] == 0
    shutil.copy(site_files[2], tmp_path / "d" / "site-1" / "data.csv")
    assert "sites/site-1.pub" in fedsyn("site", "init", "d/site-1")[1]
    return tmp_path / "d" / "site-1"


def test_a_site_alone_has_its_key_which_is_never_overwritten(site, fedsyn):
    def secrets():
        files = filter(Path.is_file, site.parent.rglob("*"))
        return {file: text for file in files if "PRIVATE KEY" in (text := file.read_text())}

    before = secrets()
    assert set(before) == {site / "site.key", site.parent / "server" / "server.key"}
    assert [stat.S_IMODE(path.stat().st_mode) for path in (site, *before)] == [0o700, 0o600, 0o600]
    public = (site / "site.key.pub").read_bytes()
    private = load_ssh_private_key((site / "site.key").read_bytes(), None)
    assert load_ssh_public_key(public) == private.public_key()

    assert "never overwritten" in fedsyn("deploy", "d", "--sites", 2)[2]
    assert fedsyn("site", "init", site)[0] == 0
    assert secrets() == before and (site / "site.key.pub").read_bytes() == public
    assert "/opt/fedsyn/site-1/start.sh" in (site / "fedsyn-site-1.service").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--address", 'a"\nb:1'], "HOST:PORT"),
        (["--name", "a b"], "--name takes"),
        (["--max-epsilon", 1], "together"),
        (["--max-epsilon", "inf", "--max-delta", 0.1], "finite"),
        (["--sites", 0], "from 1 to"),
        (["--add-site", 2], "--sites for a new deployment"),
        (["--bundle"], "with --model"),
        (["--model", "a"], "add --bundle"),
        (["--bundle", "--model", "a/m", "--model", "b/m"], "two share one"),
    ],
)
def test_a_bad_deployment_writes_nothing(fedsyn, tmp_path, options, message):
    status, _, err = fedsyn("deploy", "d", "--sites", 2, *options)
    assert status == 2 and message in err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("address", ["fl.example.org:8123", "192.0.2.1:8000"])
def test_an_added_site_is_as_if_written_with_the_others(fedsyn, tmp_path, address):
    fedsyn("deploy", "d", "--sites", 2, "--address", address, *LIMIT)
    written = (added := tmp_path / "d" / "site-1").rename(tmp_path / "written")
    assert fedsyn("deploy", "d", "--add-site", 1, *LIMIT)[0] == 0
    ours, theirs = ({f.name: f.read_bytes() for f in own.iterdir()} for own in (added, written))
    assert ours == theirs
    assert "has a site 1 already" in fedsyn("deploy", "d", "--add-site", 1)[2]
    assert "is no deployment" in fedsyn("deploy", "e", "--add-site", 1)[2]


def test_a_site_checks_itself_and_a_run(site, fedsyn, toy_config, models, tmp_path):
    assert "must list its `labels`" in fedsyn("site", "check", site)[2]
    with (site / "site.toml").open("a") as file:
        file.write(f'models = "{models}"\nlabels = ["positive"]\n')
    status, out, _ = fedsyn("site", "check", site)
    assert status == 0 and "40 rows" in out and "positive 40" in out and "ε = 0.3" in out
    run = tmp_path / "run.toml"
    run.write_text(f'extends = "{toy_config}"\n[data]\nlabels = ["negative", "positive"]\n')
    assert "the run is not private" in fedsyn("site", "check", site, "--config", run)[2]
    run.write_text(run.read_text() + "[privacy]\nepsilon = 0.25\nnoise-multiplier = 99\n")
    assert "set aside ε = 0.25" in fedsyn("site", "check", site, "--config", run)[1]
    assert json.loads(fedsyn("site", "status", site, "--json")[1])["runs"] == []

    with (site / "data.csv").open("a") as file:
        file.write("a,b,neutral\n")
    assert "line 42: the label 'neutral'" in fedsyn("site", "check", site, "--config", run)[2]
    (site / "site.key").chmod(0o644)
    assert "chmod 600" in fedsyn("site", "check", site)[2]


def test_reservations_add_up_exactly_and_a_torn_line_hides_no_release(site, fedsyn):
    ledger = SiteLedger(SiteSettings.read(site))
    for run, epsilon in (("a", 0.1), ("a", 0.1), ("b", 0.2)):
        ledger.reserve(Reservation(run, "fedstg", epsilon, 1e-5, "example"))
        ledger.record_release(run, "logits", 1234)
        with (site / "state" / "releases.jsonl").open("a") as file:
            file.write('\n{"format": 1, "ru')
    with pytest.raises(Declined, match="budget does not cover the run"):
        ledger.reserve(Reservation("c", "fedstg", 1e-9, 1e-9, "example"))
    out = fedsyn("site", "status", site)[1]
    assert "ε = 0 and δ = 8e-05 left" in out and out.count("1,234") == 3


@pytest.mark.parametrize("name", ["/etc", "../d", "d/site-1", "..", "a/b/c"])
def test_the_server_names_no_folder_outside_the_sites_models(site, name):
    (site / "models").mkdir()
    settings = SiteSettings.read(site).model_copy(
        update={"models": site / "models", "max_epsilon": None}
    )
    with pytest.raises(InputError, match="no copy"):
        settings.copy_of(name)


@pytest.mark.parametrize(
    ("address", "path", "is_let"),
    [
        ("192.0.2.9", "/v1/fleet/pull-messages", True),
        ("192.0.2.9", "/v1/control/start-run", False),
        ("198.51.100.7", "/v1/control/start-run", True),
        ("127.0.0.1", "/v1/control/start-run", True),
    ],
)
def test_only_submitters_reach_more_than_a_site_needs(monkeypatch, address, path, is_let):
    monkeypatch.setenv(SUBMITTERS, "198.51.100.0/24")
    assert is_let_through({"type": "http", "path": path, "client": (address, 1)}) == is_let


def test_an_unknown_federation_is_refused(fedsyn, toy_config, tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))
    for name in ("nowhere", "local"):
        status, _, err = fedsyn("run", toy_config, "--federation", name)
        assert status == 2 and "names no deployed SuperLink" in err


def test_the_client_app_starts_without_pytorch():
    code = "import sys, client_app, fedsyn.protocol.masking; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
