"""Every PEFT method, and every way of adding tokens, scores as `PeftModel.from_pretrained` does."""

import peft
import pytest
import torch
import transformers

from support.inprocess import evaluate
from support.models import SENTENCES, reference_loss, text_task, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ON_WEIGHTS = {"target_modules": ["q_proj", "down_proj"]}
PROMPT = {"num_virtual_tokens": 3}
SETTINGS = {
    "ADALORA": ON_WEIGHTS | {"init_r": 4, "target_r": 2, "total_step": 10},
    "ADAMSS": ON_WEIGHTS | {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 2},
    "C3A": ON_WEIGHTS | {"block_size": 8},
    "CARTRIDGE": PROMPT,
    "CPT": {"cpt_token_ids": [5, 6, 7], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]},
    "FOURIERFT": ON_WEIGHTS | {"n_frequency": 20},
    "FROD": ON_WEIGHTS | {"progressbar": False},
    "IA3": ON_WEIGHTS | {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "MISS": ON_WEIGHTS | {"r": 4},
    "OFT": ON_WEIGHTS | {"oft_block_size": 8},
    "P_TUNING": PROMPT | {"encoder_hidden_size": 8},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "PSOFT": ON_WEIGHTS | {"r": 4},
    "ROAD": ON_WEIGHTS | {"group_size": 8},
    "SHADOW": {},
    "SHIRA": ON_WEIGHTS | {"r": 2},
    "TRAINABLE_TOKENS": {"token_indices": list(range(200, 320))},
    "VBLORA": ON_WEIGHTS | {"vector_length": 8, "num_vectors": 6},
    "VERA": ON_WEIGHTS | {"d_initial": 2.0},
    "WAVEFT": ON_WEIGHTS | {"n_frequency": 20},
}
# The first three need a task's number or further adapters. Lily's scores depend on the batch.
REFUSED = {"POLY", "MULTITASK_PROMPT_TUNING", "XLORA", "LILY"}
METHODS = {
    kind.value: (kind.value, SETTINGS.get(kind.value, ON_WEIGHTS))
    for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING
    if kind.value not in REFUSED
} | {
    name: ("LORA", ON_WEIGHTS | settings)
    for name, settings in {
        "olora": {"init_lora_weights": "olora"},
        "all linear": {"target_modules": "all-linear", "rank_pattern": {"q_proj": 2}},
        "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
        "own bias": {"lora_bias": True},
        "repeated layers": {"layer_replication": [(0, 2), (1, 2)]},
        "parameters": {"target_modules": [], "target_parameters": ["q_proj.weight"]},
        "activated": {"alora_invocation_tokens": tiny_tokenizer().encode(" the")[1:]},
    }.items()
}
METHODS["prefix with projection"] = (
    "PREFIX_TUNING",
    PROMPT | {"prefix_projection": True, "encoder_hidden_size": 8},
)
METHODS["top weights"] = ("VBLORA", SETTINGS["VBLORA"] | {"save_only_topk_weights": True})
METHODS["seeded"] = ("VERA", SETTINGS["VERA"] | {"save_projection": False})


def save_base(**settings):
    tiny_model(**settings).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")


def fresh_base(tokens=None):
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    if tokens:
        model.resize_token_embeddings(tokens)
    return model


def trained(model, method, settings, **options):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(model, config, **options)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


class Scored(torch.nn.Module):
    """PEFT's logits for the text's own tokens. Some methods add a penalty to their `loss`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        logits = self.model(input_ids=input_ids).logits[0, -input_ids.shape[1] : -1]
        loss = torch.nn.functional.cross_entropy(logits, labels[0, 1:])
        return transformers.modeling_outputs.CausalLMOutput(loss=loss)


def loss_by_peft(folder, tokenizer=None, tokens=None):
    model = peft.PeftModel.from_pretrained(fresh_base(tokens), folder)
    return pytest.approx(reference_loss(Scored(model), tokenizer), rel=2e-5)


def losses(project):
    project.configure(checkpoints=["runs"], tasks={"t": text_task(project)})
    evaluate()
    return project.states("t", "reason") | project.values("t", "loss")


def test_every_method_on_one_resident_base(project):
    save_base()
    expected = {}
    for step, (name, (method, settings)) in enumerate(METHODS.items()):
        trained(fresh_base(), method, settings).save_pretrained(f"runs/a/checkpoint-{step}")
        expected[name] = loss_by_peft(f"runs/a/checkpoint-{step}")
    bare = reference_loss(fresh_base())
    assert [name for name, loss in expected.items() if loss == bare] == []
    found = dict(zip(METHODS, losses(project).values(), strict=True))
    assert {name: loss for name, loss in found.items() if loss != expected[name]} == {}


ADDED = [320, 321]
WITH_NEW_TOKENS = [
    ("LORA", ON_WEIGHTS),
    ("LORA", ON_WEIGHTS | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ("LORA", ON_WEIGHTS | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("LORA", ON_WEIGHTS | {"modules_to_save": ["lm_head"]}),
    ("LORA", ON_WEIGHTS | {"trainable_token_indices": ADDED}),
    ("LORA", ON_WEIGHTS | {"trainable_token_indices": {"embed_tokens": ADDED}}),
    ("LORA", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    ("TRAINABLE_TOKENS", {"token_indices": ADDED}),
    ("IA3", SETTINGS["IA3"] | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ("LOHA", ON_WEIGHTS),
]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("name", "saved", "tokens"),
    [("default", "auto", 322), ("sft", True, 328), ("default", False, 322)],
)
def test_added_tokens(project, tied, name, saved, tokens):
    save_base(tie_word_embeddings=tied)
    tokenizer, expected = tiny_tokenizer(), {}
    tokenizer.add_tokens(["river", "baker"])
    assert len(tokenizer) == 322 and "river" in " ".join(SENTENCES)
    for step, (method, settings) in enumerate(WITH_NEW_TOKENS):
        folder = f"runs/a/checkpoint-{step}"
        model = trained(fresh_base(tokens), method, settings, adapter_name=name)
        model.save_pretrained(folder, save_embedding_layers=saved)
        tokenizer.save_pretrained(folder)
        inner = folder if name == "default" else f"{folder}/{name}"
        expected[step] = loss_by_peft(inner, tokenizer, tokens)
    found = losses(project)
    wrong = {step: found[step] for step in expected if found[step] != expected[step]}
    # Unless embeddings are saved, these two adapters show nothing of the new tokens.
    assert list(wrong) == ([] if saved else [0, 9]), wrong
    assert all("the model knows only 320 tokens" in reason for reason in wrong.values())


def test_adalora_once_it_has_pruned_ranks(project):
    save_base()
    model = trained(fresh_base(), "ADALORA", SETTINGS["ADALORA"] | {"tfinal": 2})
    for step in range(10):
        ids = torch.tensor([[3, 4, 5 + step]])
        model(input_ids=ids, labels=ids).loss.backward()
        model.base_model.update_and_allocate(step)
    assert model.active_peft_config.rank_pattern
    model.save_pretrained("runs/a/checkpoint-1")
    assert losses(project) == {1: loss_by_peft("runs/a/checkpoint-1")}


@pytest.mark.parametrize("method", ["POLY", "LILY"])
def test_a_method_without_one_score_for_a_text_is_refused(project, method):
    save_base()
    trained(fresh_base(), method, ON_WEIGHTS).save_pretrained("runs/a/checkpoint-1")
    assert f"{method} adapter" in losses(project)[1]
