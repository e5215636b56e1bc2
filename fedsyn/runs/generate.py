"""`fedsyn generate`: more texts from a run's generator. This is post-processing, and costs no ε."""

import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from safetensors import SafetensorError

from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import in_words
from fedsyn.runs.progress import Progress
from fedsyn.runs.saved_generator import SavedGenerator
from fedsyn.utils.errors import InputError
from fedsyn.utils.importing import heavy_imports
from fedsyn.utils.row_writer import Rows, new_file
from fedsyn.utils.seeds import derive_seed, random_stream

if TYPE_CHECKING:
    from fedsyn.generation.generator import Generator, Sample

MAX_TEXTS = 10**7


class Generation:
    """Creating it checks the request, and `write` does the long work."""

    def __init__(
        self,
        folder: RunFolder,
        count: int,
        labels: Sequence[str] = (),
        balanced: bool = False,
        seed: int | None = None,
        overrides: Sequence[str] = (),
    ) -> None:
        if not (isinstance(count, int) and 1 <= count <= MAX_TEXTS):
            raise InputError(f"The count must be a whole number from 1 to {MAX_TEXTS:,}.")
        self.folder, self.saved = folder, SavedGenerator.of(folder, overrides)
        # Each call is to give new texts. No seed repeats the run's, whose streams have other names.
        self.seed = secrets.randbits(32) if seed is None else seed
        cells = self.saved.cells(count, labels or self.saved.labels * balanced)
        # They are shuffled, so that a job that is stopped early has the right proportions too.
        self.cells = random_stream(self.seed, "more texts").permutation(cells)
        self.guarantee = in_words(self.saved.result)

    def file(self, path: Path) -> AbstractContextManager[Callable[[Rows], None]]:
        path = Path(os.path.expanduser(path))  # noqa: PTH111
        if path.resolve().is_relative_to(self.folder.path.resolve()):
            raise InputError(f"A run folder is never changed; name a file outside it, not {path}.")
        return new_file(path)

    def write(self, add: Callable[[list[Record]], None]) -> int:
        """Hand each batch of rows to `add`, and return how many there were."""
        with heavy_imports():
            from fedsyn.runtime.devices import explaining_memory
        total, size = len(self.cells), self.saved.config.generator.batch_size
        with self._open() as (generator, watch):
            _say(f"Generating {total:,} texts with the seed {self.seed}.\n{self._terms()}")
            if (agreement := self.saved.prompt_agreement) is not None:
                _say(
                    "Note: each text has the label that it was prompted for, whereas the run's "
                    "synthetic.csv has labels that the clients' scores corrected. The two agreed "
                    f"for {agreement:.1%} of the run's last texts."
                )
            sentences = generator.prompts.sentences
            unit = "texts" if sentences == 1 else "sentences"
            progress = Progress("Generated", total * sentences, unit)

            def advance(amount: int) -> None:
                watch()
                progress.advance(amount)

            for start in range(0, total, size):
                cells = self.cells[start : start + size].tolist()
                seed = derive_seed(self.seed, "more texts", start)
                with explaining_memory("generating", "Lower generator.batch-size"):
                    add(list(map(self._row, generator.write(len(cells), seed, advance, cells))))
            tally = generator.end_round()
        if tally.dropped:
            _say(
                f"Note: {tally.dropped:,} of the {total:,} texts are missing, since too many were "
                "unusable. Raise generator.max-replaced to try again more often."
            )
        return tally.kept

    def _terms(self) -> str:
        result = self.saved.result
        if result["epsilon"] is None:
            return "Privacy: no guarantee. The texts can reveal the run's training rows."
        if result["privacy"]["reproducible"]:
            return f"Privacy: {self.guarantee}."
        return f"Privacy: {self.guarantee}. That covers the run and any number of these texts."

    def _row(self, sample: "Sample") -> Record:
        """It has the columns of the run's synthetic.csv."""
        saved, columns = self.saved, self.saved.result["data"]["text_columns"]
        return {
            **{key: " ".join(own.split()) for key, own in zip(columns, sample.text, strict=True)},
            **saved.tuned.codes.values(sample.label),
            **({} if saved.prompts else {"perplexity": sample.perplexity}),
            **{"epsilon": saved.result["epsilon"], "guarantee": self.guarantee},
        }

    @contextmanager
    def _open(self) -> Iterator[tuple["Generator", Callable[[], None]]]:
        with heavy_imports():
            from fedsyn.runtime.placement import Placement

            spec = self.saved.spec(len(self.cells))
        placement = Placement.of(self.saved.config)
        if missing_requirements := spec.missing_requirements():
            raise InputError("\n".join(missing_requirements))
        if spec.settings.backend == "vllm":
            _say("Starting vLLM, which can take minutes.")
        try:
            with _scratch() as logs, spec.open(placement, self.seed, uuid4().hex, logs) as opened:
                yield opened
        except SafetensorError as error:
            raise InputError(
                f"The generator's weights are damaged ({error}). Copy {self.folder.path} again."
            ) from None


@contextmanager
def _scratch() -> Iterator[Path]:
    """Yield a temporary folder. After an error it stays if it has a log, which that may name."""
    folder, is_needed = Path(tempfile.mkdtemp(prefix="fedsyn-")), False
    try:
        yield folder
    except Exception:
        is_needed = any(folder.iterdir())
        raise
    finally:
        if not is_needed:
            shutil.rmtree(folder)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
