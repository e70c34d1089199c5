"""Puts copies in the place of some tensors that a forward graph saves for its backward graph.

Convolutions work channels-last on a CPU, so a saved image with eager's strides would be transposed
on its way out and again on its way in. Within a group a copy into other strides is free, since only
what leaves the group is laid out as its strides say. So the forward graph saves a channels-last
copy, and the backward graph reads it through a copy with the strides that it was traced with.
"""

import torch
from torch import Tensor
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from torch_glow._fx import nodes

aten = torch.ops.aten
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SAME_TENSOR = (aten.detach.default, aten.alias.default)


def save_channels_last(forward: GraphModule, backward: GraphModule, first_saved: int) -> None:
    """Edits both graphs. The forward's outputs before `first_saved` are the user's."""
    output = forward.graph.output_node()
    results: list[Node] = list(output.args[0])  # type: ignore[arg-type]
    images = _images(forward.graph) - {
        nodes.base_of(x) for x in results[:first_saved] if isinstance(x, Node)
    }
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    copies: dict[Node, Node] = {}
    for place, saved in enumerate(results[first_saved:], first_saved):
        image = _without_aliases(saved)
        if image not in images or saved.name not in placeholders or not _is_planar(image):
            continue
        if image not in copies:
            copies[image] = _channels_last_copy(image)
        results[place] = copies[image]
        _read_through_copies(placeholders[saved.name])
    output.args = (tuple(results),)
    forward.recompile()
    backward.recompile()


def save_before_writes(
    joint: GraphModule, forward: GraphModule, backward: GraphModule, first_saved: int
) -> None:
    """Saves a copy of each input that the forward pass writes.

    The partitioner takes inputs for constants, and has the backward graph compute from the old
    value of one what eager would have saved.
    """
    output = forward.graph.output_node()
    results: list[Node] = list(output.args[0])  # type: ignore[arg-type]
    # AOTAutograd itself writes those that need gradients, after the graph.
    roles = tree_leaves(joint.graph.output_node().meta.get("desc"))
    late = [role.mutated_input for role in roles if isinstance(role, InputMutationAOTOutput)]
    inputs = forward.graph.find_nodes(op="placeholder")
    written = _written(forward.graph) | {x.name for x in inputs if x.meta.get("desc") in late}
    written -= _written(backward.graph)
    start = next(node for node in forward.graph.nodes if node.op != "placeholder")
    for place, saved in enumerate(results[first_saved:], first_saved):
        if nodes.base_of(saved).name in written:
            with forward.graph.inserting_before(start if saved in inputs else saved.next):
                results[place] = _copy(saved, torch.preserve_format)
    output.args = (tuple(results),)
    forward.recompile()


def _written(graph: Graph) -> set[str]:
    return {node.all_input_nodes[0].name for node in graph.nodes if nodes.writes(node)}


def _without_aliases(node: Node) -> Node:
    while node.target in _SAME_TENSOR:
        node = node.all_input_nodes[0]
    return node


def _images(graph: Graph) -> set[Node]:
    """The convolutions on a CPU, and the new tensors that keep the axes of one."""
    ranks: dict[Node, int] = {}
    for node in graph.nodes:
        if not (tensors := nodes.tensors_in(node)) or tensors[0].device.type != "cpu":
            continue
        rank = tensors[0].dim()
        follows = any(ranks.get(_without_aliases(x)) == rank for x in node.all_input_nodes)
        starts = node.target is aten.convolution.default and not nodes.why_unsupported(node)
        if starts or (follows and not nodes.is_view(node)):
            ranks[node] = rank
    return {node for node, rank in ranks.items() if rank in _CHANNELS_LAST}


def _is_planar(node: Node) -> bool:
    """Whether it is a contiguous tensor, which would lie otherwise with its channels last."""
    value = nodes.value_of(node)
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return not (
        statically_known_true(value.size(1) == 1) or statically_known_true(value.stride(1) == 1)
    ) and torch._prims_common.is_contiguous_or_false(value)


def _copy(source: Node, memory_format: torch.memory_format) -> Node:
    copy = source.graph.call_function(
        aten.clone.default, (source,), {"memory_format": memory_format}
    )
    copy.meta["val"] = nodes.value_of(source).clone(memory_format=memory_format)
    return copy


def _channels_last_copy(image: Node) -> Node:
    with image.graph.inserting_after(image):
        return _copy(image, _CHANNELS_LAST[nodes.value_of(image).dim()])


def _read_through_copies(placeholder: Node) -> None:
    for user in list(placeholder.users):
        with user.graph.inserting_before(user):
            copy = _copy(placeholder, torch.contiguous_format)
        user.replace_input_with(placeholder, copy)
