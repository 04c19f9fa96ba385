import pytest

from optgraph.manifest.torch_names import match_names, unwrapped


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("a.w b.w", "module._orig_mod.a.w module._orig_mod.b.w"),
        ("a.w b.w", "a._checkpoint_wrapped_module.w b._orig_mod.w"),
        ("module.w w", "module.module.w module.w"),
        ("h.0.w h.1.w head.w", "transformer.h.0.w transformer.h.1.w head.w"),
        ("q.lora_A.weight q.lora_embedding_B", "q.lora_A.mine.weight q.lora_embedding_B.mine"),
        ("q.lora_magnitude_vector", "q.lora_magnitude_vector.default.weight"),
        ("m.head.bias m.q.ia3_l", "m.head.modules_to_save.mine.bias m.q.ia3_l.default"),
        ("q.weight k.weight", "base_model.model.q.base_layer.weight base_model.model.k.weight"),
    ],
)
def test_names_match_through_wrappers_in_any_order(names, wanted):
    names, wanted = names.split(), wanted.split()
    assert match_names(names, wanted[::-1]) == dict(zip(names, wanted, strict=True))
    assert match_names(wanted, names[::-1]) == dict(zip(wanted, names, strict=True))


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("encoder.w", "decoder.w"),
        ("w", "encoder.w decoder.w"),
        ("q.lora_A.weight", "q.lora_A.one.weight q.lora_A.two.weight"),
        ("my_orig_mod.w", "myw"),
    ],
)
def test_a_name_that_is_not_clearly_another_has_no_match(names, wanted):
    assert match_names(names.split(), wanted.split()) == {}


def test_a_part_named_module_is_no_wrapper():
    assert unwrapped(["_orig_mod.module.w", "_orig_mod.b"]) == ["module.w", "b"]
