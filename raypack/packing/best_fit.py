"""Best fit decreasing on a histogram: its cost follows the distinct lengths, not the examples."""

from bisect import bisect_left, insort

from raypack.packing.histogram import Histogram, Patterns

# A row's contents as a chain, so that adding to a long row copies nothing: the earlier ones, a length, its copies.
Contents = tuple["Contents", int, int] | None


def best_fit(histogram: Histogram, capacity: int, max_segments: int) -> Patterns:
    """Longest first, each example joins the fullest row that has room for it.

    >>> best_fit({6: 2, 3: 1, 2: 3}, 10, max_segments=10)
    [((2, 2, 6), 1), ((3, 6), 1), ((2,), 1)]
    """
    rooms: list[int] = []  # ascending: the keys of `open_rows`
    open_rows: dict[int, list[tuple[Contents, int, int]]] = {}  # contents, segments, and how many such rows
    closed: list[tuple[Contents, int]] = []

    def keep(contents: Contents, segments: int, rows: int, room: int) -> None:
        if segments == max_segments:
            closed.append((contents, rows))
        elif room in open_rows:
            open_rows[room].append((contents, segments, rows))
        else:
            open_rows[room] = [(contents, segments, rows)]
            insort(rooms, room)

    for size, count in sorted(histogram.items(), reverse=True):
        while count:
            index = bisect_left(rooms, size)
            if index == len(rooms):
                room, contents, segments, rows = capacity, None, 0, count
            else:
                room = rooms[index]
                contents, segments, rows = open_rows[room].pop()
                if not open_rows[room]:
                    del open_rows[room], rooms[index]
            # A row that takes one example is then the best fit for the next, for as long as it has room.
            copies = min(room // size if size else count, max_segments - segments, count)
            used = min(rows, count // copies)
            if segments and used < rows:
                keep(contents, segments, rows - used, room)
            keep((contents, size, copies), segments + copies, used, room - size * copies)
            count -= used * copies
    groups = closed + [(contents, rows) for room in rooms for contents, _, rows in open_rows[room]]
    return [(_lengths(contents), rows) for contents, rows in groups]


def _lengths(contents: Contents) -> tuple[int, ...]:
    lengths: list[int] = []
    while contents:
        contents, size, copies = contents
        lengths += [size] * copies
    return tuple(lengths)
