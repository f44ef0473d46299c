"""Conversations are scored as the model's chat template writes the whole row."""

import datetime
import importlib.util
import json
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

from ckpteval.config.project import Project
from ckpteval.control import commands
from ckpteval.core.errors import UserError
from ckpteval.tasks.completion import Completion
from ckpteval.tasks.requests import Message
from ckpteval.worker.engine.tokenization import Encoder
from support.chats import CALLS, TOOLS, assistant, chat_tokenizer, user
from support.inprocess import CONFIG, evaluate
from support.models import hub_model, tiny_model

TASK = {"type": "completion", "data": "chat.jsonl", "messages": "messages"}
SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "content": "Rain"}
THOUGHTFUL = [
    user("Sky?"),
    assistant(" Blue ", reasoning_content="Day"),
    user("Now?"),
    assistant("Dark", reasoning_content="Night"),
]
WITH_A_CALL = [user("Sky?"), assistant(None, tool_calls=CALLS), RESULT, assistant("Wet")]
PARTS = [{"type": "text", "text": "Ra"}, {"type": "text", "text": "in"}]


def scored(project, tokenizer, row, **settings):
    """For each reply, the text of all its tokens and of those that are scored."""
    project.write_rows("chat.jsonl", [row])
    task = Completion.model_validate(TASK | settings)
    found = Encoder(tokenizer).tokens(task.requests(task.prepare()[0]))
    return [(tokenizer.decode(ids), tokenizer.decode(ids[first:])) for ids, first in found]


# Each text alternates between what is not scored and what is, with a bar between.
@pytest.mark.parametrize(
    ("template", "row", "text"),
    [
        (
            "reasoning",
            {"messages": THOUGHTFUL},
            "<user>Sky?</s><bot>|Blue</s>|<user>Now?</s><bot>|<think>Night</think>Dark</s>",
        ),
        (
            "reasoning",
            {"messages": WITH_A_CALL, "tools": TOOLS},
            "<has>weather<user>Sky?</s><bot>|<call>Oslo?</s>|<tool>Rain</s><bot>|"
            "<think></think>Wet</s>",
        ),
        (
            "reasoning",
            {"messages": [user("A"), assistant("Yes"), user("Yes"), assistant("Yes")]},
            "<user>A</s><bot>|Yes</s>|<user>Yes</s><bot>|<think></think>Yes</s>",
        ),
        (
            "moving",
            {"messages": [SYSTEM, user("A"), assistant("B"), user("C"), assistant("D")]},
            "[INST]A[/INST]|B</s>|[INST]Be brief. C[/INST]|D</s>",
        ),
        (
            "closing",
            {"messages": [user("A"), assistant("<b>B</b>"), user("C"), assistant("<b>B</b>")]},
            "<user>A<end><bot>|<b>B</b><end>|<user>C<end><bot>|<b>B</b></s>",
        ),
        (
            "eager",
            {"messages": [user("A"), assistant("B"), user("C"), assistant("D")]},
            "<user>A</s><bot>|B</s>|<user>C</s><bot>|D</s>",
        ),
        ("parts", {"messages": [user("A"), assistant("B")]}, "<user>A</s><bot>|B</s>"),
        ("eager", {"messages": [user(PARTS), assistant(PARTS)]}, "<user>Rain</s><bot>|Rain</s>"),
        (
            "dated",
            {"messages": [user("A"), assistant("B")]},
            "<s>26 Jul 2024<user>A</s><bot>|B</s>",
        ),
    ],
)
def test_the_loss_is_that_of_the_whole_rows_text(project, template, row, text):
    model, tokenizer = tiny_model(), chat_tokenizer(template)
    for part in (model, tokenizer):
        part.save_pretrained("runs/a/checkpoint-1")
    project.write_rows("chat.jsonl", [row])
    project.configure(tasks={"t": TASK})
    evaluate()
    encoded = tokenizer(text.replace("|", ""), add_special_tokens=False)
    is_scored = [i % 2 for i, piece in enumerate(text.split("|")) for _ in piece]
    ends = [encoded.token_to_chars(i).end - 1 for i in range(len(encoded.input_ids))]
    labels = [t if is_scored[end] else -100 for t, end in zip(encoded.input_ids, ends, strict=True)]
    loss = model(torch.tensor([encoded.input_ids]), labels=torch.tensor([labels])).loss
    assert project.values("t", "loss") == {1: pytest.approx(loss.item(), rel=1e-5)}


SPELLED_CALLS = [{"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
SHAREGPT = [
    {"from": "human", "value": "Sky?"},
    {"from": "function_call", "value": json.dumps(CALLS[0]["function"])},
    {"from": "observation", "value": "Rain"},
    {"from": "gpt", "value": "Wet"},
]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": SHAREGPT, "tools": json.dumps(TOOLS), "system": "Be brief."},
        {"messages": [{"from": "system", "value": "Be brief."}, *SHAREGPT], "tools": TOOLS},
        {"messages": json.dumps([SYSTEM, *WITH_A_CALL]), "chat_template_kwargs": {"tools": TOOLS}},
        {
            "messages": [
                SYSTEM,
                user("Sky?"),
                assistant("", tool_calls=SPELLED_CALLS),
                RESULT | {"content": PARTS},
                assistant("Wet", tool_calls=None),
            ],
            "tools": [json.dumps(TOOLS[0])],
        },
    ],
)
def test_every_form_of_a_conversation_gives_one_text(project, row):
    tokenizer = chat_tokenizer("reasoning")
    expected = tokenizer.apply_chat_template([SYSTEM, *WITH_A_CALL], tools=TOOLS, tokenize=False)
    found = scored(project, tokenizer, row)
    assert found[-1][0] == expected
    assert [reply for _, reply in found] == ["<call>Oslo?</s>", "<think></think>Wet</s>"]


@pytest.mark.parametrize("result", [{"rain": True}, [{"mm": 3}], 3])
def test_a_tools_result_reaches_the_template_as_data(project, result):
    template = "{% for m in messages %}{{ m.role }}{{ m.content | tojson }}</s>{% endfor %}"
    tokenizer = chat_tokenizer(template + "{{ 'assistant' if add_generation_prompt }}")
    turns = [user("Sky?"), RESULT | {"content": result}, assistant("Wet")]
    expected = tokenizer.apply_chat_template(turns, tokenize=False)
    assert scored(project, tokenizer, {"messages": turns}) == [(expected, '"Wet"</s>')]


def test_the_nulls_with_which_parquet_pads_messages_are_no_part_of_them(project):
    row = {"messages": WITH_A_CALL, "tools": TOOLS}
    project.write_rows("chat.jsonl", [row])
    pd.DataFrame([row]).to_parquet("chat.parquet")
    tokenizer = chat_tokenizer("reasoning")
    assert scored(project, tokenizer, row, data="chat.parquet") == scored(project, tokenizer, row)


def test_an_edit_to_a_call_or_a_tool_changes_the_task(project):
    def key(row):
        project.write_rows("chat.jsonl", [row])
        task = Completion.model_validate(TASK)
        return task.key(task.prepare())

    row = {"messages": WITH_A_CALL, "tools": TOOLS}
    edits = [json.loads(json.dumps(row).replace(old, "x")) for old in ("Oslo", "The sky")]
    assert len({key(each) for each in (row, *edits)}) == 3
    assert key(row | {"id": 7}) == key(row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user([{"type": "image"}]), assistant("A")]}, 'type "image" with no "text"'),
        ({"messages": [user("A"), assistant(None)]}, 'message 2 needs a "role" and a "content"'),
        ({"messages": [user("A"), assistant("", tool_calls="{")]}, "must hold JSON objects"),
        (
            {"messages": THOUGHTFUL, "chat_template_kwargs": {"chat_template": "x"}},
            "cannot set chat_template",
        ),
    ],
)
def test_what_cannot_be_scored_is_refused(project, row, message):
    with pytest.raises(UserError, match=f"chat.jsonl, line 1.*{re.escape(message)}"):
        scored(project, chat_tokenizer("reasoning"), row)


def test_a_reply_that_the_template_leaves_out_is_an_error(project):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(UserError, match="leaves out the reply 'B'"):
        scored(project, chat_tokenizer(template), {"messages": [user("A"), assistant("B")]})


def test_a_prompt_has_a_fixed_date_and_only_the_templates_start_token():
    date = datetime.datetime(2024, 7, 26)
    for form in ("%Y-%m-%d", "%A, %B %-d, %y at %H:%M"):
        tokenizer = chat_tokenizer(
            f"\n{{{{ strftime_now('{form}') }}}}{{{{ messages[0].content }}}}"
        )
        (ids,) = Encoder(tokenizer).prompts([(Message("user", "Hi"),)])
        assert tokenizer.decode(ids) == f"\n{date.strftime(form)}Hi"


def real_template(name):
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("trl, which ships the templates of many models, is not installed")
    path = Path(trl.origin).with_name("chat_templates") / f"{name}.jinja"
    if not path.exists():
        pytest.skip(f"this version of trl has no template {name}")
    return path.read_text(encoding="utf-8")


CALLED = '{"name": "weather", "arguments": {"city": "Oslo"}}'
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("family", "turns", "replies"),
    [
        ("llama3_1", THOUGHTFUL, ["Blue<|eot_id|>", "Dark<|eot_id|>"]),
        ("llama3_1_v2", THOUGHTFUL, ["Blue<|eot_id|>", "Dark<|eot_id|>"]),
        (
            "llama3_2",
            WITH_A_CALL,
            [CALLED.replace("arguments", "parameters") + "<|eot_id|>", "Wet<|eot_id|>"],
        ),
        (
            "qwen2_5",
            WITH_A_CALL,
            [f"<tool_call>\n{CALLED}\n</tool_call><|im_end|>\n", "Wet<|im_end|>\n"],
        ),
        (
            "qwen3",
            THOUGHTFUL,
            [" Blue <|im_end|>\n", "<think>\nNight\n</think>\n\nDark<|im_end|>\n"],
        ),
        ("gemma3", [SYSTEM, *THOUGHTFUL], ["Blue<end_of_turn>\n", "Dark<end_of_turn>\n"]),
        ("mistral", [SYSTEM, *THOUGHTFUL], ["  Blue </s>", " Dark</s>"]),
        ("smollm2", THOUGHTFUL, [" Blue <|im_end|>\n", "Dark<|im_end|>\n"]),
        ("phi3", THOUGHTFUL, [" Blue <|end|>\n", "Dark<|end|>\n</s>"]),
        ("olmo3_instruct", THOUGHTFUL, [" Blue <|im_end|>\n", "Dark</s>"]),
        (
            "gptoss",
            [*WITH_A_CALL, user("So?"), assistant("Stay")],
            [
                " to=functions.weather<|channel|>commentary json"
                '<|message|>{"city": "Oslo"}<|call|>',
                f"{FINAL}Wet<|end|>",
                f"{FINAL}Stay<|return|>",
            ],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_real_templates(project, monkeypatch, family, turns, replies):
    tokenizer = chat_tokenizer(real_template(family))
    tools = TOOLS if RESULT in turns else None
    found = scored(project, tokenizer, {"messages": turns, "tools": tools})
    assert [reply for _, reply in found] == replies

    class ThatDay(datetime.datetime):
        now = classmethod(lambda cls: cls(2024, 7, 26))

    monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", ThatDay)
    whole = tokenizer.apply_chat_template(turns, tools=tools, tokenize=False)
    assert all(whole.startswith(text) for text, _ in found)


def test_a_real_tokenizer_scores_the_tokens_that_transformers_marks(project):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_model("distilbert/distilgpt2"))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = real_template("smollm2_training")
    # The newline that starts a reply merges with the one that ends its header.
    turns = [user("Sky?"), assistant("\n\nBlue"), user("Now?"), assistant("Dark")]
    marked = tokenizer.apply_chat_template(turns, return_assistant_tokens_mask=True)
    pairs = zip(marked["input_ids"], marked["assistant_masks"], strict=True)
    replies = [reply for _, reply in scored(project, tokenizer, {"messages": turns})]
    assert "".join(replies) == tokenizer.decode([token for token, mask in pairs if mask])


def save_speaker(folder, words, ends):
    """A model that answers "<bot>" with these tokens, whatever came before."""
    tokenizer = chat_tokenizer("eager")
    tokenizer.add_tokens(["<bot>", *words])
    model = tiny_model(vocab_size=len(tokenizer))
    ids = tokenizer.convert_tokens_to_ids(["<bot>", *words])
    with torch.no_grad():
        for weight in model.model.layers.parameters():
            weight.zero_()
        model.lm_head.weight.zero_()
        for place, token in enumerate(ids[:-1]):
            model.model.embed_tokens.weight[token] = torch.eye(32)[place]
            model.lm_head.weight[ids[place + 1], place] = 9
    model.generation_config.eos_token_id = [1, *tokenizer.convert_tokens_to_ids(ends)]
    for part in (model, tokenizer):
        part.save_pretrained(folder)


WRITE = {"type": "generation", "data": "q.jsonl", "prompt": "q", "target": "a", "chat": True}


@pytest.mark.parametrize("fast", [True, False])
def test_an_end_token_that_is_not_special_is_no_part_of_the_answer(project, fast):
    save_speaker("runs/a/checkpoint-1", ["Paris", "<end_of_turn>", "more"], ["<end_of_turn>"])
    project.write_rows("q.jsonl", [{"q": "Capital?", "a": "Paris"}])
    source = {"path": "runs", "model": {"fast": fast}}
    project.configure(checkpoints=[source], tasks={"t": WRITE | {"max_new_tokens": 8}})
    evaluate()
    (sample,) = project.samples("a", 1, "t")
    assert (sample["output"], sample["exact_match"]) == ("Paris", 1)
    assert sample["ended_by"] == "end_token"


def test_the_blank_line_that_ends_chat_answers_is_mentioned(project, capsys):
    def said():
        commands.check(Project.load(CONFIG))
        return " ".join(capsys.readouterr().out.split())

    save_speaker("runs/a/checkpoint-1", ["One", "\n\n", "Two", "<eot>"], ["<eot>"])
    project.write_rows("q.jsonl", [{"q": "Count", "a": "One"}])
    stops = {"default": {}, "stated": {"stop": ["\n\n"]}, "none": {"stop": []}}
    stops["plain"] = {"chat": False}
    project.configure(tasks={name: WRITE | {"max_new_tokens": 8} | s for name, s in stops.items()})
    assert re.findall(r"(\w+): a blank line ends each answer.*?`stop: \[\]`", said()) == ["default"]
    evaluate()
    assert "default: a blank line ended 1 of 1 answers at a@1" in said()
    assert [project.samples("a", 1, t)[0]["output"] for t in ("default", "none")] == [
        "One",
        "One\n\nTwo",
    ]


@pytest.mark.parametrize("family", ["gemma4", "gptoss"])
def test_sharegpts_bare_functions_reach_a_template_that_needs_tools(project, family):
    tokenizer = chat_tokenizer(real_template(family))
    bare, wrapped = (
        scored(project, tokenizer, {"messages": WITH_A_CALL, "tools": tools})
        for tools in (json.dumps([TOOLS[0]["function"]]), TOOLS)
    )
    assert bare == wrapped and "The sky over a city" in bare[0][0]
