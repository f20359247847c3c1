"""Finding collision-free slots for groups of items, for `HashTable` and `Trie`."""

from collections.abc import Callable

import numpy as np

# Far more than the load factors used here need. If they run out, the caller tries another layout.
_ATTEMPTS = 2000


def place(
    groups: np.ndarray,
    group_count: int,
    slot_of: Callable[[np.ndarray, np.ndarray], np.ndarray],
    choice_range: range,
    slot_count: int,
) -> np.ndarray | None:
    """Pick a number for each group so that `slot_of(items, choices)` differs for all items.

    `groups[i]` is the group of item `i`. Groups of similar size draw random numbers from
    `choice_range` together, largest groups first, and those that collide draw again. Returns
    int64[group_count], or None if some group finds no free slots.
    """
    random = np.random.default_rng(0)
    choices = np.zeros(group_count, np.int64)
    collided = np.zeros(group_count, bool)
    taken = np.zeros(slot_count, bool)
    claimant = np.zeros(slot_count, np.int64)
    by_group = np.argsort(groups, kind="stable")
    # A group's tier is the bit length of its size.
    tiers = np.frexp(np.bincount(groups, minlength=group_count))[1][groups[by_group]]
    for tier in np.unique(tiers)[::-1]:
        items = by_group[tiers == tier]
        for _ in range(_ATTEMPTS):
            owners = groups[items]
            choices[owners] = random.integers(choice_range.start, choice_range.stop, len(items))
            slots = slot_of(items, choices[owners])
            claimant[slots] = items  # Of several items that want one slot, only one stays.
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
