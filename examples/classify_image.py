"""Classifies a photograph with a pretrained timm model, through the fusion pass.

    python examples/classify_image.py [MODEL [PHOTOGRAPH]]

The default photograph is scikit-image's "Chelsea the cat" (CC0, by Stefan van der Walt).
"""

import argparse

import skimage.data
import timm
import torch
from PIL import Image

import torch_glow


@torch.no_grad()
def main(name, photograph=None):
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    image = Image.open(photograph) if photograph else Image.fromarray(skimage.data.chelsea())
    x = prepare(image.convert("RGB")).unsqueeze(0)

    with torch_glow.settings(fusion=True, backend="CPU"):
        fused = torch_glow.jit.trace(model, torch.zeros_like(x), check_trace=False)
        logits = fused(x)
        groups = fused.graph_for(x).findAllNodes("glow::FusionGroup")

    labels = timm.data.ImageNetInfo()
    for probability, index in zip(*logits[0].softmax(0).topk(3), strict=True):
        print(f"{probability:6.1%}  {labels.index_to_description(int(index))}")
    expected = model(x)
    print(f"fusion groups: {len(groups)}")
    print(f"distance from eager: {(logits - expected).norm() / expected.norm():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="timm/resnet18.a1_in1k")
    parser.add_argument("photograph", nargs="?")
    main(**vars(parser.parse_args()))
