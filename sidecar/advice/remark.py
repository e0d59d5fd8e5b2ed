"""What `check` has to say of one place in a config."""

from msgspec import Struct

FINDING, ADVICE = "finding", "advice"


class Remark(Struct, kw_only=True):
    level: str
    kind: str
    place: str
    message: str
    other_place: str
    other_message: str
    fix: str
