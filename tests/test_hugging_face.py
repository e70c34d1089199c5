"""Hugging Face's models, called as their users call them."""

import copy
import logging

import pytest
import torch
import transformers
from torch.testing import assert_close

import torch_glow
from tests.hub import need_model
from tests.observing import compiled

LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SIZES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 8},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4},
    "distilbert": {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2},
    "vit": LLAMA | {"image_size": 32, "patch_size": 8},
}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The weather is [MASK] today.", "A compiler turns one [MASK] into another, and quickly."]


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def tiny(kind, head=None, vocab_size=99):
    """Its weights are large enough for each token to depend on those before it."""
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    if kind == "t5":
        tokens["decoder_start_token_id"] = 0
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocab_size, initializer_range=0.3, **tokens, **SIZES[kind]
    )
    head = head or ("ForSeq2SeqLM" if kind == "t5" else "ForCausalLM")
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def prompts(batch=2, length=5):
    """The first is padded on the left, unless it is alone."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :2] = batch == 1
    return {"input_ids": torch.randint(1, 99, (batch, length)), "attention_mask": mask}


def example_for(model):
    starts = {"decoder_input_ids": torch.ones(2, 1, dtype=torch.long)}
    return prompts() | (starts if model.config.is_encoder_decoder else {})


def assert_same_logits(ours, theirs):
    assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


def assert_generates_like(fast, model, inputs, **options):
    """Returns how the counters grew."""
    options |= {"return_dict_in_generate": True, "output_logits": True}
    with compiled() as growth:
        ours = fast.generate(**inputs, **options)
    theirs = model.generate(**inputs, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_same_logits(ours, theirs)
    return growth


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_cache_that_is_passed_back_grows(backend, kind):
    model = tiny(kind)
    example = example_for(model)
    fast = torch_glow.lower(model, example, backend)
    cache, expected = fast(**example).past_key_values, model(**example).past_key_values
    for _ in range(4):
        token = torch.randint(1, 99, (2, 1))
        step = example | {"decoder_input_ids": token} if kind == "t5" else {"input_ids": token}
        with compiled():
            result = fast(**step, past_key_values=cache)
        assert_same_logits(result, model(**step, past_key_values=expected))
        assert result.past_key_values is cache
        assert cache.get_seq_length() == expected.get_seq_length()
    assert fast._runner.captures.count == 2


WAYS = {"greedy": {}, "beams": {"num_beams": 3}, "static": {"cache_implementation": "static"}}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "t5"])
def test_a_lowered_model_generates(cpu_backend, kind, way):
    model = tiny(kind)
    fast = torch_glow.lower(model, example_for(model))
    growth = assert_generates_like(fast, model, prompts(), max_new_tokens=12, **WAYS[way])
    # A growing cache has the model's one group cut.
    extra = growth["compiled_runs"] - 12 - model.config.is_encoder_decoder
    assert extra == 0 if way == "static" else extra > 0
    # A sliding window has a branch for when it is full.
    assert fast._runner.captures.count <= (7 if kind == "mistral" else 4)


def test_generate_reads_a_new_generation_config(cpu_backend):
    fast = torch_glow.lower(tiny("gpt2"), prompts())
    fast.generation_config = transformers.GenerationConfig(max_new_tokens=2, pad_token_id=0)
    assert fast.generate(**prompts()).shape == (2, 7)


def numbers_apart(value, numbers):
    """A pipeline's answer without its floats, which go into `numbers`."""
    if isinstance(value, dict):
        return {key: numbers_apart(item, numbers) for key, item in value.items()}
    if isinstance(value, list):
        return [numbers_apart(item, numbers) for item in value]
    return numbers.append(value) if isinstance(value, float) else value


def assert_same_pipeline(task, model, example, inputs, caplog, parts, **options):
    fast = torch_glow.lower(model, example)
    transformers.logging.get_logger().addHandler(caplog.handler)
    try:
        ours = transformers.pipeline(task, fast, device="cpu", **parts)
    finally:
        transformers.logging.get_logger().removeHandler(caplog.handler)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    theirs = transformers.pipeline(task, model, device="cpu", **parts)
    for batch_size in (1, 2):
        numbers, expected = [], []
        with compiled():
            answer = numbers_apart(ours(inputs, batch_size=batch_size, **options), numbers)
        assert answer == numbers_apart(theirs(inputs, batch_size=batch_size, **options), expected)
        assert_close(numbers, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("task", "kind", "head"),
    [
        ("text-classification", "distilbert", "ForSequenceClassification"),
        ("feature-extraction", "distilbert", "ForTextEncoding"),
        ("fill-mask", "distilbert", "ForMaskedLM"),
        ("text-generation", "gpt2", "ForCausalLM"),
    ],
)
def test_in_a_text_pipeline(cpu_backend, caplog, task, kind, head):
    need_model(MINILM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        MINILM, padding_side="left", model_input_names=["input_ids", "attention_mask"]
    )
    model = tiny(kind, head, len(tokenizer))
    options = {"max_new_tokens": 5, "do_sample": False} if kind == "gpt2" else {}
    example = tokenizer("An example", return_tensors="pt")
    assert_same_pipeline(task, model, example, TEXTS, caplog, {"tokenizer": tokenizer}, **options)


def test_in_an_image_pipeline(cpu_backend, caplog):
    from torchvision.transforms.functional import to_pil_image

    model = tiny("vit", "ForImageClassification")
    parts = {"image_processor": transformers.ViTImageProcessor(size={"height": 32, "width": 32})}
    images = [to_pil_image(torch.rand(3, 40, 50)) for _ in range(2)]
    example = torch.rand(1, 3, 32, 32)
    assert_same_pipeline("image-classification", model, example, images, caplog, parts)


@pytest.mark.parametrize("whole", [False, True])
def test_in_a_sentence_transformer(cpu_backend, whole):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    need_model(MINILM)
    model = sentence_transformers.SentenceTransformer(MINILM, device="cpu").eval()
    example = dict(model.tokenizer(["An example"], return_tensors="pt"))
    if whole:
        fast = torch_glow.lower(model, (example,))
    else:
        fast = copy.deepcopy(model)
        fast[0].model = torch_glow.lower(model[0].model, example)
    for texts in (TEXTS, TEXTS[0]):
        with compiled():
            assert_close(fast.encode(texts), model.encode(texts), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["distilbert", "llama"])
def test_an_exported_model_returns_its_output_class(backend, kind):
    model = tiny(kind, "ForMaskedLM" if kind == "distilbert" else None)
    model.config.use_cache = False
    example, inputs = prompts(), prompts(3, 9)
    sizes = {name: dict.fromkeys((0, 1), torch.export.Dim.AUTO) for name in example}
    program = torch.export.export(model, (), example, dynamic_shapes=sizes)
    fast = torch_glow.lower(program, example, backend)
    with compiled() as growth:
        result = fast(**inputs)
    assert type(result) is type(model(**inputs)) and growth["compiled_runs"] == 1
    assert_same_logits(result, model(**inputs))


def through_dynamo(model, in_place=False):
    torch.compiler.reset()
    twin = copy.deepcopy(model)
    if in_place:
        twin.compile(backend="glow")
    else:
        twin.forward = torch.compile(twin.forward, backend="glow")
    return twin


@pytest.mark.parametrize(
    ("kind", "way"), [("gpt2", "beams"), ("gpt2", "static"), ("llama", "greedy"), ("t5", "greedy")]
)
def test_a_compiled_model_generates(cpu_backend, kind, way):
    model = tiny(kind)
    fast = through_dynamo(model, in_place=kind == "llama")
    options = {"max_cache_len": 20} if way == "static" else {}
    assert_generates_like(fast, model, prompts(), max_new_tokens=4, **WAYS[way], **options)
    with torch.compiler.set_stance("fail_on_recompile"):
        growth = assert_generates_like(
            fast, model, prompts(), max_new_tokens=12, **WAYS[way], **options
        )
    # The groups with the weights keep their plans, and so most calls find one.
    assert growth["plans_compiled"] <= (0 if way == "static" else growth["compiled_runs"] / 2)


def test_pretrained_distilgpt2_generates_with_one_small_plan_a_token(cpu_backend):
    need_model(name := "distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)("The history of", return_tensors="pt")
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    expected = model.generate(**inputs, **options, max_new_tokens=30)
    # It is not copied, since its weights are mapped from a file in which they start at an odd byte.
    torch.compiler.reset()
    model.compile(backend="glow")
    model.generate(**inputs, **options, max_new_tokens=10)
    with compiled() as growth, torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(model.generate(**inputs, **options, max_new_tokens=30), expected)
    assert growth["plans_compiled"] <= 21 and growth["kernels_compiled"] <= 4
