"""A scorer for GSM8K, whose answers show each calculation as in <<48/2=24>>."""

import re


def score(row, output):
    return {"shows_sums": bool(re.search(r"<<.+?=.+?>>", output)), "words": len(output.split())}
