"""Runs commands, such as `save` or `lr 1e-4`, that the user sends to a running training loop."""

import datetime
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ckpteval.core.errors import did_you_mean
from ckpteval.training.checkpointer import Checkpointer
from ckpteval.training.inbox import Inbox
from ckpteval.training.randomness import random_state, set_random_state

_USAGE = {
    "save": "save",
    "eval": "eval",
    "quit": "quit [nosave]",
    "eval_quit": "eval_quit",
    "export": "export",
    "lr": "lr NUMBER",
    "loss_scale": "loss_scale NUMBER",
    "time": "time [to STEP]",
    "event": "event [clear]",
    "help": "help",
}

Action = Callable[[], object]


class Console:
    """Obeys commands from stdin and from a control file, between two steps.

    Under torch.distributed, every rank makes one and polls it. docs/training.md lists the commands.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        steps: int | None = None,
        *,
        evaluate: Callable[[], Mapping[str, Any] | None] | None = None,
        eval_every: int = 0,
        control_file: str | os.PathLike[str] | None = None,
        stdin: bool = True,
        save_on_quit: bool = True,
        export_on_save: bool = False,
        export_on_quit: bool = False,
    ) -> None:
        self._run, self._loop, self._steps = checkpointer, checkpointer._loop, steps
        self._ranks = self._loop.ranks
        self._evaluate, self._eval_every = evaluate, eval_every
        self._save_on_quit, self._export_on_quit = save_on_quit, export_on_quit
        control = Path(control_file or checkpointer.run_dir / "control")
        self._inbox = Inbox(control, stdin=stdin) if self._ranks.is_leader else None
        self._events: list[tuple[int, str]] = self._loop.notes.setdefault("events", [])
        # On resume, the saved step's events still have to run, except the quit that ended the run.
        self._events[:] = [
            e for e in self._events if e[0] > checkpointer.step or "quit" not in e[1].lower()
        ]
        self._started, self._evaluated = (time.monotonic(), checkpointer.step), checkpointer.step
        self._quitting: bool | None = None  # once set: whether to save
        if export_on_save:
            self._loop.after_save.append(checkpointer.export)

    @property
    def loss_scale(self) -> float:
        """The factor by which the loop should multiply its loss."""
        return float(self._loop.notes.get("loss_scale", 1.0))

    def poll(self) -> bool:
        """Call this before each step. It runs the due commands, and returns whether to go on."""
        step = self._run.step
        due = [text for at, text in self._events if at <= step]
        self._events[:] = [event for event in self._events if event[0] > step]
        for line in (*due, *self._ranks.shared(self._inbox.lines() if self._inbox else [])):
            self._loop.is_amended = True
            self._obey(line)
        if self._eval_every and step % self._eval_every == 0 and self._evaluated != step:
            self._eval()
        if self._quitting is None and (self._steps is None or step < self._steps):
            return True
        if self._quitting is False:
            self._loop.saved_step = step  # so that leaving the `with` block does not save
        elif step:
            self._save()
        if self._export_on_quit:
            self._export()
        return False

    def _obey(self, line: str) -> None:
        text, is_scheduled, when = (part.strip() for part in line.partition("@"))
        try:
            action, at = self._parse(text), _step(when) if is_scheduled else self._run.step
            if at < self._run.step:
                raise ValueError(f"step {at} is past: this is step {self._run.step}")
        except ValueError as error:
            self._say(f'ignored "{line.strip():.80}": {error}')
            return
        if at > self._run.step:
            self._events.append((at, text))
            self._say(f"{text} is scheduled for step {at}")
            return
        try:
            action()
        except Exception as error:  # a full disk or a slip in `evaluate` must not end training
            self._say(f"{text} failed, and training goes on: {error!r}")

    def _parse(self, text: str) -> Action:
        simple: dict[str, Action] = {
            "save": self._save,
            "eval": self._eval,
            "quit": partial(self._quit, self._save_on_quit),
            "quit nosave": partial(self._quit, False),
            "eval_quit": self._eval_and_quit,
            "export": self._export,
            "time": partial(self._time, self._steps),
            "event": self._list_events,
            "event clear": self._clear_events,
            "help": lambda: self._say(f"{', '.join(_USAGE.values())}; add @STEP to schedule one"),
        }
        match text.lower().split():
            case words if " ".join(words) in simple:
                return simple[" ".join(words)]
            case ["lr", number] if self._loop.optimizer is not None:
                return partial(self._set_learning_rate, _number(number))
            case ["lr", _]:
                raise ValueError("the Checkpointer was given no optimizer")
            case ["loss_scale", number]:
                return partial(self._set_loss_scale, _number(number))
            case ["time", "to", step]:
                return partial(self._time, _step(step))
            case [name, *_] if name in _USAGE:
                raise ValueError(f"write it as: {_USAGE[name]}")
        raise ValueError(f"no such command; {did_you_mean(text, _USAGE)}")

    def _say(self, text: str) -> None:
        self._ranks.say(f"step {self._run.step}: {text}")

    def _save(self, *, evaluate: bool = False) -> None:
        folder = self._run.save(evaluate=evaluate)
        self._say(f"saved {folder}{' for evaluation' * evaluate}" if folder else "saving is off")

    def _export(self) -> None:
        self._say(f"exported the weights to {self._run.export()}")

    def _eval(self) -> None:
        self._evaluated = self._run.step
        try:
            if self._evaluate is not None:
                found = self._ranks.by_leader(self._own_evaluation)
                self._run.metrics |= found
                self._say(", ".join(f"{k} {v:.4g}" for k, v in found.items()) or "evaluated")
        finally:
            self._save(evaluate=True)

    def _own_evaluation(self) -> dict[str, float]:
        """Call the user's `evaluate`, then restore the random state and the modules' modes."""
        assert self._evaluate is not None
        state = random_state()
        try:
            with self._loop.models.evaluating():
                return {name: float(value) for name, value in (self._evaluate() or {}).items()}
        finally:
            set_random_state(state)

    def _eval_and_quit(self) -> None:
        self._quit(save=True)
        self._eval()

    def _quit(self, save: bool) -> None:
        self._quitting = save
        self._say("quitting" if save else "quitting without saving")

    def _set_learning_rate(self, rate: float) -> None:
        self._loop.set_learning_rate(rate)
        self._say(f"the learning rate is {rate:g}")

    def _set_loss_scale(self, scale: float) -> None:
        self._loop.notes["loss_scale"] = scale
        self._say(f"the loss scale is {scale:g}")

    def _time(self, target: int | None) -> None:
        seconds, done = time.monotonic() - self._started[0], self._run.step - self._started[1]
        text = f"{done:,} steps in {_clock(seconds)}"
        if done:
            text += f", {seconds / done:.3g} s each"
        if done and target is not None:
            left = (target - self._run.step) * seconds / done
            text += f"; step {target} is " + (f"{_clock(left)} away" if left >= 0 else "past")
        self._say(text)

    def _clear_events(self) -> None:
        self._events.clear()
        self._list_events()

    def _list_events(self) -> None:
        listed = ", ".join(f"{text}@{at}" for at, text in sorted(self._events, key=lambda e: e[0]))
        self._say(f"scheduled: {listed or 'nothing'}")


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f'"{text}" is not a number of 0 or more')
    return number


def _step(text: str) -> int:
    if not re.fullmatch(r"[0-9][0-9_,]{0,15}", text):
        raise ValueError(f'"{text}" is not a step')
    return int(re.sub(r"[_,]", "", text))


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e12))))
