"""Who has dropped out of a round, and whether it can go on without them."""

from collections.abc import Callable, Iterable

from fedsyn.runs.folder import Record
from fedsyn.utils.errors import RunError


class DropoutTracker:
    """A client that misses one exchange is asked nothing more until the next round."""

    def __init__(self, minimum: int | None, say: Callable[[str], None]) -> None:
        self.minimum, self._say = minimum, say
        self.missing: dict[int, str] = {}
        self._expected: set[int] = set()

    def expect(self, ids: Iterable[int]) -> None:
        self._expected.update(ids)

    def is_needed(self, id: int) -> bool:
        if self.minimum is None:
            return True
        others = self._expected - self.missing.keys() - {id}
        return id in self._expected and len(others) < self.minimum

    def fewest_of(self, count: int) -> int:
        """Return the threshold of a secure sum, below which nothing is unmasked."""
        return max(min(self.minimum or count, count), count // 2 + 1)

    def shares_among(self, count: int) -> int:
        """One client may see the result and know its own noise, so the others must add it all."""
        return self.fewest_of(count) - 1

    def miss(self, id: int, report: str) -> None:
        if self.minimum is None:
            raise RunError(report)
        if self.is_needed(id):
            raise RunError(f"{report} That leaves fewer than clients.min-replies = {self.minimum}.")
        self.missing[id] = report
        self._say(f"Note: {report} The round goes on without it.")

    def end_round(self) -> list[Record]:
        records = [{"id": id, "reason": self.missing[id]} for id in sorted(self.missing)]
        self.missing, self._expected = {}, set()
        return records
