"""Finds a step's layers: the arguments that reach a product as its weight."""

import math
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from monitor_client.probing import activations, updates
from monitor_client.probing.activations import Activation, Units
from monitor_client.probing.graph import (
    ARITHMETIC,
    BORDERS,
    CARRY,
    LEAVE,
    PRODUCTS,
    VIEWS,
    Graph,
    Operation,
    Place,
    Value,
    forward_users,
    place_of,
    reach,
)
from monitor_client.probing.updates import Update
from monitor_client.tracing import jax_internals, sources
from monitor_client.tracing.jax_internals import ScanForm
from monitor_client.tracing.walker import unmarked
from monitor_core import names
from monitor_core.protocol import limits
from monitor_core.protocol.records import Layer

_PARTS = {"slice", "dynamic_slice", "split", "rev", "all_gather"}
_WEIGHTS_NAME = re.compile(
    r"(^|/)(params|model|\w*frozen\w*)/|(kernel|weights?|embed\w*|\bw_?\w?\d*)$", re.IGNORECASE
)


class Source(NamedTuple):
    """An argument that a product's operand is made of."""

    argument: Value
    picks: tuple[Operation, ...] = ()
    """Those that take one layer from a stack of them, from the outermost in."""
    axis: int = 0
    """Along which they do."""


@dataclass(frozen=True)
class Use:
    """A product in the forward pass."""

    product: Operation
    units: Units
    output: Value
    activation: Activation | None
    picks: tuple[Operation, ...]
    """As of its ``Source``."""

    @property
    def count(self) -> int:
        """Of the layers in its weight."""
        return math.prod(pick.inputs[0].shape[0] for pick in self.picks)


@dataclass
class Weight:
    """One layer's, or under a ``scan`` those of several."""

    name: str
    position: int
    """Among the jaxpr's arguments."""
    source: Source
    update: Update
    uses: list[Use] = field(default_factory=list)

    @property
    def count(self) -> int:
        return self.uses[0].count

    @property
    def labels(self) -> list[str]:
        ends = [f"[{at}]" for at in range(self.count)] if self.source.picks else [""]
        return [(self.name + end)[-limits.NAME_CHARS :] for end in ends]


class Model:
    """``arguments`` and ``results`` are the names of the jaxpr's."""

    def __init__(self, graph: Graph, arguments: Sequence[str], results: Sequence[str]) -> None:
        self.graph = graph
        self._names = dict(zip(graph.arguments, arguments, strict=True))
        forward = (op for op in graph.operations if op.name in PRODUCTS and not op.is_backward)
        candidates = {product: self._operands(product) for product in forward}
        used = {source.argument for found in candidates.values() for _, source in found}
        matrices = (x for x in graph.arguments if x.is_float and len(x.shape) > 1)
        unseen = [x for x in matrices if x not in used and _goes_into_a_kernel(x)]
        followed = {x: name for x, name in self._names.items() if x in used or x in unseen}
        self._updates = updates.find(graph, followed, results)
        self._products = {
            product: chosen
            for product, found in candidates.items()
            if (chosen := self._weights_among(product, found))
        }
        self._hidden = self._leading_to_layers()
        self.weights = self._gather()
        self.missed = [self._names[each] for each in unseen if self._updates[each].gradient]
        """The trained weights that go into code which we cannot see."""

    def _operands(self, product: Operation) -> list[tuple[int, Source]]:
        """Each source of each operand, with that operand's position."""
        operands = product.inputs[: 1 if product.name == "gather" else 2]
        found = [(at, each) for at, x in enumerate(operands) for each in _sources(x, self._names)]
        twice = len({source.argument for _, source in found}) < len(found)  # as in a penalty
        return [] if twice or not product.output.size else found

    def _weights_among(
        self, product: Operation, found: list[tuple[int, Source]]
    ) -> list[tuple[int, Source]]:
        """Data is an argument too. A frozen weight has no gradient that would tell it from that."""

        def likelihood(at: int, source: Source) -> int:
            value, update = source.argument, self._updates[source.argument]
            if update.gradient:
                return 4
            if len(value.shape) < 2:
                return 0
            if _WEIGHTS_NAME.search(self._names[value]):
                return 3
            if product.name == "gather" or jax_internals.has_batch_axes(product.eqn):
                return 0
            return 2 if update.result is not None else int(at == 1 and "/" in self._names[value])

        ranks = [likelihood(*each) for each in found]
        sides = {at for (at, _), rank in zip(found, ranks, strict=True) if rank == max(ranks)}
        return [x for x, rank in zip(found, ranks, strict=True) if rank and x[0] in sides]

    def _leading_to_layers(self) -> set[Value]:
        def inputs(value: Value) -> list[Value]:
            maker = value.maker
            return maker.inputs if maker and not maker.is_backward and value.is_float else []

        data = (
            operand
            for product, chosen in self._products.items()
            for at, operand in enumerate(product.inputs)
            if at not in dict(chosen)
        )
        return set(reach(data, inputs))

    def _gather(self) -> list[Weight]:
        """A weight's later products count with its first, if they are like it."""
        weights: dict[Value, Weight] = {}
        positions = {value: at for at, value in enumerate(self.graph.arguments)}
        for product, chosen in self._products.items():
            output = activations.output_of(product)
            for side, source in chosen:
                axes = jax_internals.feature_axes(product.eqn, side)
                units = Units.along(product.output.shape, axes) or Units(product.output.size, 1)
                activation = activations.after(product, units, output, self._hidden)
                if activation is None and len(axes) > 1:  # the first may be an ensemble's
                    last = Units.along(product.output.shape, axes[-1:]) or units
                    activation = activations.after(product, last, output, self._hidden)
                use, value = Use(product, units, output, activation, source.picks), source.argument
                if (known := weights.get(value)) is None:
                    name, update = self._names[value], self._updates[value]
                    weights[value] = Weight(name, positions[value], source, update, [use])
                elif self._form(known.uses[0]) == self._form(use):
                    known.uses.append(use)
        return list(weights.values())

    def _form(self, use: Use) -> object:
        activated = use.activation and use.activation.units.number
        return use.product.name, use.units.number, activated, use.count

    def layers(self) -> list[tuple[int, Layer]]:
        """In the order in which data flows, each with its position among those of ``weights``."""
        depths = self._depths()
        found: list[tuple[tuple[int, float, int], int, Layer]] = []
        starts: dict[Place, int] = {}
        for weight in self.weights:
            common, scan = self._describe(weight), self._scan_over(weight)
            for label, (product, turn) in zip(weight.labels, self._turns(weight), strict=True):
                start = starts.setdefault(scan, product.order) if scan else product.order
                depth = depths[product] + turn * self._span(scan, depths)
                last = product.output not in self._hidden if weight.source.picks else common.last
                last = last or (turn == weight.count - 1 > 0 and self._ends_with(weight))
                layer = common.model_copy(update={"name": label, "depth": depth, "last": last})
                found.append(((start, turn / weight.count, product.order), len(found), layer))
        return [(position, layer) for _, position, layer in sorted(found, key=lambda x: x[:2])]

    def _scan_over(self, weight: Weight) -> Place:
        """The scan that goes through its layers. It is empty if there is none."""
        if not (picks := weight.source.picks) or picks[0].name == "slice":
            return ()
        around = (picks[0].place[:end] for end in range(len(picks[0].place), 0, -1))
        return next((each for each in around if each in self.graph.lengths), ())

    def _turns(self, weight: Weight) -> list[tuple[Operation, int]]:
        """For each of its layers, its product and the iteration of that scan."""
        first, positions = weight.uses[0], range(weight.count)
        if scan := self._scan_over(weight):
            form = ScanForm.of(unmarked(first.picks[0].eqns[len(scan) - 1])[1])
            return [(first.product, at) for at in positions[:: -1 if form.reverse else 1]]
        fixed = (use for use in weight.uses[::-1] if use.picks and use.picks[0].name == "slice")
        products = {jax_internals.first_taken(use.picks[0].eqn, ()): use.product for use in fixed}
        return [(products.get(at, first.product), 0) for at in positions]

    def _ends_with(self, weight: Weight) -> bool:
        """Whether only another iteration of a scan over layers reads its output."""

        def onward(value: Value) -> list[Value]:
            return [user.output for user in forward_users(value) if user.name != CARRY]

        later = reach([weight.uses[0].output], onward)
        return not any(user in self._products for value in later for user in value.users)

    def _describe(self, weight: Weight) -> Layer:
        use, (value, picks, axis) = weight.uses[0], weight.source
        shape = list(value.shape)
        if picks and shape[axis] == weight.count:
            del shape[axis]
        site = sources.own_site_of(use.product.eqns)
        return Layer(
            name=weight.labels[0],
            kind=self._kind(use),
            shape=tuple(shape),
            dtype=value.aval.dtype.name,
            file=site and names.valid(site.file)[: limits.PROSE_CHARS],
            line=site and site.line,
            trained=weight.update.gradient is not None,
            activation=use.activation is not None,
            last=not any(each.output in self._hidden for each in weight.uses),
            examples=sum(map(self._examples, weight.uses)) // weight.count,
        )

    def _examples(self, use: Use) -> int:
        eqns = use.product.eqns
        around = (place_of(eqns[:end]) for end in range(1, len(eqns)))
        repeats = (self.graph.lengths.get(each, 1) for each in around)
        devices = (jax_internals.devices_of(eqn) for eqn in eqns)
        return use.product.output.size // use.units.number * math.prod([*repeats, *devices])

    def _kind(self, use: Use) -> Literal["dense", "convolution", "embedding", "attention"]:
        if use.product.name == "gather":
            return "embedding"
        if use.product.name == "conv_general_dilated":
            return "convolution"

        def onward(value: Value) -> list[Value]:
            users = (u for u in forward_users(value) if u.name not in PRODUCTS | {CARRY, LEAVE})
            return [each for user in users for each in user.outputs if each in self._hidden]

        def attends(user: Operation) -> bool:
            """A product of two arrays that the model has computed."""
            if user.name != "dot_general" or user in self._products:
                return False
            return user.output in self._hidden and not self._operands(user)

        users = (user for value in reach([use.output], onward) for user in forward_users(value))
        return "attention" if any(map(attends, users)) else "dense"

    def _depths(self) -> dict[Operation, int]:
        """Of each product. Under a scan over layers, it is that of the first iteration."""
        found: dict[Operation, int] = {}
        before: dict[Value, int] = {}
        counts = {self._scan_over(weight): weight.count for weight in self.weights}
        for operation in self.graph.operations:
            depth = max((before.get(each, 0) for each in operation.inputs), default=0)
            if operation in self._products:
                found[operation], depth = depth, depth + 1
            elif operation.name == LEAVE and operation.place in counts:
                depth += (counts[operation.place] - 1) * self._span(operation.place, found)
            before |= dict.fromkeys(operation.outputs, 0 if operation.is_backward else depth)
        return found

    def _span(self, scan: Place, depths: dict[Operation, int]) -> int:
        """How much deeper each iteration of a scan over layers is."""
        stacked = (w for w in self.weights if scan and self._scan_over(w) == scan)
        inside = [depths[w.uses[0].product] for w in stacked if w.uses[0].product in depths]
        return max(inside) - min(inside) + 1 if inside else 0


def _sources(operand: Value, arguments: Container[Value]) -> Iterator[Source]:
    """Through casts and views, and also masks and scales, which keep a weight's size."""
    crossed: dict[Value, tuple[tuple[Operation, ...], int]] = {operand: ((), 0)}

    def inputs(value: Value) -> Iterator[Value]:
        maker, (picks, axis) = value.maker, crossed[value]
        if maker is None or value.after_backward or maker.name == LEAVE:
            return
        if maker.takes_one:
            picks, axis = (maker, *picks), 0
        elif maker.name == "transpose":
            axis = jax_internals.permutation(maker.eqn)[axis]
        if maker.name == "concatenate":  # as of an LSTM's gates
            followed = maker.inputs
        elif maker.name in ARITHMETIC:
            followed = maker.full_inputs
        else:
            followed = maker.full_inputs[:1] if maker.name in VIEWS | BORDERS | _PARTS else []
        for each in followed:
            crossed.setdefault(each, (picks, axis))
            yield each

    for value in reach([operand], inputs):
        if value in arguments and value.is_float:
            yield Source(value, *crossed[value])


def _goes_into_a_kernel(weight: Value) -> bool:
    def views(value: Value) -> list[Value]:
        return [user.output for user in forward_users(value) if user.name in VIEWS | BORDERS]

    users = (user for value in reach([weight], views) for user in forward_users(value))
    return any(jax_internals.is_opaque(user.eqn) for user in users if user.name not in BORDERS)
