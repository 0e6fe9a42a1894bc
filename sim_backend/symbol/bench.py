"""The backend `symbol`."""

from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

from hil.link import Link
from sim_backend.symbol.link import SymbolLink
from sim_backend.symbol.settings import SymbolSettings


class SymbolBench(SymbolSettings):
    self_contained: ClassVar[bool] = True

    def open(self, seed: int) -> AbstractContextManager[Link]:
        return nullcontext(SymbolLink(self, seed))
