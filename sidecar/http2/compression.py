"""HPACK (RFC 7541), for the two directions of one connection.

The tables are here, and hold the very fields that pass through. So a field that was seen before costs one
lookup and no memory, where a library's codec would copy it in and out. jh2 supplies what never changes: the
static table and the Huffman code.
"""

from typing import Final, cast

from jh2 import _hazmat

from sidecar.http2.frames import (
    COMPRESSION_ERROR,
    DEFAULT_TABLE_BYTES,
    ENHANCE_YOUR_CALM,
    FIELD_OVERHEAD_BYTES,
    LARGEST,
    ConnectionFault,
)

# Name, value, and whether it must never be put in a table. Compiled code copies a tuple whose type it knows,
# so the tables call them objects.
Field = tuple[bytes, bytes, bool]

# The first bits of each representation. The bits below them begin an integer.
INDEXED: Final = 0x80
INCREMENTAL: Final = 0x40
TABLE_SIZE: Final = 0x20
NEVER_INDEXED: Final = 0x10
NOT_INDEXED: Final = 0x00
HUFFMAN: Final = 0x80  # of a string

LAST_STATIC: Final = 61
MOST_SENT_ENTRIES: Final = 64  # so that every index takes one byte
_LONGEST_INTEGER_BITS: Final = 28

_BYTES: Final = [bytes([number]) for number in range(256)]
_decode_alone: Final = _hazmat.Decoder(LARGEST).decode  # of blocks that leave its table empty
_STATIC: Final = cast("list[object]", _decode_alone(b"".join(_BYTES[INDEXED + 1 :][:LAST_STATIC]), True))
_STATIC_FIELDS: Final = {field: _BYTES[INDEXED + 1 + at] for at, field in enumerate(_STATIC)}
_STATIC_NAMES: Final = {cast("Field", field)[0]: at + 1 for at, field in reversed(list(enumerate(_STATIC)))}
# These seldom come twice, so they would only push the others out of the table.
_SELDOM_REPEATED: Final = frozenset([b":path", b"content-length", b"etag", b"traceparent"])


def _size(entry: object) -> int:
    name, value, _ = cast("Field", entry)
    return len(name) + len(value) + FIELD_OVERHEAD_BYTES


class Decoder:
    def __init__(self, most_decoded_bytes: int) -> None:
        self._most_decoded_bytes = most_decoded_bytes
        self._entries: list[object] = []  # the newest first
        self._used_bytes = 0
        self._table_bytes = DEFAULT_TABLE_BYTES
        self._at = 0  # in the block

    def decode(self, block: bytes) -> list[Field]:
        fields: list[object] = []
        self._at, left = 0, self._most_decoded_bytes
        try:
            while self._at < len(block):
                first = block[self._at]
                if first >= INDEXED:
                    field = self._entry(self._integer(block, INDEXED - 1))
                elif first >= INCREMENTAL:
                    field = self._literal(block, INCREMENTAL - 1, False)
                    self._entries.insert(0, field)
                    self._used_bytes += _size(field)
                    self._evict()
                elif first < TABLE_SIZE:
                    field = self._literal(block, NEVER_INDEXED - 1, first >= NEVER_INDEXED)
                else:
                    self._table_bytes = self._integer(block, TABLE_SIZE - 1)
                    if fields or self._table_bytes > DEFAULT_TABLE_BYTES:
                        raise IndexError
                    self._evict()
                    continue
                left -= _size(field)
                if left < 0:
                    raise ConnectionFault(ENHANCE_YOUR_CALM, "a head is far above the limit on its size")
                fields.append(field)
        except (_hazmat.HPACKError, IndexError):
            raise ConnectionFault(COMPRESSION_ERROR, "a head is not valid HPACK") from None
        return cast("list[Field]", fields)

    def _entry(self, index: int) -> object:
        if not index:
            raise IndexError
        return _STATIC[index - 1] if index <= LAST_STATIC else self._entries[index - LAST_STATIC - 1]

    def _evict(self) -> None:
        while self._used_bytes > self._table_bytes:
            self._used_bytes -= _size(self._entries.pop())

    def _literal(self, block: bytes, mask: int, is_secret: bool) -> object:
        index = self._integer(block, mask)
        name = cast("Field", self._entry(index))[0] if index else self._string(block)
        return name, self._string(block), is_secret

    def _string(self, block: bytes) -> bytes:
        began_at = self._at
        length = self._integer(block, HUFFMAN - 1)
        self._at = end = self._at + length
        if end > len(block):
            raise IndexError
        if block[began_at] < HUFFMAN:
            return block[end - length : end]
        as_field = _BYTES[NOT_INDEXED + 1] + block[began_at:end]  # under any name
        return cast("list[Field]", _decode_alone(as_field, True))[0][1]

    def _integer(self, block: bytes, mask: int) -> int:
        at = self._at
        value, shift = block[at] & mask, 0
        has_more = value == mask
        while has_more:
            if shift == _LONGEST_INTEGER_BITS:
                raise IndexError
            at += 1
            value += (block[at] & 127) << shift
            shift, has_more = shift + 7, block[at] > 127
        self._at = at + 1
        return value


class Encoder:
    """It uses no Huffman coding, which would cost the reader too.

    It may forget an entry before the peer does, which leaves the indexes of the newer ones as they are.
    """

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}  # of the entries, in the order in which they were added
        self._added = self._used_bytes = 0
        self._table_bytes = DEFAULT_TABLE_BYTES
        self._owes_size = False

    def limit_table(self, size: int) -> None:
        """It only ever shrinks, so that no peer can have us keep a large one."""
        if size < self._table_bytes:
            self._table_bytes, self._owes_size = size, True
            self._evict()

    def encode(self, fields: list[Field]) -> bytes:
        pieces: list[bytes] = []
        if self._owes_size:
            self._owes_size = False
            _add_integer(pieces, TABLE_SIZE, TABLE_SIZE - 1, self._table_bytes)
        for field in cast("list[object]", fields):
            name, value, is_secret = cast("Field", field)
            if is_secret:
                _add_literal(pieces, NEVER_INDEXED, NEVER_INDEXED - 1, name, value)
            elif number := self._numbers.get(field, 0):
                pieces.append(_BYTES[INDEXED + LAST_STATIC + 1 + self._added - number])
            elif static := _STATIC_FIELDS.get(field, b""):
                pieces.append(static)
            elif name in _SELDOM_REPEATED or _size(field) > self._table_bytes * 3 // 4:
                _add_literal(pieces, NOT_INDEXED, NEVER_INDEXED - 1, name, value)
            else:
                _add_literal(pieces, INCREMENTAL, INCREMENTAL - 1, name, value)
                self._numbers[field] = self._added = self._added + 1
                self._used_bytes += _size(field)
                self._evict()
        return b"".join(pieces)

    def _evict(self) -> None:
        while self._used_bytes > self._table_bytes or len(self._numbers) > MOST_SENT_ENTRIES:
            oldest = next(iter(self._numbers))
            self._used_bytes -= _size(oldest)
            del self._numbers[oldest]


def _add_literal(pieces: list[bytes], kind: int, mask: int, name: bytes, value: bytes) -> None:
    index = _STATIC_NAMES.get(name, 0)
    _add_integer(pieces, kind, mask, index)
    if not index:
        _add_string(pieces, name)
    _add_string(pieces, value)


def _add_string(pieces: list[bytes], text: bytes) -> None:
    _add_integer(pieces, 0, HUFFMAN - 1, len(text))
    pieces.append(text)


def _add_integer(pieces: list[bytes], kind: int, mask: int, value: int) -> None:
    if value < mask:
        pieces.append(_BYTES[kind | value])
        return
    pieces.append(_BYTES[kind | mask])
    value -= mask
    while value > 127:
        pieces.append(_BYTES[128 | value & 127])
        value >>= 7
    pieces.append(_BYTES[value])
