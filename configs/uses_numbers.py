"""A scorer: the share of the question's numbers that the answer makes use of."""

import re


def score(row, output):
    given, used = (set(re.findall(r"\d+", text)) for text in (row["question"], output))
    return len(given & used) / len(given) if given else None  # None is not scored
