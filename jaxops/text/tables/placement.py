"""Finding collision-free slots for groups of items, which hash tables and tries both need."""

from collections.abc import Callable

import numpy as np

# Enough for the loads used here by a wide margin. A caller that runs out makes more room.
_ATTEMPTS = 2000


def place(
    groups: np.ndarray,
    group_count: int,
    slot_of: Callable[[np.ndarray, np.ndarray], np.ndarray],
    choice_range: range,
    slot_count: int,
) -> np.ndarray | None:
    """A choice for each group such that `slot_of(items, choices)` differs for all items.

    `groups[i]` is the group of item `i`. All groups of about one size draw a choice at once, the
    largest first, and those that collide draw again. Returns None if some group finds no room.
    """
    random = np.random.default_rng(0)
    choices = np.zeros(group_count, np.int64)
    collided = np.zeros(group_count, bool)
    taken = np.zeros(slot_count, bool)
    claimant = np.zeros(slot_count, np.int64)
    by_group = np.argsort(groups, kind="stable")
    tiers = np.frexp(np.bincount(groups, minlength=group_count))[1][groups[by_group]]
    for tier in np.unique(tiers)[::-1]:
        items = by_group[tiers == tier]
        for _ in range(_ATTEMPTS):
            owners = groups[items]
            choices[owners] = random.integers(choice_range.start, choice_range.stop, len(items))
            slots = slot_of(items, choices[owners])
            claimant[slots] = items
            collided[owners] = False
            collided[owners[taken[slots] | (claimant[slots] != items)]] = True
            again = collided[owners]
            taken[slots[~again]] = True
            items = items[again]
            if not len(items):
                break
        else:
            return None
    return choices
