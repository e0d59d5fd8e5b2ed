"""`sidecar schema`."""

import json
from argparse import Namespace

from sidecar.config.schema import json_schema


def execute(_: Namespace) -> int:
    print(json.dumps(json_schema(), indent=2))
    return 0
