"""Scores windows of token files, a bounded number of ids at a time, and without a tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ckpteval.core.errors import InputsChanged, UserError
from ckpteval.core.files import stamp
from ckpteval.tasks.requests import Likelihood, Window
from ckpteval.worker.engine.language import LanguageEngine
from ckpteval.worker.engine.model import inference, stated_window
from ckpteval.worker.engine.spans import Span
from ckpteval.worker.engine.tokenization import Encoded

_IDS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class WindowEngine:
    engine: LanguageEngine

    @inference()
    def score(self, windows: Sequence[Window], max_length: int) -> list[Likelihood]:
        self._require_fit(windows)
        likelihoods, at_once = list[Likelihood](), max(1, _IDS_AT_ONCE // max_length)

        def report(start: int, size: int, share: float) -> None:
            self.engine.progress((start + share * size) / len(windows))

        for start in range(0, len(windows), at_once):
            spans = _spans(windows[start : start + at_once])
            encoded = Encoded(spans, list(range(len(spans) + 1)), [False] * len(spans))
            engine = replace(self.engine, progress=partial(report, start, len(spans)))
            likelihoods += engine.likelihoods(encoded)
        return likelihoods

    def _require_fit(self, windows: Sequence[Window]) -> None:
        model, worst = self.engine.model, max(windows, key=lambda window: window.highest)
        if worst.highest >= model.vocabulary:
            raise UserError(
                f"{worst.file.path} has the id {worst.highest}, but the model's vocabulary has "
                f"only {model.vocabulary} tokens",
                f"check that its dtype is {np.dtype(worst.file.dtype).name}, and that it was made "
                "with this model's tokenizer",
            )
        longest = max(window.end - window.start - 1 for window in windows)
        if longest > (own := stated_window(model.config) or longest):
            raise UserError(
                f"a window has {longest} tokens, but the model takes only {own}",
                "set max_length to the sequence length of its training",
            )


def _spans(windows: Sequence[Window]) -> list[Span]:
    try:
        pieces = [window.file.read(window.start, window.end) for window in windows]
    finally:  # a change also explains an error in reading
        for path, before in {window.file.path: window.stamp for window in windows}.items():
            if stamp(path) != before:
                raise InputsChanged(f"{path} changed after the job was planned")
    return [Span(ids.astype(np.int32), len(ids) - 1) for ids in pieces]
