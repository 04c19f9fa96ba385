"""Two real tasks on the docstrings of Python's standard library, for `compare_precision.py`.

Each has a model, a manifest, a loss on some of its `rows`, and the first of those held out.
"""

import ast
import random
import sysconfig
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
)

LIBRARY = Path(sysconfig.get_path("stdlib"))
PACKAGES = ["asyncio", "concurrent", "email", "http", "importlib", "json", "logging"]
PACKAGES += ["multiprocessing", "unittest", "urllib", "xml"]


def files_of(package):
    paths = (LIBRARY / package).rglob("*.py")
    return sorted(path for path in paths if "test" not in path.parent.parts[-2:])


def docstrings(files):
    for path in files:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                yield ast.get_docstring(node)


def shuffled(items):
    return random.Random(0).sample(list(items), len(items))


class FineTune:
    """MiniLM learns to tell from a docstring's first line which package it is from."""

    title, name = "MiniLM, fine-tuned", "sentence-transformers/all-MiniLM-L6-v2"
    batch, tokens, held_out = 16, 20, 400

    def __init__(self):
        found = {}
        for label, package in enumerate(PACKAGES):
            for text in docstrings(files_of(package)):
                found.setdefault(text.partition("\n")[0], label)
        texts, labels = zip(*shuffled(found.items()), strict=True)
        self.data = AutoTokenizer.from_pretrained(self.name)(
            list(texts), padding=True, truncation=True, max_length=self.tokens, return_tensors="pt"
        )
        self.labels, self.rows = torch.tensor(labels), len(labels)
        self.summary = f"{self.rows} lines"

    def model(self):
        return AutoModelForSequenceClassification.from_pretrained(
            self.name, num_labels=len(PACKAGES)
        )

    def manifest(self, steps):
        return {"optimizer": {"kind": "adamw", "lr": 5e-5}}

    def loss(self, model, rows):
        logits = model(self.data["input_ids"][rows], self.data["attention_mask"][rows]).logits
        return cross_entropy(logits.float(), self.labels[rows])


class LanguageModel:
    """A small GPT-2 learns the docstrings from scratch.

    Its tables are not tied, so a rare token has rare gradients in the embedding and tiny ones in
    the head. A row is narrower than a block of 8-bit moments, so every block has two tokens in it.
    """

    title, tokenizer = "A language model, from scratch", "distilbert/distilgpt2"
    batch, tokens, held_out, width = 8, 32, 256, 48

    def __init__(self):
        files = sorted(LIBRARY.glob("*.py")) + [x for name in PACKAGES for x in files_of(name)]
        texts = shuffled(dict.fromkeys(" ".join(text.split()) for text in docstrings(files)))
        tokenize = AutoTokenizer.from_pretrained(self.tokenizer)
        ids = [x for text in tokenize(texts)["input_ids"] for x in (*text, tokenize.eos_token_id)]
        self.data = torch.tensor(ids).unfold(0, self.tokens + 1, self.tokens)
        self.rows = len(self.data)
        self.summary = f"{len(ids)} tokens, {len(set(ids))} of {len(tokenize)} kinds"

    def model(self):
        sizes = {"n_embd": self.width, "n_layer": 2, "n_head": 2, "n_positions": self.tokens}
        dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
        return GPT2LMHeadModel(GPT2Config(**sizes, **dropout, tie_word_embeddings=False))

    def manifest(self, steps):
        return {
            "optimizer": {"kind": "adamw", "lr": 3e-3},
            "schedule": {"kind": "cosine", "warmup_steps": steps // 10, "total_steps": steps},
        }

    def loss(self, model, rows):
        logits = model(self.data[rows, :-1], use_cache=False).logits
        return cross_entropy(logits.float().flatten(0, 1), self.data[rows, 1:].flatten())


TASKS = {"minilm": FineTune, "lm": LanguageModel}
