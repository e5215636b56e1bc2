"""The options that the user gave to `fedsyn init`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedsyn.config.schema import ProblemName

OPTIONS = {
    "labels": "--class",
    **{key: f"--{key}" for key in ("text", "label", "label-separator", "problem")},
    **{key: f"--{key}" for key in ("unlabelled", "encoding", "test")},
}
_SETTING = re.compile(r"""(?<![^ (])data\.([a-z-]+)(?: = \[?("(?:[^"\\]|\\.)*"|-?\d+)\]?)?""")


@dataclass(frozen=True, kw_only=True)
class Wishes:
    text: Sequence[str] = ()
    label: Sequence[str] = ()
    problem: ProblemName | None = None
    separator: str | None = None
    classes: Sequence[str] = ()
    unlabelled: Sequence[str] = ()
    encoding: str | None = None
    about: str | None = None
    strategy: str | None = None
    epsilon: float | None = None
    test: Path | None = None
    examples: Path | None = None

    @property
    def is_private(self) -> bool:
        return self.epsilon is not None


def with_options(message: str) -> str:
    """Name options in place of the keys of [data], since there is no config to correct yet."""

    def option(match: re.Match[str]) -> str:
        key, value = match.groups()
        return " ".join(filter(None, [OPTIONS[key], value])) if key in OPTIONS else match[0]

    return _SETTING.sub(option, message.replace("in data.labels", "with --class"))
