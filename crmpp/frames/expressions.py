"""The values of a formula's factors, worked out from their syntax trees. Nothing is run as Python.

A value either has an entry for each row, or is a constant. Every step that is allowed treats the rows one by one, or
learns constants from the fitted rows. So a new row is encoded as a fitted one is, whatever rows come with it.
"""

import ast
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from crmpp.frames import operations, transforms
from crmpp.numerics.arrays import Host

_PLAIN_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.List, ast.Tuple, ast.Dict, ast.Slice)
_FUNCTIONS = {*operations.ELEMENTWISE, *operations.OF_ONE_COLUMN, *operations.OF_CONSTANTS}
_FUNCTIONS |= {*transforms.STATISTICS, *transforms.LEARNING, *transforms.CODINGS, *transforms.CONTRASTS}


def column_name(node: ast.AST) -> str | None:
    """The column that a node names, as `x` or `Q("x")` do."""
    match node:
        case ast.Name(id=name):
            return name.strip("`")
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
            return name.strip()
    return None


def _step(node: ast.Call | ast.Attribute) -> tuple[str, list[ast.expr], dict[str, ast.expr]]:
    """The name and the arguments of a call or an attribute. `x.round(1)` is the function ".round" of x and 1."""
    target = node.func if isinstance(node, ast.Call) else node
    args = list(node.args) if isinstance(node, ast.Call) else []
    keywords = {each.arg or "_": each.value for each in node.keywords} if isinstance(node, ast.Call) else {}
    if not isinstance(target, ast.Attribute) or ast.unparse(target.value) in ("np", "contr"):
        return ast.unparse(target), args, keywords
    owner = target.value
    if isinstance(owner, ast.Attribute) and owner.attr in ("str", "cat"):
        return f".{owner.attr}.{target.attr}", [owner.value, *args], keywords
    return f".{target.attr}", [owner, *args], keywords


def _is_named_constant(node: ast.AST) -> bool:
    names = operations.CONSTANTS.keys() | transforms.CONTRASTS
    return isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in names


def _operands(node: ast.AST) -> list[ast.expr]:
    if column_name(node) is not None or _is_named_constant(node):
        return []
    if isinstance(node, ast.Call | ast.Attribute):
        _, args, keywords = _step(node)
        return [*args, *keywords.values()]
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


def refused_parts(node: ast.expr) -> Iterator[str]:
    """The parts of an expression that `Evaluator` has no rule for."""
    if column_name(node) is not None or _is_named_constant(node):
        return
    if isinstance(node, ast.Call | ast.Attribute):
        name, _, keywords = _step(node)
        is_known = name in _FUNCTIONS and not any(key.startswith("_") for key in keywords)
    else:
        is_known = isinstance(node, (*_PLAIN_SYNTAX, ast.Constant, ast.Subscript))
    if not is_known:
        yield ast.unparse(node)
        return
    for operand in _operands(node):
        yield from refused_parts(operand)


def column_uses(node: ast.expr, names: list[str]) -> Iterator[tuple[str, bool]]:
    """Each column that an expression uses, and whether that use is `C(column)`. `names` are the columns on offer."""
    if (name := column_name(node)) is not None and (name in names or not _is_named_constant(node)):
        yield name, False
    operands = _operands(node)
    if isinstance(node, ast.Call) and _step(node)[0] == "C" and node.args and (coded := column_name(node.args[0])):
        yield coded, True
        operands = operands[1:]
    for operand in operands:
        yield from column_uses(operand, names)


class Evaluator:
    """Evaluates expressions on `columns`.

    `learned` holds each statistic and each transform's state, by its text. What it lacks is learned from these rows,
    each counted `counts` times, and added to it.
    """

    def __init__(self, columns: dict[str, pd.Series], learned: dict[str, Any], counts: Host) -> None:
        self.columns, self.learned, self.counts = columns, learned, counts

    def varies(self, node: ast.expr) -> bool:
        """Whether the expression has a value for each row."""
        if isinstance(node, ast.Call | ast.Attribute) and _step(node)[0] in transforms.STATISTICS:
            return False
        return column_name(node) in self.columns or any(map(self.varies, _operands(node)))

    def value(self, node: ast.expr) -> Any:
        if (name := column_name(node)) in self.columns:
            return self.columns[str(name)]
        if _is_named_constant(node):
            name = ast.unparse(node)
            return operations.CONSTANTS[name] if name in operations.CONSTANTS else transforms.contrast(name)
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.value(item) for item in items]
            case ast.Dict(keys=keys, values=items):
                return {self._constant(key): self._constant(item) for key, item in zip(keys, items, strict=True)}
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(part and self._constant(part) for part in (lower, upper, step)))
            case ast.Subscript(value=owner, slice=index):
                return np.asarray(self._constant(owner))[self._constant(index)]
            case ast.UnaryOp(op=operator, operand=operand):
                return operations.unary(operator, self.value(operand))
            case ast.BinOp(left=left, op=operator, right=right):
                return operations.binary(operator, *self._aligned([left, right]))
            case ast.BoolOp(op=operator, values=items):
                return reduce(lambda a, b: operations.binary(operator, a, b), self._aligned(items))
            case ast.Compare(left=left, ops=operators, comparators=others):
                sides = self._aligned([left, *others])
                results = map(operations.compare, operators, sides, sides[1:])
                return reduce(lambda a, b: operations.binary(ast.And(), a, b), results)
            case ast.Call() | ast.Attribute() if column_name(node) is None:
                return self._call(node)
        raise ValueError(f"{ast.unparse(node)} is neither a column nor a known transform")

    def _constant(self, node: ast.expr | None) -> Any:
        if node is None or self.varies(node):
            raise ValueError(
                "it would make a row's value depend on other rows. Use center() or scale(), or compute it as a column"
            )
        return self.value(node)

    def _aligned(self, nodes: list[ast.expr]) -> list[Any]:
        """Operands that meet row by row, among which a list of constants would be matched to the rows' order."""
        values = [self.value(node) for node in nodes]
        constants = [value for node, value in zip(nodes, values, strict=True) if not self.varies(node)]
        if len(constants) < len(nodes) and any(map(np.ndim, constants)):
            raise ValueError("a list cannot be matched to the rows. For membership, use .isin([...])")
        return values

    def _call(self, node: ast.Call | ast.Attribute) -> Any:
        name, args, keywords = _step(node)
        if name in operations.ELEMENTWISE:
            # The lists that these two take hold columns.
            takes_lists = name in ("np.select", "np.column_stack")
            nodes = [*args, *keywords.values()]
            values = [self.value(each) for each in nodes] if takes_lists else self._aligned(nodes)
            options = dict(zip(keywords, values[len(args) :], strict=True))
            return operations.ELEMENTWISE[name](*values[: len(args)], **options)
        options = {key: self._constant(each) for key, each in keywords.items()}
        if name in operations.OF_CONSTANTS or name in transforms.CONTRASTS:
            function = operations.OF_CONSTANTS.get(name) or transforms.contrast(name)
            return function(*map(self._constant, args), **options)
        if not args:
            raise ValueError(f"{name} takes a column as its first argument")
        data, rest, key = self.value(args[0]), [self._constant(each) for each in args[1:]], ast.unparse(node)
        if name in operations.OF_ONE_COLUMN:
            return operations.OF_ONE_COLUMN[name](data, *rest, **options)
        if name in transforms.CODINGS:
            return transforms.code(name, data, column_name(args[0]) is not None, *rest, **options)
        if not self.varies(args[0]):
            raise ValueError(f"{name} takes a column as its first argument")
        if name in transforms.LEARNING:
            state = self.learned.setdefault(key, {})
            return transforms.apply(name, operations.numbers(data), self.counts, state, *rest, **options)
        if key not in self.learned:
            self.learned[key] = transforms.statistic(name, operations.numbers(data), self.counts, *rest, **options)
        return self.learned[key]
