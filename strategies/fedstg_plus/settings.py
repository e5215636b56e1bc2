"""The keys of [strategy.fedstg-plus]."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from fedsyn import Count, NonNegativeInt, Settings, Share

STORED_KEYS = {"centre", "rarity", "kept-texts", "borrow-below"}


class FedSTGPlusSettings(Settings):
    centre: Literal["rows", "texts", "none"] = "rows"
    """A client's label prior is estimated on these; a private run uses `texts` for `rows`."""
    splices: NonNegativeInt = 2000
    """Clients score this many recombined spans a round, beside the generated texts."""
    final_splices: NonNegativeInt = 36_000
    """They score this many in the last round, whose ensemble is the best."""
    words: NonNegativeInt = 0
    """That round adds up to this many words of the global model's vocabulary as texts."""
    swaps: Annotated[float, Field(ge=0, le=1)] = 0.5
    """This fraction of a splice's words is replaced by nearest neighbours."""
    kept_texts: NonNegativeInt = 4096
    """This many generated texts of earlier rounds are used again."""
    passes: Count = 2
    """The global model distils for this many epochs."""
    client_texts: NonNegativeInt = 4096
    """Each client distils on this many texts."""
    held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """A client chooses its last model on this fraction of its rows; 0 keeps every distillation."""
    borrowed_texts: NonNegativeInt = 0
    """Clients may use this many splices as synthetic negatives, and then send label counts."""
    borrow_below: Share = 0.05
    """They do so when their label diversity, from 0 to 1, is below this."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, table: Any) -> Any:
        """A stored config spells out every key, and in format 1 it has two removed options."""
        if not (isinstance(table, dict) and table.keys() >= STORED_KEYS):
            return table
        centre = "texts" if table["centre"] == "jumbles" else table["centre"]
        return {key: value for key, value in table.items() if key != "rarity"} | {"centre": centre}
