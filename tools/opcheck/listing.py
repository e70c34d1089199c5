"""Rewrites the table in docs/operators.md from the rules that are built in."""

import re
from pathlib import Path

from tools.opcheck.calls import in_place_name
from tools.opcheck.samples import schemas_with_rules
from tools.opcheck.table import FAMILIES

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
# Only TorchScript calls these, so they are tested in graphs and not by a row.
SCRIPT_ONLY = """size sym_size dim numel sym_numel len is_floating_point item Int Float Bool
IntImplicit FloatImplicit ScalarImplicit tensor prim::NumToTensor prim::data
prim::device prim::dtype"""
# These give no tensor, or need what a forward pass gave. They are tested in graphs too.
IN_GRAPHS = "sym_stride _assert_async _assert_scalar _assert_tensor_metadata"
WITH_FORWARD = "_scaled_dot_product_flash_attention_for_cpu_backward"
GPU_ONLY = """_fused_rms_norm_backward _scaled_dot_product_cudnn_attention
_scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention"""
QUANTIZED = "^(?!.*fake_).*quantize|int_repr"


def names_with_rules() -> set[str]:
    return {schema.name.removeprefix("aten::") for schema in schemas_with_rules()}


def names_by_family() -> dict[str, set[str]]:
    rows = {family: {case[0] for row in rows for case in row} for family, rows in FAMILIES.items()}
    # These are tested in tests/quantized.
    quantized = {name for name in names_with_rules() if re.search(QUANTIZED, name)}
    rows["Gradients"].add(WITH_FORWARD)
    return rows | {
        "Sizes, assertions and TorchScript's own": {*SCRIPT_ONLY.split(), *IN_GRAPHS.split()},
        "Only on a GPU": set(GPU_ONLY.split()),
        "Quantized": quantized,
    }


def table() -> str:
    ruled = names_with_rules()
    lines = ["| Family | Operators († also in place) |", "|---|---|"]
    for family, names in names_by_family().items():
        ordered = sorted(names & ruled, key=lambda name: (name.lstrip("_").lower(), name))
        listed = ", ".join(f"`{name}`" + "†" * (in_place_name(name) in ruled) for name in ordered)
        lines.append(f"| {family} | {listed} |")
    return "\n".join(lines) + "\n"


def current_page() -> str:
    return re.sub(r"\| Family \|.*\n(\|.*\n)*", lambda _: table(), PAGE.read_text(), count=1)


if __name__ == "__main__":
    PAGE.write_text(current_page())
