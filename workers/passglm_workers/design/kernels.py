"""The compiled loops behind `Rows` and the encoder.

`dense` is columns by rows. `codes` is blocks by rows and holds each row's column in that block. `values`
holds that column's value for the leading blocks; in the others it is 1.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from passglm_workers.runtime import Array, kernel

# Rows at a time, so that the vectors that a loop returns to stay in the first-level cache.
_TILE = 1024
_TURNED_TILE = 128
_BUNDLE = 32

Three = tuple[float, float, float]


def bundles(columns: Sequence[Array]) -> Iterator[tuple[tuple[Array, ...], Array]]:
    """Columns of one type at a time, as a tuple and their numbers.

    A call for each column would spend its time passing the GIL between threads. The tuples have one length, and
    the columns must be `read_only`, so a kernel is compiled once for each type.
    """
    by_type: dict[np.dtype[Any], list[int]] = defaultdict(list)
    for number, column in enumerate(columns):
        by_type[column.dtype].append(number)
    for numbers in by_type.values():
        for start in range(0, len(numbers), _BUNDLE):
            chosen = numbers[start : start + _BUNDLE]
            bundle = [columns[number] for number in chosen]
            yield tuple(bundle + bundle[:1] * (_BUNDLE - len(bundle))), np.array(chosen)


@kernel
def find_nan(bundle: tuple[Array, ...], numbers: Array, found: Array) -> None:
    for place, number in enumerate(numbers):
        source, seen = bundle[place], False
        for i in range(len(source)):
            seen |= source[i] != source[i]
        found[number] = seen


@kernel
def standardize(
    bundle: tuple[Array, ...], numbers: Array, shift: Array, scale: Array, out: Array, sizes: Array
) -> None:
    """`sizes` gets each column's sum of squares, which is finite only if every value is."""
    for place, number in enumerate(numbers):
        source, target, centre, factor, total = bundle[place], out[number], shift[number], 1 / scale[number], 0.0
        for i in range(len(target)):
            value = out.dtype.type((np.float64(source[i]) - centre) * factor)
            target[i] = value
            total += np.float64(value) * value
        sizes[number] = total


@kernel
def add_moments(dense: Array, codes: Array, values: Array, sums: Array, squares: Array) -> None:
    rows = dense.shape[1]
    for j in range(len(dense)):
        total, square = 0.0, 0.0
        for i in range(rows):
            value = np.float64(dense[j, i])
            total += value
            square += value * value
        sums[j] += total
        squares[j] += square
    for block in range(len(values)):
        for i in range(rows):
            sums[codes[block, i]] += values[block, i]
            squares[codes[block, i]] += values[block, i] * values[block, i]
    # A sorted factor's additions would queue for one counter, so neighbouring rows have four.
    counts, one, whole = np.zeros((len(sums), 4), np.uint32), np.uint32(1), rows // 4
    for block in range(len(values), len(codes)):
        fours = codes[block, : 4 * whole].reshape(whole, 4)
        for i in range(whole):
            a, b, c, d = fours[i, 0], fours[i, 1], fours[i, 2], fours[i, 3]
            counts[a, 0] += one
            counts[b, 1] += one
            counts[c, 2] += one
            counts[d, 3] += one
        for i in range(4 * whole, rows):
            counts[codes[block, i], 0] += one
    for j in range(len(sums)):
        count = counts[j, 0] + counts[j, 1] + counts[j, 2] + counts[j, 3]
        sums[j] += count
        squares[j] += count


@kernel
def add_coded_times(codes: Array, values: Array, theta: Array, eta: Array) -> None:
    whole = len(codes) - (len(codes) - len(values)) // 4 * 4
    for block in range(whole):
        for i in range(len(eta)):
            eta[i] += theta[codes[block, i]] * (values[block, i] if block < len(values) else 1.0)
    for block in range(whole, len(codes), 4):
        a, b, c, d = codes[block], codes[block + 1], codes[block + 2], codes[block + 3]
        for i in range(len(eta)):
            eta[i] += theta[a[i]] + theta[b[i]] + theta[c[i]] + theta[d[i]]


@kernel
def times_and_norms(
    dense: Array, codes: Array, values: Array, theta: Array, inverse: Array, eta: Array, norm: Array
) -> None:
    """Adds x.theta to `eta` and sum(x_j^2 inverse_j) to `norm`, in one walk over the rows."""
    for start in range(0, len(eta), _TILE):
        stop = min(start + _TILE, len(eta))
        eta_part, norm_part = eta[start:stop], norm[start:stop]
        whole = len(dense) // 4 * 4
        for j in range(0, whole, 4):
            a, b, c, d = (
                dense[j, start:stop],
                dense[j + 1, start:stop],
                dense[j + 2, start:stop],
                dense[j + 3, start:stop],
            )
            (p, q, r, s), (t, u, v, w) = theta[j : j + 4], inverse[j : j + 4]
            for i in range(len(a)):
                eta_part[i] += a[i] * p + b[i] * q + c[i] * r + d[i] * s
                norm_part[i] += t * a[i] * a[i] + u * b[i] * b[i] + v * c[i] * c[i] + w * d[i] * d[i]
        for j in range(whole, len(dense)):
            column, coefficient, factor = dense[j, start:stop], theta[j], inverse[j]
            for i in range(len(column)):
                eta_part[i] += column[i] * coefficient
                norm_part[i] += factor * column[i] * column[i]
        whole = len(codes) - (len(codes) - len(values)) // 2 * 2
        for block in range(whole, len(codes), 2):
            e, f = codes[block, start:stop], codes[block + 1, start:stop]
            for i in range(len(e)):
                eta_part[i] += theta[e[i]] + theta[f[i]]
                norm_part[i] += inverse[e[i]] + inverse[f[i]]
        for block in range(whole):
            code = codes[block, start:stop]
            if block < len(values):
                value = values[block, start:stop]
                for i in range(len(code)):
                    eta_part[i] += value[i] * theta[code[i]]
                    norm_part[i] += value[i] * value[i] * inverse[code[i]]
            else:
                for i in range(len(code)):
                    eta_part[i] += theta[code[i]]
                    norm_part[i] += inverse[code[i]]


@kernel
def add_coded_totals(codes: Array, values: Array, by_row: Array, out: Array) -> None:
    for block in range(len(values)):
        for i in range(len(by_row)):
            out[codes[block, i]] += by_row[i] * values[block, i]
    # Several targets for each row read: independent additions overlap, where a single run of them would queue.
    whole = len(codes) - (len(codes) - len(values)) % 4
    for block in range(len(values), whole, 4):
        a, b, c, d = codes[block], codes[block + 1], codes[block + 2], codes[block + 3]
        for i in range(len(by_row)):
            amount = by_row[i]
            out[a[i]] += amount
            out[b[i]] += amount
            out[c[i]] += amount
            out[d[i]] += amount
    for block in range(whole, len(codes)):
        for i in range(len(by_row)):
            out[codes[block, i]] += by_row[i]


@kernel
def add_totals_by(slots: Array, dense: Array, codes: Array, values: Array, by_row: Array, out: Array) -> float:
    """A short loop first reads the next rows' slots, whose cache misses then overlap. What it returns means nothing."""
    touched, last = 0.0, np.uint64(max(len(dense), 1) - 1)
    for start in range(0, len(by_row), _TURNED_TILE):
        rows = range(np.uint64(start), np.uint64(min(start + _TURNED_TILE, len(by_row))))
        for i in rows:
            touched += out[np.uint64(slots[i]), 0] + out[np.uint64(slots[i]), last]
        for j in range(len(dense)):
            for i in rows:
                out[np.uint64(slots[i]), j] += by_row[i] * dense[j, i]
        for block in range(len(codes)):
            for i in rows:
                out[np.uint64(slots[i]), codes[block, i]] += by_row[i] * (
                    values[block, i] if block < len(values) else 1
                )
    return touched


@kernel
def times_by(slots: Array, dense: Array, codes: Array, values: Array, table: Array, out: Array) -> None:
    for i in range(len(out)):
        slot, total = np.uint64(slots[i]), 0.0
        for j in range(len(dense)):
            total += table[slot, j] * dense[j, i]
        for block in range(len(codes)):
            total += table[slot, codes[block, i]] * (values[block, i] if block < len(values) else 1.0)
        out[i] = total


@kernel
def add_narrow_products(dense: Array, by_row: Array, weight: Array, tile: Array, totals: Array, half: Array) -> None:
    """Adds the dense columns' part of X' by_row and of half X'WX, with 4 by 3 sums held in registers.

    BLAS spends as long on packing a matrix of few columns as on multiplying it. The products have the type of `tile`,
    whose three spare rows are 0.
    """
    columns, zero, lower = len(dense), tile.dtype.type(0), np.zeros((len(tile), len(tile)))
    roots = np.empty(tile.shape[1])
    for start in range(0, len(weight), len(roots)):
        amount, own = by_row[start : start + len(roots)], weight[start : start + len(roots)]
        root = roots[: len(own)]
        for i in range(len(root)):
            root[i] = np.sqrt(own[i])
        for j in range(columns):
            column, total = dense[j, start : start + len(roots)], 0.0
            for i in range(len(root)):
                tile[j, i] = column[i] * root[i]
                total += column[i] * amount[i]
            totals[j] += total
        for j in range(0, columns, 4):
            for k in range(0, min(j + 4, columns), 3):
                a = b = c = d = (zero, zero, zero)
                for i in range(len(root)):
                    right = tile[k, i], tile[k + 1, i], tile[k + 2, i]
                    a, b = _plus_multiple(a, tile[j, i], right), _plus_multiple(b, tile[j + 1, i], right)
                    c, d = _plus_multiple(c, tile[j + 2, i], right), _plus_multiple(d, tile[j + 3, i], right)
                for m in range(3):
                    lower[j, k + m] += a[m]
                    lower[j + 1, k + m] += b[m]
                    lower[j + 2, k + m] += c[m]
                    lower[j + 3, k + m] += d[m]
    for j in range(columns):
        for k in range(j + 1):
            half[j, k] += lower[j, k] * (0.5 if j == k else 1.0)


@kernel
def _plus_multiple(sums: Three, factor: float, by: Three) -> Three:
    return sums[0] + factor * by[0], sums[1] + factor * by[1], sums[2] + factor * by[2]


@kernel
def add_coded_products(
    dense: Array,
    codes: Array,
    values: Array,
    by_row: Array,
    weight: Array,
    totals: Array,
    half: Array,
    share: int,
    shares: int,
) -> None:
    """Adds the parts of X' by_row and of X'WX that involve a block, each pair once: the whole is half + half'.

    No two of the `shares` write to one entry, so each can have a thread.
    """
    rows, columns, blocks, valued = len(weight), len(dense), len(codes), len(values)
    # With the dense columns turned on their side, a row's are added to its cell's in a few wide steps.
    lanes = np.uint64((columns + 4) // 4 * 4)
    turned, table = np.zeros((_TURNED_TILE, lanes)), np.zeros((len(half), lanes))
    for start in range(0, rows, _TURNED_TILE):
        count = min(_TURNED_TILE, rows - start)
        for j in range(columns):
            for i in range(count):
                turned[i, j] = dense[j, np.uint64(start + i)] * weight[np.uint64(start + i)]
        for i in range(count):
            turned[i, columns] = by_row[np.uint64(start + i)]
        for block in range(share, blocks, shares):
            for i in range(count):
                cell = codes[block, np.uint64(start + i)]
                value = values[block, np.uint64(start + i)] if block < valued else 1.0
                for j in range(lanes):
                    table[cell, j] += value * turned[i, j]
            if block >= valued:
                continue
            for other in range(block, blocks):
                for i in range(start, start + count):
                    value = (0.5 if other == block else 1.0) * (values[other, i] if other < valued else 1.0)
                    half[codes[block, i], codes[other, i]] += weight[i] * values[block, i] * value
    indicator = np.ones(len(half), np.bool_)
    for block in range(valued):
        for i in range(rows):
            indicator[codes[block, i]] = False
    for cell in range(len(half)):
        if indicator[cell] and table[cell, 0] != 0:  # an indicator is its own square
            half[cell, cell] += 0.5 * table[cell, 0]
        for j in range(columns):
            if table[cell, j] != 0:
                half[cell, j] += table[cell, j]
        if table[cell, columns] != 0:
            totals[cell] += table[cell, columns]

    # Three blocks by three: nine additions for seven reads.
    whole = blocks - (blocks - valued) % 3
    for block in range(valued + 3 * share, whole, 3 * shares):
        a, b, c = codes[block], codes[block + 1], codes[block + 2]
        for i in range(rows):
            size, p, q, r = weight[i], a[i], b[i], c[i]
            half[p, q] += size
            half[p, r] += size
            half[q, r] += size
        for other in range(block + 3, whole, 3):
            d, e, f = codes[other], codes[other + 1], codes[other + 2]
            for i in range(rows):
                size, p, q, r, u, v, w = weight[i], a[i], b[i], c[i], d[i], e[i], f[i]
                _add_to_three(half, p, (u, v, w), size)
                _add_to_three(half, q, (u, v, w), size)
                _add_to_three(half, r, (u, v, w), size)
        for other in range(whole, blocks):
            for i in range(rows):
                _add_to_three(half, codes[other, i], (a[i], b[i], c[i]), weight[i])
    if share == shares - 1 and blocks - whole == 2:
        for i in range(rows):
            half[codes[whole, i], codes[whole + 1, i]] += weight[i]


@kernel
def _add_to_three(half: Array, row: int, columns: tuple[int, int, int], size: float) -> None:
    half[row, columns[0]] += size
    half[row, columns[1]] += size
    half[row, columns[2]] += size


@kernel
def add_coded_forms(dense: Array, codes: Array, values: Array, matrix: Array, out: Array, span: Array) -> None:
    """Adds the part of x'Mx that involves a block, for a symmetric M and the rows in a span."""
    columns, blocks, valued = np.uint64(len(dense)), len(codes), len(values)
    turned, table = np.empty((_TILE, columns)), np.empty((len(matrix), columns))
    for cell in range(len(matrix)):
        for j in range(columns):
            table[cell, j] = matrix[cell, j]
    for start in range(span[0], span[1], _TILE):
        part, total = out[start : min(start + _TILE, span[1])], np.empty(_TILE)
        turned[:] = 0
        for block in range(blocks):
            code = codes[block, start:]
            for i in range(len(part)):
                value = values[block, start + i] if block < valued else 1.0
                total[i] = 0.5 * value * matrix[code[i], code[i]]
                for j in range(columns):
                    turned[i, j] += value * table[code[i], j]
            other = block + 1
            while other < blocks:
                a = codes[other, start:]
                if other >= valued and other + 4 <= blocks:
                    b, c, d = codes[other + 1, start:], codes[other + 2, start:], codes[other + 3, start:]
                    for i in range(len(part)):
                        cell = code[i]
                        total[i] += matrix[cell, a[i]] + matrix[cell, b[i]] + matrix[cell, c[i]] + matrix[cell, d[i]]
                    other += 3
                else:
                    for i in range(len(part)):
                        total[i] += matrix[code[i], a[i]] * (values[other, start + i] if other < valued else 1.0)
                other += 1
            for i in range(len(part)):
                part[i] += 2 * total[i] * (values[block, start + i] if block < valued else 1.0)
        for j in range(columns):
            for i in range(len(part)):
                part[i] += 2 * turned[i, j] * dense[j, np.uint64(start + i)]


@kernel
def add_transpose(half: Array) -> None:
    for top in range(0, len(half), 32):
        for left in range(0, top + 1, 32):
            for j in range(top, min(top + 32, len(half))):
                for k in range(left, min(left + 32, j + 1)):
                    half[j, k] = half[k, j] = half[j, k] + half[k, j]


@kernel
def add_rows(source: Array, rows: Array, slots: Array, out: Array) -> None:
    for i in range(len(rows)):
        for j in range(out.shape[1]):
            out[np.uint64(slots[i]), j] += source[np.uint64(rows[i]), j]
