"""Several samples of one prompt, and stop texts in a model that thinks."""

import pytest
import torch

from ckpteval.tasks.requests import Decoding
from ckpteval.worker.engine.sampling import Sampler
from support.engine import PROMPTS, TOKENIZER, WINDOW, engine_for, model_of
from support.models import tiny_tokenizer

SAMPLED = Decoding(4, temperature=1.0)
EIGHT_EACH = [prompt for prompt in PROMPTS for _ in range(8)]


@pytest.mark.parametrize("tokens", [48, 1024])  # 48 parts a prompt's samples among three batches
def test_a_prompt_is_computed_once_and_batching_changes_no_sample(tokens):
    model = model_of("llama")
    engine, seen = engine_for(model, tokens), []
    engine.generate(EIGHT_EACH, SAMPLED, WINDOW)  # the self-check runs only this first time
    hook = model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].numel())
    )
    found = engine.generate(EIGHT_EACH, SAMPLED, WINDOW)
    hook.remove()
    encoded = map(TOKENIZER.encode, PROMPTS)
    prefixes = {tuple(ids[:end]) for ids in encoded for end in range(1, len(ids))}
    assert len(prefixes) < sum(seen) <= len(prefixes) + len(EIGHT_EACH) * 4 + 8
    assert found == engine_for(model, trust=False).generate(EIGHT_EACH, SAMPLED, WINDOW)
    assert len(set(found)) > 40


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize(
    "written, kept, ended_by",
    [
        ("a\n\nb</think>\n\nc\n\nd", "a\n\nb</think>\n\nc", "stop"),
        ("a\n\nb\n\nc", "a\n\nb\n\nc", "length"),
        ("a</think>b</s>", "a</think>b", "end_token"),
    ],
)
def test_a_stop_text_ends_only_the_answer(written, kept, ended_by, is_special):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["</think>"], special_tokens=is_special)
    tokens = tokenizer.encode(written, add_special_tokens=False)
    sampler = Sampler(tokenizer, Decoding(len(tokens), ("\n\n",), thinking="</think>"), [])
    sampler.begin([0])
    for token in tokens:
        sampler.extend([0], torch.eye(len(tokenizer))[[token]])
    assert sampler.generated(0, truncated=False) == (kept, False, ended_by)
