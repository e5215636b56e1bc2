"""From a file's bytes to its lines of text."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import chardet

from fedsyn.data import limits
from fedsyn.utils.errors import InputError

UTF8 = "utf-8"
SAMPLE_BYTES = 200_000
HEAD_LINES, HEAD_CHARACTERS = 1000, 2_000_000
_UNDECODED = re.compile("[\udc80-\udcff]")


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def sample_of(blocks: Iterable[bytes]) -> bytes:
    """Gather lines that tell encodings apart. ASCII ones do not, however many come first."""
    sample = bytearray()
    for block in blocks:
        if is_wide(block) and not sample:
            return block
        if not block.isascii():
            sample += b"".join(line + b"\n" for line in block.splitlines() if not line.isascii())
        if len(sample) >= SAMPLE_BYTES:
            break
    return bytes(sample)


def encoding_of(sample: bytes, declared: str | None) -> str:
    """Name a sample's encoding. `declared` is that of text which is not Unicode."""
    if not is_wide(sample):
        lines = sample.decode(errors="surrogateescape").split("\n")[:-1]
        # One broken line is an error in a UTF-8 file, and chardet would misread all the others.
        if 2 * sum(not _UNDECODED.search(line) for line in lines) >= len(lines):
            return UTF8 if lines or not declared or is_unicode(declared) else codec_name(declared)
        if declared and not is_unicode(declared):
            return codec_name(declared)
    found = chardet.detect(sample, prefer_superset=True, compat_names=False)
    return codec_name(found["encoding"] or UTF8)


def is_unicode(encoding: str) -> bool:
    return codec_name(encoding).startswith("utf-")


def codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(f"{encoding!r} is not a text encoding, such as utf-8 or cp1251.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def notes_on(source: object, encoding: str, declared: str | None) -> list[str]:
    if is_unicode(encoding) or (declared and not is_unicode(declared)):
        return []
    return [f"{source}: not UTF-8, so read as {encoding}. If that garbles it, name its encoding."]


def decoded_lines(file: Any, source: object, encoding: str) -> Iterator[str]:
    """Yield a file's lines with Unix line ends. A line that is too long comes in pieces."""
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    pieces = iter(partial(text.readline, limits.MAX_ROW_CHARACTERS + 1), "")
    number = 0
    try:
        for number, line in enumerate(pieces, start=1):  # noqa: B007
            if not line.isascii():
                if _UNDECODED.search(line):
                    raise UnicodeError
                line = line.removeprefix("\ufeff")
            yield line.replace("\0", "")  # fixed-width exports pad texts with it
    except UnicodeError:
        raise InputError(
            f"{source}, line {max(number, 1)}: not {encoding.upper()}. Save the whole file as "
            "UTF-8, or name its encoding in data.encoding."
        ) from None


@dataclass(frozen=True)
class TextFile:
    """A file that can be read many times, line by line. Unless `bounded`, it may have any size."""

    path: Path
    declared: str | None
    bounded: bool

    @cached_property
    def encoding(self) -> str:
        return encoding_of(sample_of(_blocks(self.path, self.bounded)), self.declared)

    @cached_property
    def head(self) -> list[str]:
        """The first lines, which tell the layout."""
        lines, size = [], 0
        for line in self.pieces():
            lines.append(line)
            if (size := size + len(line)) > HEAD_CHARACTERS or len(lines) == HEAD_LINES:
                break
        return lines

    def pieces(self) -> Iterator[str]:
        size = 0
        with opened(self.path) as file:
            for count, piece in enumerate(decoded_lines(file, self.path, self.encoding), start=1):
                if self.bounded and (size := size + len(piece)) > limits.MAX_TEXT_BYTES:
                    raise limits.too_much_text(self.path)
                if self.bounded and count > limits.MAX_CELLS:
                    raise limits.too_large(self.path, f"{limits.MAX_CELLS:,} lines")
                yield piece

    def lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(self.pieces(), start=1):
            if len(line) > limits.MAX_ROW_CHARACTERS:
                raise limits.too_long(self.path, number)
            yield number, line


def is_wide(raw: bytes) -> bool:
    """UTF-16 and ISO-2022 write other scripts in bytes that may all be valid ASCII."""
    marks = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
    return raw.startswith(marks) or raw.count(0) > len(raw) / 50 or b"\x1b$" in raw


def _blocks(path: Path, bounded: bool) -> Iterator[bytes]:
    with opened(path) as file:
        while block := file.read(SAMPLE_BYTES) + file.readline(SAMPLE_BYTES):
            if bounded and file.tell() > limits.MAX_TEXT_BYTES:
                raise limits.too_much_text(path)
            yield block
