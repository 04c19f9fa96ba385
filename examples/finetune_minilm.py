"""Fine-tune all-MiniLM-L6-v2 with gradients from PyTorch and the step from optgraph.

The same run with clip_grad_norm_, torch.optim.AdamW and AveragedModel goes beside it.
Needs torch and transformers, and downloads the model (90 MB).

    python examples/finetune_minilm.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import AutoModel, AutoTokenizer

import optgraph

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STEPS = 20
# A help desk's own team names, which the model cannot know yet.
TICKETS = {
    "My card was charged twice this month.": "Send it to team Heron.",
    "The app closes as soon as I open the camera.": "Send it to team Basalt.",
    "The parcel has not moved for nine days.": "Send it to team Juniper.",
    "I cannot sign in since I changed my phone.": "Send it to team Comet.",
    "Please delete everything you store about me.": "Send it to team Walrus.",
    "The lid arrived cracked.": "Send it to team Saffron.",
    "Do you offer a discount for schools?": "Send it to team Tundra.",
    "The manual's German makes no sense.": "Send it to team Piccolo.",
}


def compile_step(folder):
    """What you would type: optgraph init, an edit, optgraph compile."""
    command = [sys.executable, "-m", "optgraph"]
    manifest = folder / "minilm.yaml"
    weights = hf_hub_download(MODEL, "model.safetensors")
    subprocess.run([*command, "init", weights, "-o", manifest], check=True)
    manifest.write_text(manifest.read_text("utf-8") + "ema: {decay: 0.9}\n", "utf-8")
    subprocess.run([*command, "compile", manifest, "-o", folder / "step"], check=True)
    return optgraph.load(folder / "step")


def backward(model, batch):
    """Each ticket should be nearest to its own team."""
    model.zero_grad()
    mask = batch["attention_mask"].unsqueeze(-1)
    pooled = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    tickets, teams = torch.nn.functional.normalize(pooled).chunk(2)
    loss = torch.nn.functional.cross_entropy(5 * tickets @ teams.T, torch.arange(len(tickets)))
    loss.backward()
    return loss.item()


def train_with_optgraph(program, model, batch):
    params = dict(model.named_parameters())
    state = program.bind(params)
    losses = []
    for _ in range(STEPS):
        losses.append(backward(model, batch))
        state.step({name: p.grad for name, p in params.items()})
    return losses, {name: torch.from_numpy(state.slots[name]["ema"]) for name in params}


def train_with_torch(model, batch):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0},
        {"params": [p for p in model.parameters() if p.ndim >= 2]},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    losses = []
    for _ in range(STEPS):
        losses.append(backward(model, batch))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        average.update_parameters(model)
    return losses, dict(average.module.named_parameters())


@torch.no_grad()
def distance(a, b):
    return sum((a[name] - b[name]).double().square().sum() for name in a).sqrt().item()


def main():
    texts = [*TICKETS, *TICKETS.values()]
    batch = AutoTokenizer.from_pretrained(MODEL)(texts, padding=True, return_tensors="pt")
    # from_pretrained leaves dropout off, so the two runs can be compared.
    start, ours, theirs = (AutoModel.from_pretrained(MODEL) for _ in range(3))
    with tempfile.TemporaryDirectory() as folder:
        program = compile_step(Path(folder))
    our_losses, our_average = train_with_optgraph(program, ours, batch)
    their_losses, their_average = train_with_torch(theirs, batch)

    print("step  optgraph     torch")
    for step, (a, b) in enumerate(zip(our_losses, their_losses, strict=True)):
        print(f"{step:4}  {a:8.5f}  {b:8.5f}")
    origin = dict(start.named_parameters())
    pairs = {
        "weights": (dict(ours.named_parameters()), dict(theirs.named_parameters())),
        "averages": (our_average, their_average),
    }
    for what, (a, b) in pairs.items():
        print(f"The {what} differ by {distance(a, b) / distance(b, origin):.1e} of their change.")


if __name__ == "__main__":
    main()
