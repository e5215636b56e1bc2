"""What a site's processes agree on. They all run in the site's folder."""

import os
from pathlib import Path

KEY, AUTHORITY = "site.key", "ca.crt"
HOME = Path("flwr")
NODE_CONFIG = HOME / "node-config.toml"
SECRET = HOME / "superexec.secret"  # without it, any local user could claim the site's requests
FATAL = os.EX_CONFIG  # the exit status after which starting again would not help
