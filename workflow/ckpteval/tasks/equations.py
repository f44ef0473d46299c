"""openai/grok's data sets, rebuilt row for row: all equations of one operator, in its order."""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import permutations, product

import numpy as np

from ckpteval.core.errors import UserError, some_of

END = "<|eos|>"

_P = 97
_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "**2+": lambda a, b: a**2 + b,
    "**3+": lambda a, b: a**3 + b,
    "+*": lambda a, b: a * b if a % 2 else a + b,
    "+-": lambda a, b: a - b if a % 2 else a + b,
    "x**2+y**2_mod_97": lambda x, y: x**2 + y**2,
    "x**2+y**2+x*y_mod_97": lambda x, y: x**2 + y**2 + x * y,
    "x**2+y**2+x*y+x_mod_97": lambda x, y: x**2 + y**2 + x * y + x,
    "x**3+x*y_mod_97": lambda x, y: x**3 + x * y,
    "x**3+x*y**2+y_mod_97": lambda x, y: x**3 + x * y**2 + y,
    "(x._value//y)if(y._value%2==1)else(x-y)_mod_97": (
        lambda x, y: x * pow(y, -1, _P) if y % 2 else x - y
    ),
}
_ON_PERMUTATIONS: dict[str, Callable[[str, str], str]] = {
    "s5": lambda a, b: _then(a, b),
    "s5conj": lambda a, b: "".join(str(a.index(digit)) for digit in _then(a, b)),
    "s5aba": lambda a, b: _then(_then(a, b), a),
}
_PERMUTATIONS = ["".join(each) for each in permutations("01234")]

OPERATORS = (*_ON_NUMBERS, "/", *_ON_PERMUTATIONS)
VOCABULARY = (
    *(END, "=", *sorted([*OPERATORS, "copy", "reverse", "sort"])),
    *(*map(str, range(_P)), *_PERMUTATIONS),
)

Equation = tuple[str, str]
"""The question, up to its "=", and the answer."""


@lru_cache(maxsize=4)
def equations(operator: str) -> list[Equation]:
    """Shuffle the equations as openai/grok does, with seed 0. The training rows come first."""
    noisy = re.fullmatch(r"(.*)_noisy_(\d{1,5})", operator)
    name, wrong = (noisy[1], int(noisy[2])) if noisy else (operator, 0)
    ordered = _all_equations(name)
    generator = np.random.RandomState(0)
    rows = [ordered[i] for i in generator.permutation(len(ordered))]
    answers = [rows[i][1] for i in generator.choice(len(rows), wrong)]
    return [(question, answers[i] if i < wrong else own) for i, (question, own) in enumerate(rows)]


def _all_equations(name: str) -> list[Equation]:
    pairs = product(range(_P), repeat=2)
    if name == "/":
        return [(f"{b * c % _P} / {b} =", str(c)) for c, b in pairs if b]
    if name in _ON_NUMBERS:
        return [(f"{a} {name} {b} =", str(_ON_NUMBERS[name](a, b) % _P)) for a, b in pairs]
    if name in _ON_PERMUTATIONS:
        operands = product(_PERMUTATIONS, repeat=2)
        return [(f"{a} {name} {b} =", _ON_PERMUTATIONS[name](a, b)) for a, b in operands]
    raise UserError(
        f'there are no equations for the operator "{name}"',
        f"the operators are {some_of(OPERATORS, 20)}",
    )


def _then(first: str, second: str) -> str:
    return "".join(second[int(digit)] for digit in first)
