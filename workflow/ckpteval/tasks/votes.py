"""pass@k and maj@k of one row: exact means over all the ways to pick k of its samples."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from math import comb


def pass_at(k: int, right: Sequence[bool]) -> float:
    """Compute the chance that at least one of k samples is right."""
    return 1 - comb(len(right) - sum(right), k) / comb(len(right), k)


def majority_at(k: int, answers: Sequence[Hashable | None], right: Sequence[bool]) -> float:
    """Compute the chance that the commonest answer among k samples is right.

    Tied answers share the credit, and a sample whose answer is None has no vote.
    """
    votes = Counter(answer for answer in answers if answer is not None)
    hits = Counter(answer for answer, hit in zip(answers, right, strict=True) if hit)
    chance = 0.0
    for answer in (each for each in votes if hits[each]):
        others = tuple(sorted(count for other, count in votes.items() if other != answer))
        chance += hits[answer] / votes[answer] * _wins(k, len(answers), votes[answer], others)
    return min(chance, 1.0)  # rounding may add a little


@lru_cache(maxsize=4096)
def _wins(k: int, n: int, own: int, others: tuple[int, ...]) -> float:
    """Compute the chance that an answer with `own` of n samples wins the vote among k."""
    chance = 0.0
    for votes in range(max(1, k - (n - own)), min(own, k) + 1):
        rivals, left = [count for count in others if count >= votes], k - votes
        # The ways to pick rivals' samples so that none gets more votes, by (picked, ties).
        ways = Counter({(0, 0): 1})
        for count in rivals:
            before, ways = ways, Counter()
            for (picked, ties), number in before.items():
                for more in range(min(votes, left - picked) + 1):
                    ways[picked + more, ties + (more == votes)] += number * comb(count, more)
        harmless = n - own - sum(rivals)
        for (picked, ties), number in ways.items():
            subsets = comb(own, votes) * number * comb(harmless, left - picked)
            chance += subsets / (comb(n, k) * (1 + ties))
    return chance
