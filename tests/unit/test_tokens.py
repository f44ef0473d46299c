"""Start tokens, answers that merge with their prompts, and telling two tokenizers apart."""

import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ckpteval.config.project import Project
from ckpteval.control.look import lookup
from ckpteval.results.analysis.compare import compare
from ckpteval.tasks.requests import Continuation, Document
from ckpteval.worker.engine.tokenization import Encoder
from support.inprocess import CONFIG, evaluate
from support.models import SENTENCES, save_model, text_task, tiny_model, tiny_tokenizer

TEXTS = ("Answer is here:\nAnswer was here:\n",) * 5


def tokens(tokenizer, request):
    """The context's ids and the scored ones."""
    ((ids, first),) = Encoder(tokenizer).tokens([request])
    return ids[:first].tolist(), ids[first:].tolist()


@pytest.mark.parametrize(
    ("added", "text", "opening"),
    [
        ("<s> $A", "The cat", [0]),
        ("$A", "The cat", [0]),
        ("<s> $A", "<s>The cat", [0]),
        ("$A", "<s>The cat", [0]),
        ("</s> <s> $A", "The cat", [1, 0]),
    ],
)
def test_a_document_starts_once(added, text, opening):
    tokenizer = tiny_tokenizer(added)
    own = tokenizer.encode("The cat", add_special_tokens=False)
    assert tokens(tokenizer, Document(text)) == (opening, own)


def test_an_end_token_that_the_tokenizer_adds_to_a_document_is_scored():
    own = tiny_tokenizer().encode("The cat", add_special_tokens=False)
    for added in ("<s> $A </s>", "$A </s>"):
        assert tokens(tiny_tokenizer(added), Document("The cat")) == ([0], [*own, 1])


def test_a_harness_task_keeps_the_harnesss_tokens():
    tokenizer = tiny_tokenizer(texts=TEXTS)
    assert tokens(tokenizer, Document("is", as_harness=True)) == ([0], tokenizer.encode("is"))
    context, whole = tokenizer.encode("Ans"), tokenizer.encode("Answer is here")
    request = Continuation("Ans", "wer is here", as_harness=True)
    assert tokens(tokenizer, request) == (context, whole[len(context) :])


def test_a_target_that_merges_with_its_prompt_is_scored_whole(project):
    model, tokenizer = tiny_model(), tiny_tokenizer(texts=TEXTS)
    for part in (model, tokenizer):
        part.save_pretrained("runs/a/checkpoint-1")
    targets = ["wer is here", "wer was here", "wer"]
    project.write_rows("rows.jsonl", [{"q": "Ans", "a": target} for target in targets])
    task = {"type": "completion", "data": "rows.jsonl", "prompt": "q", "target": "a"}
    project.configure(tasks={"t": task | {"delimiter": ""}})
    evaluate()
    prompt = tokenizer.encode("Ans")
    assert len(tokenizer.tokenize("Answer")) == 1
    for target, sample in zip(targets, project.samples("a", 1, "t"), strict=True):
        own = tokenizer.encode(target, add_special_tokens=False)
        labels = torch.tensor([[-100] * len(prompt) + own])
        loss = model(torch.tensor([prompt + own]), labels=labels).loss.item()
        assert sample["logprob"] == pytest.approx(-loss * len(own), rel=1e-5)


def metaspace_tokenizer():
    """It puts a space before a text, as SentencePiece does, and has the token ":\\n"."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Metaspace(prepend_scheme="first"),
            pre_tokenizers.Split("\n", "merged_with_previous"),
        ]
    )
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False)
    core.train_from_iterator(TEXTS, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


@pytest.mark.parametrize(("prompt", "target"), [("Ans", "wer is"), ("is here:\n", "Answer")])
def test_no_character_is_lost_or_added_where_prompt_and_target_meet(prompt, target):
    tokenizer = metaspace_tokenizer()
    context, scored = tokens(tokenizer, Continuation(prompt, target))
    assert context == tokenizer.encode(prompt)
    assert "".join(tokenizer.convert_ids_to_tokens(scored)) == target.replace(" ", "▁")


def test_compare_goes_by_the_tokens_and_not_by_the_tokenizers_files(project, capsys):
    for run in ("a", "resaved", "other"):
        save_model(f"runs/{run}/checkpoint-1")
    file = project.root / "runs/resaved/checkpoint-1/tokenizer.json"
    saved = json.loads(file.read_text())
    saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]  # the old way
    file.write_text(json.dumps(saved))
    tiny_tokenizer(texts=SENTENCES[:2]).save_pretrained("runs/other/checkpoint-1")
    project.configure(tasks={"t": text_task(project)})
    evaluate()
    for run, is_noted in (("resaved", False), ("other", True)):
        loaded = Project.load(CONFIG)
        found = lookup(loaded)
        compare(found, ("a@1", f"{run}@1"), [], as_json=False, flips=0)
        assert ("different tokenizers" in capsys.readouterr().err) == is_noted
