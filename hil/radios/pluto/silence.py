"""Powers transmitters down from outside a run."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

from hil.errors import BenchError
from hil.radios.pluto.addresses import normalize_uri
from hil.radios.pluto.connection import Connection
from hil.radios.pluto.library import load_libiio
from hil.radios.pluto.locks import lock_radio


def silence_radios(uris: Mapping[str, str], *, force: bool = False) -> dict[str, BenchError | None]:
    """Silence each radio independently of the others.

    Args:
        uris: Each radio's URI, by name.
        force: Whether to also silence a radio whose lock a running process holds.

    Returns:
        Each radio's error, or None if it was silenced, by name.
    """

    def silence_radio(name: str) -> BenchError | None:
        try:
            lock = nullcontext() if force else lock_radio(normalize_uri(uris[name]), name)
            with lock, closing(Connection(name, uris[name])) as connection:
                connection.silence()
        except BenchError as error:
            return error
        return None

    load_libiio()
    with ThreadPoolExecutor(max(1, len(uris))) as pool:
        return dict(zip(uris, pool.map(silence_radio, uris), strict=True))
