"""Hands the nodes of one stage to the native engine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node

from torch_glow import _native
from torch_glow._fx import nodes

Boxed = Callable[[list[Any]], Any]
# Given a graph and whether to look for groups in it.
Assemble = Callable[[Graph, bool], Boxed]


class _Call(NamedTuple):
    """As `fx::Node` has it. A tuple among the arguments holds the number of a value."""

    op: str
    overload: str
    arguments: dict[str, Any]
    kind: str = ""
    source: str = ""
    module: str = ""


class Part:
    """The nodes of one group, with what they read and what others read of them."""

    def __init__(self, members: list[Node], attributes: dict[str, Any]) -> None:
        inside = set(members)
        outside = dict.fromkeys(x for n in members for x in n.all_input_nodes if x not in inside)
        frozen = [x for x in outside if x.meta.get(nodes.WEIGHT) is nodes.Weight.FROZEN]
        self.members = members
        self.frozen = {x: attributes[str(x.target)] for x in sorted(frozen, key=_is_number)}
        self.inputs = [x for x in outside if x not in self.frozen]
        self.outputs = [node for node in members if not inside.issuperset(node.users)]
        numbers = {node: n for n, node in enumerate([*self.frozen, *self.inputs, *members])}
        self._calls = [_describe(node, numbers) for node in members]
        self._results = [numbers[node] for node in self.outputs]
        self._owner = next((n for n, x in enumerate(self.inputs) if nodes.OWNER in x.meta), None)

    def is_needed(self) -> bool:
        """An operator that gives no tensor is an assertion."""
        return bool(self.outputs) or any(
            nodes.writes(node) or not nodes.tensors_in(node) for node in self.members
        )

    def likeness(self) -> object:
        """Equal for parts that one native group can serve."""
        if self.frozen or self._owner is not None:
            return self
        return repr([call[:3] for call in self._calls]), tuple(self._results)

    def compile(self, overrides: dict[str, Any], assemble: Assemble, uses: int) -> _native.FxGroup:
        # Without an owner, all the models that share this graph would share one packed copy.
        is_owned = self._owner is not None
        return _native.FxGroup(
            list(self.frozen.values()),
            [is_owned and nodes.WEIGHT in x.meta for x in self.inputs],
            self._owner,
            self._calls,
            self._results,
            overrides,
            _Fallback(self, assemble),
            uses,
        )

    def graph(self, refused: int | None, reason: str) -> Graph:
        graph = Graph()
        twins = {x: graph.placeholder(x.name) for x in self.inputs}
        for x, twin in twins.items():
            twin.meta = dict(x.meta)
        for node in [*self.frozen, *self.members]:
            twins[node] = graph.node_copy(node, twins.__getitem__)
        graph.output([twins[node] for node in self.outputs])
        if refused is not None:
            # Equal layers would be refused one by one, each time with all the rest to lower again.
            model = _likeness(self.members[refused])
            for node in self.members:
                if _likeness(node) == model:
                    twins[node].meta[nodes.DECLINED] = reason
        return graph


class _Fallback:
    """Runs a part in PyTorch: whole, or in smaller groups around a node that a rule refused."""

    def __init__(self, part: Part, assemble: Assemble) -> None:
        self._part, self._assemble = part, assemble
        self._functions: dict[int | None, Boxed] = {}

    def __call__(self, refused: int | None, reason: str, inputs: list[Any]) -> Sequence[Tensor]:
        if refused not in self._functions:
            graph = self._part.graph(refused, reason)
            self._functions[refused] = self._assemble(graph, refused is not None)
        return self._functions[refused](inputs)  # type: ignore[no-any-return]


def _is_number(node: Node) -> bool:
    return bool(nodes.value_of(node).dim() == 0 and nodes.value_of(node).device.type == "cpu")


def _describe(node: Node, numbers: dict[Node, int]) -> _Call:
    def numbered(argument: Any) -> Any:
        if isinstance(argument, Node):
            return (numbers[argument],)
        return list(map(numbered, argument)) if isinstance(argument, list | tuple) else argument

    if not isinstance(node.target, OpOverload):
        return _Call("", "", {"whole": numbered(node.args[0]), "place": node.args[1]})
    schema = node.target._schema
    arguments = {name: numbered(value) for name, value in nodes.arguments_of(node).items()}
    names = nodes.kind_of(node), nodes.source_of(node), nodes.module_of(node)
    return _Call(schema.name, schema.overload_name, arguments, *names)


def _likeness(node: Node) -> object:
    plain = [x for x in (*node.args, *node.kwargs.values()) if not isinstance(x, Node | list)]
    tensors = [(tensor.dtype, tensor.dim()) for tensor in nodes.tensors_around(node)]
    used = [user.args[1] for user in node.users if nodes.is_item(user)]
    return node.target, plain, tensors, used
