"""zoo's rules of access, as middleware for vLLM's server, whose own API key guards only some routes."""

import json
import os
from typing import Any

from zoo.server.access import Access, Guard

# vLLM passes middleware no arguments, so `zoo serve` leaves the rules in this environment variable, as JSON.
ACCESS = "ZOO_VLLM_ACCESS"


class VllmGuard(Guard):
    def __init__(self, app: Any) -> None:
        rules = json.loads(os.environ[ACCESS])
        super().__init__(app, Access(**rules))
