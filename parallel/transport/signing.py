"""Signs the code that crosses between hosts, with a key that the user has given to all of them."""

import hashlib
import hmac
import os

KEY_VARIABLE = "ZOO_CLUSTER_KEY"
SIGNATURE_BYTES = hashlib.sha256().digest_size
_SHORTEST_KEY = 32  # whoever sees a signature can try keys at leisure, so a key must be past guessing
_NO_KEY = "has none"
_SHORT_KEY = "has one that is too short"
KEY_ADVICE = (
    f"Code crosses between hosts only when it is signed: set {KEY_VARIABLE} to the same secret of at least "
    f"{_SHORTEST_KEY} characters on every host, such as the output of `openssl rand -hex 32`"
)


class ClusterKey:
    """The key in this process's environment, which may be missing or too short to use."""

    def __init__(self) -> None:
        self._secret = os.fsencode(os.environ.get(KEY_VARIABLE, ""))
        self._flaw = None
        if len(self._secret) < _SHORTEST_KEY:
            self._flaw = _SHORT_KEY if self._secret else _NO_KEY

    def proof(self, token: str) -> str:
        """What the rank with this random `token` publishes, so that others can tell if they share its key."""
        return self._flaw or self._sign(f"proof {token}", b"").hex()

    def mismatch(self, rank: int, token: str, proof: str) -> str | None:
        """Why `rank` would not accept this key's signatures, or None if it would."""
        if self._flaw is not None:
            return f"this rank {self._flaw}"
        if proof in (_NO_KEY, _SHORT_KEY):
            return f"rank {rank} {proof}"
        return None if proof == self.proof(token) else f"rank {rank} has another one"

    def signature(self, place: str, code: bytes | memoryview) -> bytes:
        """`place` tells this message from all others, so that the signature is worth nothing elsewhere."""
        return self._sign(f"code {place}", code)

    def has_signed(self, place: str, code: bytes | memoryview, signature: bytes) -> bool:
        return self._flaw is None and hmac.compare_digest(self.signature(place, code), signature)

    def _sign(self, heading: str, content: bytes | memoryview) -> bytes:
        signer = hmac.new(self._secret, hashlib.sha256(heading.encode()).digest(), hashlib.sha256)
        signer.update(content)
        return signer.digest()
