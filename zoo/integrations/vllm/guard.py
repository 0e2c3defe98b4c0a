"""zoo's rules of access, as middleware for vLLM's server, whose own key guards only some of its routes."""

import json
import os
from typing import Any

from zoo.server.access import Access, Guard

ACCESS = "ZOO_VLLM_ACCESS"  # vLLM gives middleware no arguments, so `zoo serve` leaves them in this variable


class VllmGuard(Guard):
    def __init__(self, app: Any) -> None:
        super().__init__(app, Access(**json.loads(os.environ[ACCESS])))
