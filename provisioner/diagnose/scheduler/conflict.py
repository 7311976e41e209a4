"""The smallest set of rules that together exclude every node.

After MAX_STEPS, the search settles for a set from which no rule can be dropped.
"""

from collections.abc import Iterator, Sequence

from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.scheduler.rules import Rule

# Set cover is hard in general. Past this much work, the answer is a set from which no rule can be dropped.
MAX_STEPS = 1_000_000


def signatures(everything: NodeSet, rules: Sequence[Rule]) -> dict[int, NodeSet]:
    """The nodes, by a mask of the rules that exclude them: bit n stands for rule n."""
    groups = {0: everything} if everything else {}
    for number, rule in enumerate(rules):
        split = {}
        for mask, names in groups.items():
            split[mask | 1 << number] = names & rule.excluded
            split[mask] = names - rule.excluded
        groups = {mask: names for mask, names in split.items() if names}
    return groups


def members(mask: int) -> Iterator[int]:
    return (number for number in range(mask.bit_length()) if mask >> number & 1)


def smallest_conflict(masks: Sequence[int]) -> list[int]:
    """Numbers of rules such that each mask has one. No mask may be 0. Earlier rules win a tie."""
    ordered = sorted(masks, key=lambda mask: (mask.bit_count(), mask))
    best = 0
    for mask in ordered:
        best |= mask
    for number in reversed(list(members(best))):
        if all(mask & best & ~(1 << number) for mask in ordered):
            best &= ~(1 << number)
    steps = 0

    def search(left: list[int], room: int) -> int | None:
        nonlocal steps
        if not left:
            return 0
        for number in members(left[0] if room else 0):
            steps += len(left)
            if steps > MAX_STEPS:
                break
            if (rest := search([mask for mask in left if not mask >> number & 1], room - 1)) is not None:
                return rest | 1 << number
        return None

    smaller = (search(ordered, size) for size in range(1, best.bit_count()))
    return list(members(next(filter(None, smaller), best)))


def clauses(everything: NodeSet, rules: Sequence[Rule]) -> Iterator[str]:
    """One clause for each rule, about only the nodes that the rules before it have left."""
    left = everything
    for rule in rules:
        yield rule.words(left & rule.excluded)
        left -= rule.excluded
