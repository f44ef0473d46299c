"""Finding the step in checkpoints' names. Across a run's names, it is the number that rises."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ckpteval.core.bounded import step_in
from ckpteval.core.errors import UserError
from ckpteval.layouts.naming import is_alias
from ckpteval.layouts.numbers import Kind, Name, Number, split_name

_OF_BATCHES = ("batch", "b", "s", "global")
_ROUND = 5  # steps that are all multiples of this much are round numbers
_VERY_ROUND = 50  # scores are seldom all multiples of this much
_AS_LONG_AS_A_DATE = 10**7
# These labels are also put before the number of a save, and MAE is a model as well as a score.
_OF_SAVES = ("v", "version", "part", "mae")
# These words for a step have other meanings too, as in gemma_it_512.
_AMBIGUOUS = ("it", "ba")


@dataclass(frozen=True, slots=True)
class ParsedName:
    step: int | None = None
    epoch: float | None = None
    guess: int | None = None
    """A number that may be the step, for a run that has nothing better."""
    may_be_size: bool = False
    """Whether the step could be part of the model's name, as in a run's only file, resnet_50.pt."""
    doubt: str = ""


def parse_names(times: Mapping[str, int]) -> dict[str, ParsedName]:
    """Parse a run's names together. `times` says when each path was saved."""
    alike: dict[tuple[str, int], dict[str, Name]] = defaultdict(dict)
    for path, name in _split(sorted(times, key=times.__getitem__)).items():
        alike[name.pattern, len(name.numbers)][path] = name
    series = [_Series(names).read() for names in alike.values()]
    return {
        path: each for one in _with_scales_compared(series, times) for path, each in one.items()
    }


def _split(paths: list[str]) -> dict[str, Name]:
    """Split each name. In a run with ppo_1499996160.pt, ppo_1500004352.pt has no Unix time."""
    names = {path: split_name(os.path.basename(path)) for path in paths}
    long = {
        name.pattern
        for name in names.values()
        if name.date is None and any(n.value >= _AS_LONG_AS_A_DATE for n in name.numbers)
    }
    for path in paths if long else ():
        if (undated := split_name(os.path.basename(path), find_dates=False)).pattern in long:
            names[path] = undated
    return names


def _with_scales_compared(
    series: list[dict[str, ParsedName]], times: Mapping[str, int]
) -> Iterator[dict[str, ParsedName]]:
    """Flag a series that may count epochs, like checkpoint2.pt beside checkpoint_2_1500.pt."""
    steps = [{p: each.step for p, each in one.items() if each.step is not None} for one in series]
    starts = [(min(map(times.__getitem__, each)), min(each.values())) for each in steps if each]
    for one, own in zip(series, steps, strict=True):
        end, top = max(map(times.__getitem__, one)), max(own.values(), default=math.inf)
        if any(start < end and 0 < top * _VERY_ROUND < lowest for start, lowest in starts):
            doubt = "earlier saves have far higher numbers, so this one may count epochs"
            yield {path: replace(each, doubt=doubt) for path, each in one.items()}
        else:
            yield one


@lru_cache(maxsize=1 << 16)
def parse_name(path: str, step_pattern: str | None = None) -> ParsedName:
    """Parse one name without its run's others. `step_pattern` is the source's `step` key."""
    name = os.path.basename(path)
    if step_pattern is None:  # the bare name is cached too, since many runs use the same names
        return parse_names({name: 0})[name] if name == path else parse_name(name)
    digits = step_in(step_pattern, name)
    digits = step_in(step_pattern, path) if digits is None else digits
    if digits is not None and not digits.isdecimal():
        raise UserError(f'`step` finds "{digits}" in {path}', r"it must capture digits: 'it_(\d+)'")
    return ParsedName(int(digits) if digits else None, split_name(name).epoch)


def numbers_in(path: str) -> tuple[int | None, float | None]:
    parsed = parse_name(path)
    return parsed.step, parsed.epoch


def last_number(path: str) -> int | None:
    """Return the last number that may be a step, even in a word, as in snap3.pt or gpt2.pt."""
    name = split_name(os.path.basename(path))
    numbers = [n for n in name.numbers if n.kind not in (Kind.LABELLED, Kind.OTHER)]
    return numbers[-1].scaled if numbers and not is_alias(path) else None


def may_have_step(path: str) -> bool:
    return last_number(path) is not None or parse_name(path).guess is not None


class _Column(NamedTuple):
    """The numbers at one position in the names of a series, in the order of saving."""

    numbers: tuple[Number, ...]
    follows_epoch: bool

    @property
    def kind(self) -> Kind:
        """One kind for the whole column: 500k and 1M are both steps, and 91 and 91.5 scores."""
        kinds = {number.kind for number in self.numbers}
        if kinds == {Kind.LABELLED} and self.numbers[0].follows_step_word and self.varies:
            return Kind.STEP  # as in total_steps_100, total_steps_200
        return Kind.OTHER if Kind.OTHER in kinds else min(kinds, key=list(Kind).index)

    @property
    def values(self) -> list[int]:
        return [number.scaled for number in self.numbers]

    @property
    def varies(self) -> bool:
        return len(set(self.values)) > 1

    @property
    def divisor(self) -> int:
        """The likely interval between saves. Steps are multiples of it, or one short of that."""
        return max(math.gcd(*self.values), math.gcd(*(value + 1 for value in self.values)))

    @property
    def is_too_round_for_a_score(self) -> bool:
        is_round = self.divisor >= _VERY_ROUND if self.varies else self.values[0] % _VERY_ROUND == 0
        return is_round and max(self.values) >= 100


class _Series:
    """Names that differ only in their numbers, in the order of saving."""

    def __init__(self, names: dict[str, Name]) -> None:
        self._paths, self._names = list(names), list(names.values())
        self._epochs = [
            name.epoch or next((n.value for n in name.numbers if n.word == "ep"), 0)
            for name in self._names
        ]
        self._columns: dict[Kind, list[_Column]] = defaultdict(list)
        for numbers in zip(*(name.numbers for name in self._names), strict=True):
            column = _Column(numbers, follows_epoch=bool(self._columns[Kind.EPOCH]))
            self._columns[column.kind].append(column)
        self._doubt, self._may_be_size = "", False

    def read(self) -> dict[str, ParsedName]:
        column, nothing = self._step_column(), [None] * len(self._paths)
        steps = column.values if column else nothing
        guesses = nothing if column or self._columns[Kind.EPOCH] else self._guesses()
        rows = zip(self._paths, self._names, steps, guesses, strict=True)
        # Ignite keeps several, as in best_model_12_val_acc=0.91.pt. One alone is an alias.
        is_series = len(set(guesses)) > 1
        return {
            path: ParsedName(
                step,
                name.epoch,
                guess if is_series or not is_alias(path) else None,
                self._may_be_size,
                self._doubt,
            )
            for path, name, step, guess in rows
        }

    def _step_column(self) -> _Column | None:
        plain = self._columns[Kind.PLAIN]
        varying = [column for column in plain if column.varies]
        if named := self._columns[Kind.STEP]:
            column = max(named, key=lambda c: (c.varies, c.numbers[0].word not in _AMBIGUOUS))
            word = column.numbers[0].word
            # In sft_steps1000_5.pt the first number is a setting.
            if column.varies or not (varying and (word.endswith("s") or word in _AMBIGUOUS)):
                # Lightning's is the global step, even where a restart has moved the epochs.
                is_stated = "step=" in os.path.basename(self._paths[0])
                return column if is_stated or self._rises(column) else None
        if self._columns[Kind.EPOCH]:
            return self._beside_epoch(plain)
        if varying:
            return self._likeliest(varying)
        if not any(column.numbers[0].follows_generic_word for column in plain):
            labelled = self._labelled()
            if labelled and labelled.varies and labelled.numbers[0].stands_alone:
                return self._despite_its_label(labelled)
        if not plain or any(column.varies for column in self._columns[Kind.WITHIN]):
            return None
        # No number varies yet. In model_500_32k.pt, the 32k is more likely a length.
        column = max(reversed(plain), key=lambda each: each.numbers[0].scale == 1)
        self._may_be_size = not column.numbers[0].follows_generic_word
        if len(plain) > 1:
            self._doubt = "its name has several numbers"
        return column

    def _labelled(self) -> _Column | None:
        """Find a labelled column that may be the step, as in model_v_100 and unet_mse_1000."""
        able = [
            column
            for column in self._columns[Kind.LABELLED]
            if column.numbers[0].word in _OF_SAVES or column.is_too_round_for_a_score
        ]
        return max(reversed(able), key=lambda column: column.varies, default=None)

    def _despite_its_label(self, column: _Column) -> _Column:
        if (word := column.numbers[0].word) not in _OF_SAVES:
            self._doubt = f'the number after "{word}" may be a score or a setting'
        return column

    def _beside_epoch(self, plain: list[_Column]) -> _Column | None:
        if rising := [c for c in plain if c.varies and self._rises(c) and not self._is_score(c)]:
            return self._likeliest(rising)
        if len(set(self._epochs)) > 1:
            return None
        # There is one name so far. In run_2_epoch3.pt, the number before the epoch is no step.
        able = (c for c in plain if c.follows_epoch or c.numbers[0].word in ("ckpt", "checkpoint"))
        return next(reversed(list(able)), None)

    def _rises(self, column: _Column) -> bool:
        """Whether the column grows with the epochs. A count of batches restarts in each."""
        values = [value for _, value in sorted(zip(self._epochs, column.values, strict=True))]
        return len(set(self._epochs)) == 1 or (column.varies and values == sorted(values))

    def _is_score(self, column: _Column) -> bool:
        """Whether the column is a score. Unlike a step, that is not proportional to the epoch."""
        pairs = set(zip(self._epochs, column.values, strict=True))
        if len(pairs) > len(set(self._epochs)) or column.is_too_round_for_a_score:
            return False
        for first in (0, 1):  # the number of the first epoch
            rates = [value / (epoch + 1 - first) for epoch, value in pairs if epoch >= first]
            if len(rates) > 1 and max(rates) <= 1.02 * min(rates):
                return False
        number = column.numbers[0]
        has_own_word = not (number.follows_generic_word or number.word in _OF_BATCHES)
        return column.follows_epoch and (has_own_word or max(column.values) <= 100)

    def _likeliest(self, columns: list[_Column]) -> _Column:
        """Pick the column with the most distinct values, then a rising one, then the roundest."""
        tests: tuple[Callable[[_Column], object], ...] = (
            lambda column: len(set(column.values)),
            lambda column: column.values == sorted(column.values),
        )
        for test in tests:
            best = max(map(test, columns))  # type: ignore[type-var]
            columns = [column for column in columns if test(column) == best]
        if len(columns) > 1:
            self._doubt = "several numbers in its name change from save to save"
        return max(reversed(columns), key=_regularity)

    def _guesses(self) -> list[int | None]:
        within = self._columns[Kind.WITHIN]
        column = max(reversed(within), key=lambda each: each.varies, default=None)
        dates = [name.date for name in self._names]
        labelled = self._labelled()
        is_only_number = column is None and dates[0] is None
        if labelled and (is_only_number or (labelled.varies and not (column and column.varies))):
            return list(self._despite_its_label(labelled).values)
        if dates[0] is not None and not (column and column.varies):
            self._doubt = "the only number that changes in its name is a date"
            return dates
        if column is None:
            return dates
        first = column.numbers[0]
        if column.varies or (first.follows_generic_word and first.scale < 10**9):
            return list(column.values)
        return [int(number.value) for number in column.numbers]  # llama_7b.pt


def _regularity(column: _Column) -> tuple[int, int, int]:
    """Rank a column by how round and evenly spaced it is. Steps are both, and scores neither."""
    values, divisor = sorted(set(column.values)), column.divisor
    gaps = {later - earlier for earlier, later in pairwise(values)}
    return divisor if divisor >= _ROUND else 0, -len(gaps), int(min(gaps) in (values[0], values[1]))
