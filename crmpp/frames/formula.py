"""Which columns a formula uses, and whether it is safe to store and evaluate later."""

import ast
import keyword
import re
from typing import Any

_FUNCTIONS = {
    "C",
    "I",
    "Q",
    "bs",
    "cc",
    "center",
    "cr",
    "cs",
    "exp",
    "exp2",
    "log",
    "log10",
    "log2",
    "poly",
    "scale",
    "standardize",
}
_FUNCTIONS |= {f"np.{name}" for name in "abs clip exp log log10 log1p log2 maximum minimum sqrt square where".split()}
_FUNCTIONS |= {f"contr.{name}" for name in ("diff", "helmert", "poly", "sum", "treatment")} | {"Treatment", "Sum"}
_SYNTAX = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Constant, ast.List, ast.Tuple, ast.Name,
           ast.keyword, ast.operator, ast.unaryop, ast.cmpop, ast.Load)  # fmt: skip


def quote_columns(formula: str, names: list[str]) -> tuple[str, list[str]]:
    """The formula with quotes around names such as `lambda` and `ph.ecog`, and the columns that it uses."""
    used: dict[str, None] = {}

    def quote(match: re.Match[str]) -> str:
        text = match.group()
        name = text.strip("`")
        if name in names:
            used[name] = None
        if (
            name in names
            and keyword.iskeyword(name)
            and re.search(r"(\w\(|\{)([^(){}]|\([^()]*\))*$", formula[: match.start()])
        ):
            return f"Q('{name}')"  # inside a call, backticks do not make a keyword usable
        return f"`{name}`" if name in names and not name.isidentifier() else text

    tokens = r"""`[^`]*`|"[^"]*"|'[^']*'|(?<![\w.])[^\W\d][\w.]*+(?!\s*(?:\(|=[^=]))"""
    return re.sub(tokens, quote, formula), list(used)


def parse(formula: str) -> Any:
    from formulaic import Formula  # it takes half a second to import
    from formulaic.errors import FormulaicError

    if "~" in re.sub(r"`[^`]*`", "", formula):
        raise ValueError('covariates is only the right-hand side of a formula, such as "age + C(sex)".')
    try:
        return Formula(formula)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"Cannot read the formula {formula!r}: {str(error).splitlines()[0]}") from error


def factors(formula: str, method: str) -> list[str]:
    """The formula's factors that are column names ("lookup") or expressions ("python")."""
    return [factor.expr for term in parse(formula) for factor in term.factors if factor.eval_method.value == method]


def _unknown(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Call) and ast.unparse(node.func) in _FUNCTIONS:
        return [found for child in [*node.args, *node.keywords] for found in _unknown(child)]
    if isinstance(node, _SYNTAX) or (isinstance(node, ast.Attribute) and ast.unparse(node) in _FUNCTIONS):
        return [found for child in ast.iter_child_nodes(node) for found in _unknown(child)]
    return [ast.unparse(node)]


def unknown_transforms(formula: str) -> list[str]:
    """The parts of the formula that go beyond arithmetic and a fixed list of functions. Nothing is evaluated."""
    found = []
    for expression in factors(formula, "python"):
        # Quotes and brackets between backticks could hide code from this check.
        plain = re.sub(r"`[^`'\"\\#()\[\]]*`", "column", expression)
        found += [expression] if "`" in plain else _unknown(ast.parse(plain, mode="eval"))
    return found
