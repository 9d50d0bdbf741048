"""Dask sources. This module connects to a scheduler, and can be imported without Dask."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eigenaxis.errors import OptionError, import_extra
from eigenaxis.io import Selection
from eigenaxis.sources.base import Source
from eigenaxis.sources.file import create_file_source

_TIMEOUT_SECONDS = 10


@contextmanager
def open_on_cluster(data: Any, selection: Selection, address: str) -> Iterator[Source]:
    """Connect to the scheduler at ``address``, and yield a source for files on shared storage."""
    distributed = import_extra("distributed", "dask")
    from eigenaxis.sources.dask.collections import DaskFileSource

    source = DaskFileSource(create_file_source(data, selection))
    try:
        client = distributed.Client(address, timeout=_TIMEOUT_SECONDS)
    except OSError, ValueError:
        raise OptionError(
            f'There is no Dask scheduler at "{address}". Start one with "dask scheduler", and '
            "pass the address that it prints."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_TIMEOUT_SECONDS)
        except TimeoutError:
            raise OptionError(
                f'The scheduler has no workers. Start some with "dask worker {address}".'
            ) from None
        yield source
