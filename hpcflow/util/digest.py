"""The short hash behind fingerprints, stamps and generated names."""

from hashlib import blake2b


def digest(data: bytes, size: int = 12) -> str:
    """`size` bytes of BLAKE2b, in hex. Instances store these, so the algorithm is part of the format."""
    return blake2b(data, digest_size=size).hexdigest()
