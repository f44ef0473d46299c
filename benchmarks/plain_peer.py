"""The sweep as a plain batched transformers loop, the peer on a machine without lm_eval.

It follows the harness's rules, and writes its scores and texts under the harness's names.

Usage: python plain_peer.py CHECKPOINT TASK_FOLDER DEVICE DTYPE OUT TASK...
"""

import json
import math
import re
import sys
from pathlib import Path

import torch
import transformers

from workload import GSM_NEW_TOKENS, GSM_STOP, WINDOW

BATCH = 8


class Loop:
    def __init__(self, checkpoint, folder, device, dtype, out):
        self.folder, self.out = Path(folder), Path(out)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=getattr(torch, dtype), device_map=device
        )

    def rows(self, name):
        return list(map(json.loads, (self.folder / f"{name}.jsonl").read_text().splitlines()))

    def pair(self, context, continuation):
        """The tokens, and how many of the last are scored."""
        before = self.tokenizer.encode(context)
        after = self.tokenizer.encode(context + continuation)[len(before) :]
        return (before + after)[-WINDOW - 1 :], len(after)

    @torch.inference_mode()
    def score(self, spans):
        """Each span's log-likelihood, and whether greedy decoding gives it."""
        order, scores = sorted(range(len(spans)), key=lambda i: -len(spans[i][0])), {}
        for first in range(0, len(order), BATCH):
            batch = order[first : first + BATCH]
            rows = [torch.tensor(spans[i][0], device=self.model.device) for i in batch]
            inputs = torch.nn.utils.rnn.pad_sequence([row[:-1] for row in rows], batch_first=True)
            for index, row, logits in zip(batch, rows, self.model(inputs).logits, strict=True):
                count = spans[index][1]
                logprobs = logits[len(row) - 1 - count : len(row) - 1].float().log_softmax(1)
                total = logprobs.gather(1, row[-count:, None]).sum().item()
                scores[index] = total, torch.equal(logprobs.argmax(1), row[-count:])
        return [scores[index] for index in range(len(spans))]

    def arc(self, name="arc", shots=""):
        rows, acc, acc_norm = self.rows(name), 0, 0
        pairs = [(f"{shots}{r['query']}\nAnswer:", f" {c}") for r in rows for c in r["choices"]]
        scores = iter(self.score([self.pair(*each) for each in pairs]))
        for row in rows:
            totals = torch.tensor([next(scores)[0] for _ in row["choices"]])
            lengths = torch.tensor(list(map(len, row["choices"])))
            acc += int(totals.argmax()) == row["gold"]
            acc_norm += int((totals / lengths).argmax()) == row["gold"]
        return {"acc": acc / len(rows), "acc_norm": acc_norm / len(rows)}

    def arc_5shot(self):
        shots = (
            f"{r['query']}\nAnswer: {r['choices'][r['gold']]}\n\n" for r in self.rows("arc_shots")
        )
        return self.arc("arc_5shot", "".join(shots))

    def lambada(self):
        texts = (row["text"].rsplit(" ", 1) for row in self.rows("lambada"))
        scores = self.score([self.pair(context, f" {word}") for context, word in texts])
        totals, greedy = zip(*scores, strict=True)
        return {
            "acc": sum(greedy) / len(greedy),
            "perplexity": math.exp(-sum(totals) / len(totals)),
        }

    def wikitext(self):
        texts, spans = [row["text"] for row in self.rows("wikitext")], []
        for text in texts:
            tokens = [
                self.tokenizer.bos_token_id,
                *self.tokenizer.encode(text, add_special_tokens=False),
            ]
            for first in range(1, len(tokens), WINDOW):
                scored = len(tokens[first : first + WINDOW])
                spans.append((tokens[: first + WINDOW][-WINDOW - 1 :], scored))
        nats = -sum(total for total, _ in self.score(spans))
        return {
            "word_perplexity": math.exp(nats / sum(len(re.split(r"\s+", text)) for text in texts)),
            "byte_perplexity": math.exp(nats / sum(len(text.encode()) for text in texts)),
        }

    def gsm8k(self):
        examples = self.rows("gsm8k_shots")
        shots = "".join(f"Question: {r['question']}\nAnswer: {r['answer']}\n\n" for r in examples)
        rows, texts = self.rows("gsm8k"), []
        for first in range(0, len(rows), BATCH):
            prompts = [f"{shots}Question: {r['question']}\nAnswer:" for r in rows[first:][:BATCH]]
            inputs = self.tokenizer(prompts, padding=True, return_tensors="pt").to(
                self.model.device
            )
            written = self.model.generate(
                inputs.input_ids,
                attention_mask=inputs.attention_mask,
                max_new_tokens=GSM_NEW_TOKENS,
                do_sample=False,
                pad_token_id=self.tokenizer.pad_token_id,
            )[:, inputs.input_ids.shape[1] :]
            for text in self.tokenizer.batch_decode(written, skip_special_tokens=True):
                texts.append(re.split("|".join(GSM_STOP), text)[0])
        lines = (json.dumps({"resps": [[text]]}) + "\n" for text in texts)
        (self.out / "samples_sweep_gsm8k.jsonl").write_text("".join(lines))
        right = sum(text == row["answer"] for text, row in zip(texts, rows, strict=True))
        return {"exact_match": right / len(rows)}


def main(checkpoint, folder, device, dtype, out, *tasks):
    Path(out).mkdir()
    loop = Loop(checkpoint, folder, device, dtype, out)
    results = {
        f"sweep_{task}": {f"{name},none": value for name, value in getattr(loop, task)().items()}
        for task in tasks
    }
    Path(out, "results.json").write_text(json.dumps({"results": results}))


if __name__ == "__main__":
    main(*sys.argv[1:])
