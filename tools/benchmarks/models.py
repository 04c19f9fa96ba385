"""The models whose whole iterations the benchmarks of memory and of the step in backward run."""

import torch
import transformers

MODEL, MODEL_PARAMETERS = "distilbert/distilgpt2", 81_912_576
TINY = {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 512}
# A CPU without bfloat16 instructions takes seconds even for so few.
TOKENS = 8
STACK_WIDTH, STACK_LAYERS = 1024, 96
STACK_PARAMETERS = STACK_LAYERS * STACK_WIDTH * (STACK_WIDTH + 1)


def language_model(dtype, is_tiny):
    """A model, and a function that gives its loss on one sequence."""
    models = transformers.AutoModelForCausalLM
    if is_tiny:
        model = models.from_config(transformers.GPT2Config(**TINY), dtype=dtype)
    else:
        model = models.from_pretrained(MODEL, dtype=dtype)
        assert model.num_parameters() == MODEL_PARAMETERS
    for param in model.parameters():
        param.data = param.data.clone()  # out of the mapped file
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    return model.train(), lambda: model(tokens, labels=tokens, use_cache=False).loss


def stack(dtype, is_tiny):
    """A deep stack of equal linear layers, and a function that gives its loss on one input."""
    width, count = (64, 2) if is_tiny else (STACK_WIDTH, STACK_LAYERS)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, dtype=dtype) for _ in range(count)))
    return model, lambda: model(torch.ones(1, width, dtype=dtype)).float().square().mean()
