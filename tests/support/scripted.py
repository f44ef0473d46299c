"""A real tiny checkpoint whose generated text is written by the test."""

from ckpteval.tasks.requests import Generated
from ckpteval.worker.engine.language import LanguageEngine


def script(monkeypatch, outputs):
    """`outputs` lists each row's texts. Returns the list to which each prompt asked is added."""
    texts, asked = [text for row in outputs for text in row], []

    def generate(self, prompts, decoding, max_length):
        asked.extend(map(self.encoder.text, prompts))
        return [Generated(texts[index], False, "end_token") for index in decoding.indices]

    monkeypatch.setattr(LanguageEngine, "generate", generate)
    return asked
