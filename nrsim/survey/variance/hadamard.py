"""Hadamard matrices, by Paley's two constructions and Sylvester's doubling.

A Hadamard matrix H of order n has entries 1 and -1 and satisfies H'H = nI. Balanced repeated
replication and successive difference replication take their signs from its columns.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import count
from math import isqrt

import numpy as np
from numpy.typing import NDArray

SignMatrix = NDArray[np.int8]
_ORDER_2_MATRIX = np.array([[1, 1], [1, -1]], dtype=np.int8)


def find_hadamard_order(minimum: int) -> int:
    """Return the smallest multiple of 4, at least `minimum`, that has a supported construction."""
    orders = count(max(minimum, 4))
    return next(order for order in orders if order % 4 == 0 and _find_construction(order))


@lru_cache(4)
def build_hadamard_matrix(order: int) -> SignMatrix:
    """Build a Hadamard matrix of an `order` that `find_hadamard_order` returns.

    The first column is all 1, so each of the other columns sums to 0.
    """
    construct = _find_construction(order)
    assert construct
    matrix = construct()
    return matrix * matrix[:, :1]


def _find_construction(order: int) -> Callable[[], SignMatrix] | None:
    """Return a function that builds a Hadamard matrix of `order`, or None if none applies."""
    if order == 2:
        return lambda: _ORDER_2_MATRIX
    if order % 4:
        return None
    if _is_prime(order - 1):  # Paley I
        return lambda: _build_conference_matrix(order - 1) + np.eye(order, dtype=np.int8)
    if construct_half := _find_construction(order // 2):  # Sylvester
        return lambda: np.kron(_ORDER_2_MATRIX, construct_half())
    field_size = order // 2 - 1
    root = isqrt(field_size)
    is_prime_square = root**2 == field_size and _is_prime(root)
    if field_size % 4 == 1 and (_is_prime(field_size) or is_prime_square):  # Paley II
        diagonal_block = np.array([[1, -1], [-1, -1]], dtype=np.int8)
        return lambda: (
            np.kron(_build_conference_matrix(field_size), _ORDER_2_MATRIX)
            + np.kron(np.eye(field_size + 1, dtype=np.int8), diagonal_block)
        )
    return None


def _build_conference_matrix(field_size: int) -> SignMatrix:
    """Build Paley's conference matrix of order `field_size` + 1.

    It is the Jacobsthal matrix chi(a - b) with one more row and column, where chi is the quadratic
    character of the finite field GF(`field_size`). `field_size` is a prime or a prime's square.
    """
    prime = field_size if _is_prime(field_size) else isqrt(field_size)
    elements = np.arange(prime)
    character = np.where(np.isin(elements, elements**2 % prime), 1, -1).astype(np.int8)
    character[0] = 0
    differences = np.subtract.outer(elements.astype(np.int16), elements.astype(np.int16)) % prime
    if prime == field_size:
        jacobsthal = character[differences]
    else:
        # For a nonresidue r, the element a + b sqrt(r) is a square if its norm a^2 - r b^2 is.
        nonresidue = character.argmin()
        norm_character = character[(elements[:, None] ** 2 - nonresidue * elements**2) % prime]
        blocks = norm_character[differences[:, None, :, None], differences[None, :, None, :]]
        jacobsthal = blocks.reshape(field_size, field_size)
    matrix = np.pad(jacobsthal, (1, 0), constant_values=1)
    matrix[:, 0] = character[-1] if prime == field_size else 1
    matrix[0, 0] = 0
    return matrix


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, isqrt(number) + 1))
