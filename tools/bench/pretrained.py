"""Trained models with natural inputs, on which the error of quantization means something."""

from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch
from torch import Tensor

from tools.bench.workloads import Built, HiddenStates, Workload

Inputs = list[tuple[Tensor, ...]]  # The first is timed, and the rest are for calibration.
CALIBRATION_INPUTS = 24
TOKENS = 128
BERT = "google-bert/bert-base-uncased"


def photographs() -> Inputs:
    """scikit-image's cat, and then crops of its other photographs."""
    from skimage import data
    from torchvision.transforms import v2

    others = [data.astronaut(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    images = [data.chelsea(), *others * (CALIBRATION_INPUTS // len(others))]
    normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    crop = v2.RandomResizedCrop(224, scale=(0.3, 1))
    torch.manual_seed(0)
    pixels = [torch.tensor(image).movedim(2, 0)[None] / 255 for image in images]
    return [(normalize(crop(x)).contiguous(),) for x in pixels]


def passages() -> Inputs:
    """The openings of chapters of Python's manual, with two tokens of padding."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    texts = [" ".join(text.split()[8:400]) for text in topics.values() if len(text) > 2000]
    texts = texts[: 1 + CALIBRATION_INPUTS]
    tokens = tokenizer(texts, truncation=True, max_length=TOKENS - 2)
    padded = tokenizer.pad(tokens, padding="max_length", max_length=TOKENS, return_tensors="pt")
    return list(zip(padded["input_ids"].split(1), padded["attention_mask"].split(1), strict=True))


def vision(name: str, checkpoint: str) -> Built:
    """torchvision's model, with the weights of timm's, which has the same layers."""
    import timm
    import torchvision

    model = torchvision.models.get_model(name)
    weights = timm.create_model(checkpoint, pretrained=True).state_dict().values()
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    return model, photographs()[0]


def text(checkpoint: str) -> Built:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(checkpoint)
    return HiddenStates(model), tuple(x.clone() for x in passages()[0])


MODELS: dict[str, Callable[[], Built]] = {
    "resnet50_trained": partial(vision, "resnet50", "resnet50.a1_in1k"),
    "mobilenet_v2_trained": partial(vision, "mobilenet_v2", "mobilenetv2_100.ra_in1k"),
    "distilbert_trained": partial(text, "distilbert/distilbert-base-uncased"),
    "bert_base_trained": partial(text, BERT),
}
WORKLOADS = {name: Workload(name, "trained", make) for name, make in MODELS.items()}


def is_text(name: str) -> bool:
    return MODELS[name].func is text


def calibration(name: str) -> Inputs:
    return (passages() if is_text(name) else photographs())[1:]
