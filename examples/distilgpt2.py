"""Two styles of text as sparse deltas on one frozen, pretrained DistilGPT2.

Needs transformers, and downloads the model (350 MB) on the first run. Takes about a minute on a CPU.
"""

import argparse
import inspect
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskedrl
from maskedrl.optim import MaskedAdam

NAME, LENGTH, STEPS = "distilbert/distilgpt2", 48, 30
# Both texts come with Python.
TEXTS = {"Python source": inspect.getsource(argparse), "help pages": " ".join(topics["specialnames"].split())}

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)


def split(text: str) -> tuple[Tensor, Tensor]:
    """Rows of tokens to train on, and eight to hold out."""
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows))]
    return rows[8:], rows[:8]


@torch.no_grad()
def perplexity(rows: Tensor) -> float:
    return round(model.eval()(rows, labels=rows).loss.exp().item(), 2)


data = [split(text) for text in TEXTS.values()]
print(
    "held-out perplexity, pretrained:",
    {name: perplexity(rows) for name, (_, rows) in zip(TEXTS, data, strict=True)},
)

maskedrl.convert(model, num_tasks=len(TEXTS), pretrained=True, density=0.02)
print(f"each task trains {sum(p.numel() for p in maskedrl.task_parameters(model, 0)):,} parameters")
optimizer = MaskedAdam(model.parameters(), lr=2e-3)

for task, (training, _) in enumerate(data):
    maskedrl.set_task(model, task)
    model.train()
    for batch in torch.randint(len(training), (STEPS, 4)):
        optimizer.zero_grad()
        model(training[batch], labels=training[batch]).loss.backward()
        optimizer.step()
    scores = {}
    for other, name in enumerate(TEXTS):
        maskedrl.set_task(model, other)
        scores[name] = perplexity(data[other][1])
    print(f"after task {task}:", scores)

plain = maskedrl.export(model, task=1)  # a stock GPT2LMHeadModel, ready for save_pretrained
prompt = tokenizer("This method is called", return_tensors="pt")
print(tokenizer.decode(plain.generate(**prompt, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id)[0]))
