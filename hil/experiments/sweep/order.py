"""The order in which one seed's runs use a bench, balanced so that a drift of the bench favours no grid point."""

from collections.abc import Sequence


def order_points(groups: Sequence[Sequence[int]], seed_index: int, seed_count: int) -> list[int]:
    """Return the point indices of `groups` in the order in which they run for the seed at `seed_index`.

    Seeds form pairs, and the second of a pair reverses the order of the first, which cancels a linear drift. Each pair
    starts at another point. An odd `seed_count` leaves one seed unpaired, so if the point count is odd too, the first
    seeds form a Latin square instead.

    Args:
        groups: Non-empty lists of point indices. The points of a group share a bench, and stay consecutive.
        seed_index: Counted from 0.
        seed_count: The sweep's number of seeds.
    """
    point_count = sum(map(len, groups))
    has_latin_square = point_count % 2 and seed_count % 2 and seed_count >= point_count
    paired_index = seed_index - point_count * has_latin_square
    shift, is_reversed = (seed_index, 0) if paired_index < 0 else divmod(paired_index, 2)
    order = [
        point_index
        for group in _create_williams_row(groups, shift)
        for point_index in _create_williams_row(group, shift // len(groups))
    ]
    return order[::-1] if is_reversed else order


def _create_williams_row[Item](items: Sequence[Item], shift: int) -> list[Item]:
    """Return `items` at the indices `shift + (0, 1, -1, 2, -2, ...)`, modulo their count.

    These rows and their reverses form a Williams design: each item directly follows each other item equally often.
    """
    offsets = ((position + 1) // 2 * (1 if position % 2 else -1) for position in range(len(items)))
    return [items[(shift + offset) % len(items)] for offset in offsets]
