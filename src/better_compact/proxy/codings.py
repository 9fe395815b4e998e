"""Compressed bodies. They pass as they came, and only a copy is unpacked to be read."""

import zlib
from collections.abc import Callable

from better_compact.errors import InvalidInput
from better_compact.proxy.upstream import RawHeaders
from better_compact.store.disk import zstd

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_UNPACKERS: dict[str, Callable[[], Callable[[bytes, int], bytes]]] = {
    "identity": lambda: lambda data, _: data,
    "gzip": lambda: zlib.decompressobj(_GZIP_OR_ZLIB).decompress,
    "deflate": lambda: zlib.decompressobj(_GZIP_OR_ZLIB).decompress,
    "zstd": lambda: zstd.ZstdDecompressor().decompress,
}


def with_readable_codings(headers: RawHeaders) -> RawHeaders:
    """Accept-Encoding loses the codings in which the answer could not be read."""
    return [(name, _readable(value) if name == b"accept-encoding" else value) for name, value in headers]


def _readable(accepted: bytes) -> bytes:
    codings = accepted.decode("latin-1").split(",")
    kept = [each for each in codings if each.partition(";")[0].strip().lower() in _UNPACKERS]
    return ",".join(kept).strip().encode("latin-1") or b"identity"


class Unpacker:
    """Unpacks one body, piece by piece, up to `limit` bytes in all."""

    def __init__(self, coding: str | None, limit: int) -> None:
        self._coding = (coding or "identity").strip().lower()
        self._limit = self._room = limit
        self._unpack = _UNPACKERS[self._coding]() if self._coding in _UNPACKERS else None

    def __call__(self, piece: bytes) -> bytes:
        if self._unpack is None or self._room < 0:
            raise InvalidInput("A body is compressed in a way that cannot be read. Use gzip, deflate or zstd.")
        try:
            data = self._unpack(piece, self._room + 1)
        except (zlib.error, zstd.ZstdError, EOFError):
            raise InvalidInput(f"A body is not valid {self._coding}.") from None
        self._room -= len(data)
        if self._room < 0:
            raise InvalidInput(f"A body unpacks to more than {self._limit:,} bytes.")
        return data
