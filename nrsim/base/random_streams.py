"""Random number streams that are seeded by labels, so that no draw depends on any other."""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np


@dataclass(frozen=True, slots=True)
class RandomStream:
    """A source of random numbers that is determined by a path of labels.

    Equal labels give equal numbers in any process and in any order of execution. Labels are
    therefore part of nrsim's results, and a released label must never change.

    Attributes:
        labels: The path, such as (seed, replication index, "outcome", model, fold).
    """

    labels: tuple[int | str, ...]

    def create_child(self, *labels: int | str) -> RandomStream:
        """Return an independent stream whose path is this stream's, followed by `labels`."""
        return RandomStream(self.labels + labels)

    def compute_seed(self, bits: int = 31) -> int:
        """Return the leading `bits` bits (at most 128) of the BLAKE2b hash of the labels."""
        digest = blake2b(ascii(self.labels).encode(), digest_size=16).digest()
        return int.from_bytes(digest) >> (128 - bits)

    def create_generator(self) -> np.random.Generator:
        """Return a new PCG64 generator, positioned at the start of the stream."""
        return np.random.Generator(np.random.PCG64(self.compute_seed(128)))
