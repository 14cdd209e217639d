"""The packing algorithms of docs/layout.md. A size is a list with a number for each field."""


def first_fit(sizes, capacities, max_segments):
    """Gives the rows, each as the indices of its segments."""
    rows = []
    for index in range(len(sizes)):
        room = [row for row in rows if _fits([*row, index], sizes, capacities, max_segments)]
        if room:
            room[0].append(index)
        else:
            rows.append([index])
    return rows


def best_fit(sizes, capacities, max_segments):
    """The same, for one field."""
    rows = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index][0]):
        room = [row for row in rows if _fits([*row, index], sizes, capacities, max_segments)]
        if room:
            max(room, key=lambda row: sum(sizes[member][0] for member in row)).append(index)
        else:
            rows.append([index])
    return rows


def _fits(row, sizes, capacities, max_segments):
    totals = [sum(sizes[member][field] for member in row) for field in range(len(capacities))]
    return len(row) <= max_segments and all(total <= most for total, most in zip(totals, capacities, strict=True))
