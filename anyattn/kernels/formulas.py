"""The arithmetic of a plan, kept as data so that it can be done again for other lengths and addresses.

A launcher computes with a `Length` as with an int. Each result is another formula. Each comparison, and any use that
needs a plain number, settles a value: the plan then fits only the batches in which that value comes out the same.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

Getter = Callable[[list[Any]], Any]


class Deferred:
    """A value that only a run has, such as an address."""

    def __init__(self, place: int) -> None:
        self.place = place


class Formulas:
    """A list of values: constants, those that follow from a batch's numbers, and those that each run computes."""

    def __init__(self, numbers: tuple[Any, ...], varying: Collection[int], deferred: int) -> None:
        """Those of `numbers` at the `varying` positions become lengths. A run begins with `deferred` values."""
        self.values: list[Any] = [*[None] * deferred, numbers]
        self.given, self._numbers = [*map(Deferred, range(deferred))], deferred
        self.steps: list[tuple[int, Any, Getter]] = []  # a run's: a place, a function or None, and its operands
        self._batch_steps: list[tuple[int, Any, Getter]] = []
        self._settled: set[int] = set()
        self._known: dict[Any, Any] = {}  # each formula, and the place of each int or string
        self.is_open = True
        every = Length(self, deferred)
        equal = {numbers[at]: at for at in varying}  # one formula serves equal numbers, for as long as they are
        self.numbers: list[Any] = [
            self.derive(operator.getitem, every, equal[x]) if at in varying else x for at, x in enumerate(numbers)
        ]
        settled(self.derive(operator.eq, every, self.pack(self.numbers)))

    def derive(self, function: Any, *operands: Any) -> "Length":
        """`function(*operands)`, computed once for each batch."""
        self._check_open()
        key = function, *map(self._place, operands)
        if key not in self._known:
            getter = _getter(key[1:])
            self._batch_steps.append((len(self.values), function, getter))
            self.values.append(getter(self.values) if function is None else function(*getter(self.values)))
            self._known[key] = Length(self, len(self.values) - 1)
        return self._known[key]

    def defer(self, function: Any, *operands: Any) -> Deferred:
        """`function(*operands)`, computed in each run."""
        getter = self.getter(operands)
        self.steps.append(((result := self.vacancy()).place, function, getter))
        return result

    def vacancy(self) -> Deferred:
        self.values.append(None)
        return Deferred(len(self.values) - 1)

    def pack(self, items: Sequence[Any]) -> Any:
        """The items as a tuple, made as early as they are all known."""
        kinds, function = {*map(type, items)}, None if len(items) > 1 else lambda item: (item,)
        if Deferred in kinds:
            return self.defer(function, *items)
        return self.derive(function, *items) if Length in kinds else tuple(items)

    def getter(self, operands: Sequence[Any]) -> Getter:
        return _getter([*map(self._place, operands)])

    def settle(self, place: int) -> None:
        self._check_open()
        self._settled.add(place)

    def evaluate(self, numbers: tuple[Any, ...]) -> list[Any] | None:
        """The values with which a batch's runs begin, or None if one that is settled comes out otherwise."""
        values, is_settled = self.values.copy(), self._settled
        values[self._numbers] = numbers
        for place, function, operands in self._batch_steps:
            value = operands(values) if function is None else function(*operands(values))
            if place in is_settled and value != values[place]:
                return None
            values[place] = value
        return values

    def _place(self, x: Any) -> int:
        if type(x) is Deferred or (type(x) is Length and x.formulas is self):
            return x.place
        if type(x := settled(x)) not in (int, str):
            self.values.append(x)
            return len(self.values) - 1
        if x not in self._known:
            self._known[x] = len(self.values)
            self.values.append(x)
        return self._known[x]

    def _check_open(self) -> None:
        if not self.is_open:
            raise RuntimeError("a length was used after its plan was made: pass it to the plan as an argument")


def _getter(places: Sequence[int]) -> Getter:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def settled(x: Any) -> Any:
    """The plain value. A plan that asks for a length's fits no other."""
    if type(x) is not Length:
        return x
    if x.formulas is not None:
        x.formulas.settle(x.place)
        x.formulas = None
    return x.example


def formula(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes one formula of a pure function of numbers, so that nothing inside it settles a length."""

    @functools.wraps(function)
    def applied(*operands: Any) -> Any:
        for x in operands:
            if type(x) is Length and x.formulas is not None:
                return x.formulas.derive(function, *operands)
        return function(*map(settled, operands))

    return applied


def _operator(function: Callable[..., Any], reflected: bool = False, compares: bool = False) -> Any:
    apply = formula(function)

    def method(self: "Length", other: Any) -> Any:
        if not isinstance(other, (int, float, Length)):
            return NotImplemented
        result = apply(other, self) if reflected else apply(self, other)
        return settled(result) if compares else result

    return method


class Length:
    """A number that may differ in the next batch. Once it is settled, it has no `formulas` and is a constant."""

    __slots__ = ("example", "formulas", "place")

    def __init__(self, formulas: Formulas, place: int) -> None:
        self.formulas: Formulas | None = formulas
        self.place, self.example = place, formulas.values[place]

    __neg__, __abs__ = formula(operator.neg), formula(abs)
    __round__, bit_length = formula(round), formula(int.bit_length)

    def __iter__(self) -> Iterator[Any]:
        """Of a formula that gives a tuple."""
        return (formula(operator.getitem)(self, at) for at in range(formula(len)(self)))

    def __bool__(self) -> bool:
        return settled(formula(bool)(self))

    def __index__(self) -> int:
        return operator.index(settled(self))

    def __int__(self) -> int:
        return settled(formula(int)(self))

    def __float__(self) -> float:
        return float(settled(self))

    def __hash__(self) -> int:
        return hash(settled(self))

    def __repr__(self) -> str:
        return repr(self.example)


for _name in "add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "and", "or", "lshift", "rshift":
    setattr(Length, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Length, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(Length, f"__{_name}__", _operator(getattr(operator, _name), compares=True))
