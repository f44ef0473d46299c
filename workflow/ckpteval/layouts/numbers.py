"""Finding the numbers in a checkpoint's name, and classifying each by the words around it."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from ckpteval.layouts.naming import ALIAS, AVERAGED, words_of

_NUMBER = re.compile(
    r"(?P<word>[a-z]*)(?P<joint>=[-+]|[-_=@]?)"
    r"(?P<number>\d+(,\d{3})*(\.\d+)?(e[-+]?\d+)?)"
    r"(?P<unit>(?!(epoch|step|iter)[-_=]\d)[a-z]*(?![a-z\d]))?"
)
_DATE = re.compile(
    r"(?<!\d)(?<!step[-_=])(?<!iter[-_=])("
    r"(20[12]\d[-_.]?(0[1-9]|1[0-2])[-_.]?(0[1-9]|[12]\d|3[01])|\d\d-\d\d-20[12]\d)"
    r"([-_t ]?([01]\d|2[0-3])(([-_:.]?[0-5]\d){2}|[-:][0-5]\d))?"
    r"|1[5-9]\d{8}(?<!000)"  # seconds since 1970
    r")(?!\d)"
)
# Numbers that are part of a word: a score's name, a precision or a version.
_IN_A_NAME = re.compile(r"(?<![a-z])(top[-_]?[15]|acc[15]|f1|map50)(?=[-_=@]+\d)")
_STEP_WORD = re.compile(r"(global)?steps?|iters?|iterations?|it|updates?|ba")
_OF_THE_SCHEDULE = re.compile(r"(?<![a-z])(warmup|max|total|(grad)?accum(ulation)?)$")
_BITS = re.compile(r"[-_]?bits?(?![a-z])")
_LABEL = re.compile(
    r"(val|valid|test|train|eval|dev|best|avg|mean)?"
    r"(acc|accuracy|loss|ppl|perplexity|score|metric|err|error|reward|return|m?ap|auc|auroc|wer"
    r"|cer|bleu|rouge|psnr|ssim|fid|m?iou|dice|r?mse|mae|nll|bpb|prec|recall|val)"
    r"|fold|rank|gpu|shard|part|[mtp]p|lr|wd|bs|size|v|version|fp|bf|float|int"
)
# At the start of a name, these say which of several models it is, as in reward_100.pt.
_OF_A_MODEL = ("reward", "val", "v", "score", "map", "metric")
_OF_ANY_CHECKPOINT = ("checkpoint", "ckpt", "model")
_UNITS = {"k": 10**3, "m": 10**6, "b": 10**9}
_SUFFIX = re.compile(r"(-v\d+)?\.(safetensors|sft|bin|pt|ckpt|pth(\.tar)?)$")


class Kind(Enum):
    STEP = auto()
    EPOCH = auto()
    PLAIN = auto()
    """A number on its own, as in net_500.pt."""
    WITHIN = auto()
    """A number inside a word, as in snap3.pt and gpt2.pt, or maybe a size, as in gpt_124M.pt."""
    LABELLED = auto()
    """A number after a word that usually names a score or a setting, as in acc_91 and mae_100."""
    OTHER = auto()
    """A fraction, a seed or a setting with an equals sign, as in top_k=5."""


class Number(NamedTuple):
    kind: Kind
    value: float
    word: str
    scale: int = 1
    """1000 for 2k. The value does not include it."""
    stands_alone: bool = True
    """False for the 2 of v2."""

    @property
    def follows_step_word(self) -> bool:
        return bool(_STEP_WORD.fullmatch(self.word))

    @property
    def scaled(self) -> int:
        return round(self.value * self.scale)

    @property
    def follows_generic_word(self) -> bool:
        """A number after `resnet` may be the model's size. One after `ckpt` counts saves."""
        return not self.word or self.word.endswith(_OF_ANY_CHECKPOINT)


class Name(NamedTuple):
    pattern: str
    """The name without its numbers. The successive saves of one trainer share it."""
    numbers: tuple[Number, ...]
    date: int | None
    """The digits of its date and time, if it has them."""

    @property
    def epoch(self) -> float | None:
        return next((float(n.value) for n in self.numbers if n.kind == Kind.EPOCH), None)


@lru_cache(maxsize=1 << 16)
def split_name(name: str, *, find_dates: bool = True) -> Name:
    text = _IN_A_NAME.sub("score", _SUFFIX.sub("", words_of(name)))
    date = _DATE.search(text) if find_dates else None
    text = _DATE.sub("#", text) if date else text
    numbers = tuple(_number(found, text) for found in _NUMBER.finditer(text))
    pattern = _NUMBER.sub(lambda found: f"{found['word']}0", text)
    words = re.findall(r"[a-z]+|[0#]", AVERAGED.sub("", ALIAS.sub("", pattern)))
    return Name(" ".join(words), numbers, int(re.sub(r"\D", "", date[0])) if date else None)


def _number(found: re.Match[str], text: str) -> Number:
    word, joint, digits, unit = found["word"], found["joint"], found["number"], found["unit"] or ""
    before, after = text[: found.start()].rstrip("-_"), text[found.end() :]
    whole = int(re.split("[.e]", digits.replace(",", ""))[0])
    value = whole if digits.isdecimal() else min(float(digits.replace(",", "")), 1e18)
    if word.endswith("epoch"):
        return Number(Kind.EPOCH, value if re.fullmatch(r"\d+\.\d\d?", digits) else whole, word)
    scale = _UNITS.get(unit, 1)
    if _BITS.match(unit or after):
        return Number(Kind.OTHER, value, word)
    if _STEP_WORD.fullmatch(word):
        kind = Kind.LABELLED if _OF_THE_SCHEDULE.search(before) else Kind.STEP
        return Number(kind, value if scale > 1 or "e" in digits else whole, word, scale)
    is_fraction = scale == 1 and bool(re.search("[.e]", digits))
    if is_fraction or "=" in joint or word == "seed":
        return Number(Kind.OTHER, value, word)
    stands_alone = bool(joint) or not word or word.endswith(_OF_ANY_CHECKPOINT)
    names_model = not before and word in _OF_A_MODEL and bool(joint)
    if _LABEL.fullmatch(word) and not names_model:
        return Number(Kind.LABELLED, value, word, scale, stands_alone)
    # In resnet_50_val_loss=0.3, all before the = may be the score's name.
    is_plain = stands_alone and unit in ("", "k", "steps") and not re.match(r"[a-z]|\w+=", after)
    return Number(Kind.PLAIN if is_plain else Kind.WITHIN, value, word, scale)
