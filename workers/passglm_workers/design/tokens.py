"""The compiled loops for lists of tokens.

`tokens` holds the columns of all rows' tokens, one row after another, and `counts` says how many each row has.
"""

import numpy as np

from passglm_workers.runtime import Array, kernel

#: The column of a token that counts for nothing.
IGNORED = 2**32 - 2


@kernel
def keep_distinct(counts: Array, tokens: Array, width: int) -> int:
    """In place. Returns the number that are left."""
    last_row, read, kept = np.full(width, -1), 0, 0
    for i in range(len(counts)):
        before = kept
        for token in tokens[read : read + counts[i]]:
            if token != IGNORED and last_row[token] != i:
                last_row[token], tokens[kept] = i, token
                kept += 1
        read, counts[i] = read + counts[i], kept - before
    return kept


@kernel
def add_times(counts: Array, tokens: Array, theta: Array, out: Array) -> None:
    start = 0
    for i in range(len(counts)):
        total = 0.0
        for token in tokens[start : start + counts[i]]:
            total += theta[token]
        out[i] += total
        start += counts[i]


@kernel
def add_totals(counts: Array, tokens: Array, by_row: Array, out: Array) -> None:
    start = 0
    for i in range(len(counts)):
        for token in tokens[start : start + counts[i]]:
            out[token] += by_row[i]
        start += counts[i]


@kernel
def add_products(
    counts: Array, tokens: Array, dense: Array, codes: Array, values: Array, weight: Array, half: Array
) -> None:
    """Adds the part of X'WX that involves a token to `half`, each pair once."""
    start, table = 0, np.zeros((len(half), len(dense)))
    for i in range(len(counts)):
        own, size = tokens[start : start + counts[i]], weight[i]
        for place in range(len(own)):
            token = own[place]
            for j in range(len(dense)):
                table[token, j] += size * dense[j, i]
            for block in range(len(codes)):
                half[codes[block, i], token] += size * (values[block, i] if block < len(values) else 1.0)
            for other in own[:place]:
                half[min(token, other), max(token, other)] += size
        start += counts[i]
    for token in range(len(half)):
        half[token, token] += 0.5 * table[token, 0]
        for j in range(len(dense)):
            half[token, j] += table[token, j]


@kernel
def add_forms(
    counts: Array, tokens: Array, dense: Array, codes: Array, values: Array, matrix: Array, out: Array
) -> None:
    """Adds the part of x'Mx that involves a token, for a symmetric M."""
    start = 0
    for i in range(len(counts)):
        own, total = tokens[start : start + counts[i]], 0.0
        for place in range(len(own)):
            token = own[place]
            total += 0.5 * matrix[token, token]
            for j in range(len(dense)):
                total += matrix[token, j] * dense[j, i]
            for block in range(len(codes)):
                total += matrix[token, codes[block, i]] * (values[block, i] if block < len(values) else 1.0)
            for other in own[:place]:
                total += matrix[token, other]
        out[i] += 2 * total
        start += counts[i]


@kernel
def checksums(offsets: Array, data: Array, table: Array, out: Array) -> None:
    """zlib's CRC-32 of each text. Arrow has no hash that it promises to keep."""
    for i in range(len(out)):
        value = 0xFFFFFFFF
        for byte in data[offsets[i] : offsets[i + 1]]:
            value = table[np.uint64((value ^ byte) & 0xFF)] ^ (value >> 8)
        out[i] = value ^ 0xFFFFFFFF
