"""Tiny models of real architectures, and which of their matrices are hidden layers."""

import re
from typing import NamedTuple

import torch
import transformers

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _SIZES | {"intermediate_size": 24, "vocab_size": 32, "max_position_embeddings": 8}
_DECODER = _TEXT | {"num_key_value_heads": 1, "tie_word_embeddings": False}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 32}
_GPT = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 32, "n_positions": 8}
_IMAGES = {"image_size": 8, "patch_size": 4}
_BERT_LAYERS = r"layer\.\d\.(attention\.self\.\w+|.*dense)\.weight"


class Architecture(NamedTuple):
    class_name: str
    settings: dict
    # A pattern for the names of the hidden matrices, and how many there are.
    hidden: str
    count: int

    def model(self):
        torch.manual_seed(0)
        kind = getattr(transformers, self.class_name)
        return kind(kind.config_class(**self.settings))

    def hidden_names(self, model):
        names = {name for name, _ in model.named_parameters() if re.search(self.hidden, name)}
        assert len(names) == self.count, names
        return names


LANGUAGE_MODELS = {
    "gpt2": Architecture(
        "GPT2LMHeadModel", _GPT | {"bos_token_id": 0, "eos_token_id": 0}, r"\.c_\w+\.weight", 8
    ),
    "llama": Architecture("LlamaForCausalLM", _DECODER, r"_proj\.weight", 14),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        _T5 | {"decoder_start_token_id": 0},
        r"\.(q|k|v|o|wi|wo)\.weight",
        32,
    ),
    "bert": Architecture("BertForMaskedLM", _TEXT, _BERT_LAYERS, 12),
}
OTHERS = {
    "classifier": Architecture("BertForSequenceClassification", _TEXT, _BERT_LAYERS, 12),
    "headless": Architecture("LlamaModel", _DECODER, r"_proj\.weight", 14),
    "experts": Architecture(
        "MixtralForCausalLM",
        _DECODER | {"num_local_experts": 4},
        r"_proj(\.weight)?$|gate\.weight|\.w\d\.weight",
        14,
    ),
    "vit": Architecture(
        "ViTForImageClassification",
        _SIZES | _IMAGES | {"intermediate_size": 24},
        r"layers?\.\d\.(?!layernorm).*\.weight",
        12,
    ),
    "resnet": Architecture(
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"},
        r"stages.*convolution\.weight",
        5,
    ),
}


def names_under(optimizer_groups, kind):
    """The names in the groups of this `kind`, which is None for the optimizer's own."""
    groups = [group for group in optimizer_groups if group.get("kind") == kind]
    return {name for group in groups for name in group["param_names"]}
