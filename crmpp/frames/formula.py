"""Reading a formula into its factors, and the way that they combine into terms.

formulaic runs the factors that it is given as Python. So it is given none: it sees the formula with a symbol in place
of each factor, and `expressions` works out their values.
"""

import ast
import keyword
import re
from typing import Any, NamedTuple

from crmpp.frames.expressions import column_name, refused_parts

_QUOTED = r"""`[^`]*`|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_WORD = r"(?<![\w.])[^\W\d][\w.]*"
_FIRST_SYMBOL = 0xF0000  # Unicode leaves this plane to private use, so no label holds one of its characters


class Formula(NamedTuple):
    """`terms` is formulaic's reading of the formula, in which each key of `factors` stands for its expression."""

    terms: Any
    factors: dict[str, ast.expr]

    def spell(self, term: str) -> str:
        """A column name from formulaic, with the factors written out."""
        return term.translate({ord(symbol): spell(node) for symbol, node in self.factors.items()})


def spell(node: ast.expr) -> str:
    return str(column_name(node)) if isinstance(node, ast.Name) else ast.unparse(node)


def quote(name: str) -> str:
    """The name as a formula has to write it. Python would respell some letters beyond ASCII."""
    if name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
        return name
    return f"Q({name!r})" if "`" in name else f"`{name}`"


def quote_columns(formula: str, names: list[str]) -> str:
    """The formula with backticks around such names of columns as `lambda` and `ph.ecog`."""

    def quoted(match: re.Match[str]) -> str:
        parts = match.group().split(".")
        is_called = re.match(r"\s*(\(|=[^=])", formula[match.end() :]) is not None
        in_module = parts[0] in ("np", "contr") and match.group() not in names
        for size in () if in_module else range(len(parts) - is_called, 0, -1):
            if (name := ".".join(parts[:size])) in names:
                return ".".join([quote(name), *parts[size:]])
        return match.group()

    return re.sub(f"{_QUOTED}|{_WORD}", quoted, formula)


class _Unquote(ast.NodeTransformer):
    """Puts back the names and strings that `_tokens` took out."""

    def __init__(self, quoted: dict[str, str]) -> None:
        self.quoted = quoted

    def visit_Name(self, node: ast.Name) -> ast.expr:
        text = self.quoted.get(node.id)
        if text is None:
            return node
        if not text.startswith("`"):
            return ast.Constant(ast.literal_eval(text))
        name = text[1:-1].strip()
        return ast.Name(name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`", ast.Load())


def _tokens(formula: str) -> list[str | ast.expr]:
    """The formula's operators, brackets and numbers as text, and its factors as syntax trees."""
    from formulaic.parser.algos.tokenize import tokenize  # formulaic takes half a second to import

    quoted: dict[str, str] = {}

    def take_out(match: re.Match[str]) -> str:
        name = f"_quoted_{len(quoted)}_"
        quoted[name] = match.group()
        return f" {name}"

    tokens: list[str | ast.expr] = []
    for token in tokenize(re.sub(_QUOTED, take_out, formula)):
        if token.token == ".":
            raise ValueError("a dot does not stand for the other columns. List them, as in covariates=['age', 'sex']")
        if token.kind.value == "name" and "." in token.token:
            tokens.append(ast.Name(f"`{token.token}`", ast.Load()))
        elif token.kind.value in ("name", "python"):
            tokens.append(_Unquote(quoted).visit(ast.parse(token.token.strip(), mode="eval").body))
        elif re.fullmatch(r"[-+*/:^()]+|[0-9.]+", token.token) or token.token == "in":
            tokens.append("%in%" if token.token == "in" else token.token)
        elif "~" in token.token:
            raise ValueError('covariates is only the right-hand side of a formula, such as "age + C(sex)"')
        else:
            raise ValueError(f"{token.token} does not join terms. Put arithmetic in I(), as in I(age > 60)")
    return tokens


def parse(formula: str) -> Formula:
    import formulaic
    from formulaic.errors import FormulaicError

    symbols: dict[str, str] = {}
    factors, pieces = {}, []
    try:
        for token in _tokens(formula):
            if not isinstance(token, str):
                symbol = symbols.setdefault(ast.unparse(token), chr(_FIRST_SYMBOL + len(symbols)))
                factors[symbol], token = token, f"`{symbol}`"
            pieces.append(token)
        # The baseline is an intercept, whatever the formula says.
        terms = formulaic.Formula(f"({' '.join(pieces) or 1}) + 1")
    except (FormulaicError, SyntaxError, ValueError, RecursionError) as error:
        reason = Formula(None, factors).spell(error.msg if isinstance(error, SyntaxError) else str(error))
        raise ValueError(
            f"Cannot read the formula {formula!r}: {reason.splitlines()[0].rstrip('.')}. "
            "A name that holds spaces or signs goes between backticks."
        ) from error
    used = {factor.expr for term in terms for factor in term.factors}
    return Formula(terms, {symbol: node for symbol, node in factors.items() if symbol in used})


def unknown_transforms(formula: str) -> list[str]:
    """The parts of the formula that go beyond arithmetic and the known functions. Nothing is evaluated."""
    return [part for node in parse(formula).factors.values() for part in refused_parts(node)]


def refuse_lost_terms(formula: str, names: list[str]) -> None:
    """Refuse what reads like a term, but would vanish in the algebra of formulas."""
    tokens = _tokens(formula)
    for before, token in zip(["+", *tokens], tokens, strict=False):
        if token in ("**", "^") and not isinstance(before, str):
            term = ast.unparse(before)
            raise ValueError(f"In a formula, {token} crosses terms. For a power of {term}, write I({term} ** 2).")
        if isinstance(token, str) and token[0].isdigit() and token in names and before not in ("**", "^", "-"):
            raise ValueError(f"In a formula, {token} is a number. For the column of that name, write `{token}`.")
