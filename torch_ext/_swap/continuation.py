"""Cuts a language model's ``forward`` at the call of its head, so that the rest can be traced.

The part before it runs the whole backbone, which is too long to trace. So the source

    logits = self.lm_head(hidden) * scale
    ...

becomes ``return finish(self, hidden, rest, scale, ...)``, where ``rest`` takes the head's result
and the local variables, and has the remaining statements.
"""

import ast
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

_FINISH, _REST, _LOGITS = "_torch_ext_finish", "_torch_ext_rest", "_torch_ext_logits"
# Two things of Transformers are evaluated before the rest: a property that may log, which no trace
# can, and the routers' loss, whose trace would have steps for every layer.
_LOSS, _OF_ROUTERS = "loss_function", "load_balancing_loss_func"
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.Return)
# What is inside them may run later, often, or not at all.
_LAZY = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp)


class Cut(NamedTuple):
    forward: Callable[..., Any]
    #: The attributes of the model that are called after the head.
    called: tuple[str, ...]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, CodeType) else ()


def _definition(function: FunctionType) -> ast.FunctionDef | None:
    """None unless the file still has just the code that runs."""
    code = function.__code__
    try:
        tree = ast.parse("".join(inspect.findsource(function)[0]))
    except (OSError, SyntaxError):
        return None
    if code not in _codes(compile(tree, code.co_filename, "exec", dont_inherit=True)):
        return None
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    starts = {
        min([each.lineno, *(x.lineno for x in each.decorator_list)]): each for each in functions
    }
    return starts.get(code.co_firstlineno)


def _called(node: ast.AST, owner: str) -> str | None:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=attribute)) if name == owner:
            return attribute
    return None


def _certain(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, _LAZY):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _certain(child)


def _parsed(source: str, place: ast.AST) -> Any:
    """One statement, which a traceback shows at that place."""
    (statement,) = ast.parse(source).body
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


class _Cutter(ast.NodeTransformer):
    def __init__(self, code: CodeType, head: str) -> None:
        self.owner, self.head = code.co_varnames[0], head
        self.variables = {*code.co_varnames, *code.co_cellvars}
        self.rests: list[ast.FunctionDef] = []
        self.live: set[str] = set()
        self.call: Any = None
        #: The source of each value that the rest gets beside the variables.
        self.ahead: dict[str, str] = {}

    def _is_call(self, node: Any) -> bool:
        if _called(node, self.owner) != self.head or node.keywords or len(node.args) != 1:
            return False
        return not isinstance(node.args[0], ast.Starred)

    def _ahead(self, node: ast.expr, source: str) -> ast.expr:
        name = f"_torch_ext_value{len(self.ahead)}"
        self.ahead[name] = source
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if node is not self.call:
            return self.generic_visit(node)
        return ast.copy_location(ast.Name(_LOGITS, ast.Load()), node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if ast.unparse(node) != f"{self.owner}.{_LOSS}" or not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        return self._ahead(node, ast.unparse(node))

    def _take_routers_ahead(self, statements: list[ast.stmt]) -> None:
        assigned = _names(statements, ast.Store)
        for each in statements:
            match each:
                case ast.If(test=test, body=[ast.Assign(value=ast.Call() as call) as first, *_]):
                    is_ready = not _names([test, call], ast.Load) & assigned
                    if is_ready and ast.unparse(call.func) == _OF_ROUTERS:
                        source = f"({ast.unparse(call)} if ({ast.unparse(test)}) else None)"
                        first.value = self._ahead(call, source)

    def _finish(self, statements: list[ast.stmt]) -> ast.stmt:
        statements, self.ahead = copy.deepcopy(statements), {}
        first = statements[0]
        self.call = next(filter(self._is_call, _certain(first)))
        self._take_routers_ahead(statements)
        body = [self.visit(each) for each in statements]
        live = sorted(_names(body, ast.expr_context) & self.variables)
        self.live.update(live)
        parameters, values = (", ".join([*live, *x]) for x in (self.ahead, self.ahead.values()))
        rest = f"{_REST}{len(self.rests)}"
        self.rests.append(_parsed(f"def {rest}({_LOGITS}, {parameters}): pass", first))
        self.rests[-1].body = body
        finish = _parsed(f"return {_FINISH}({self.owner}, ..., {rest}, {values})", first)
        finish.value.args[1] = self.call.args[0]
        return finish  # type: ignore[no-any-return]

    def cut(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        for index, statement in enumerate(statements):
            before, after = statements[:index], statements[index + 1 :]
            if isinstance(statement, _SIMPLE) and any(map(self._is_call, _certain(statement))):
                return [*before, self._finish([statement, *after])]
            if isinstance(statement, ast.If) and any(map(self._is_call, ast.walk(statement))):
                body, orelse = (self.cut(x + after) for x in (statement.body, statement.orelse))
                return [*before, ast.copy_location(ast.If(statement.test, body, orelse), statement)]
        return statements


def _names(nodes: Iterable[ast.AST], use: Any) -> set[str]:
    inside = (x for node in nodes for x in ast.walk(node))
    return {x.id for x in inside if isinstance(x, ast.Name) and isinstance(x.ctx, use)}


def _is_entangled(before: list[ast.stmt], cutter: _Cutter) -> bool:
    """The rest gets copies of the variables, and both parts are compiled outside their class."""
    nodes = [node for statement in (*before, *cutter.rests) for node in ast.walk(statement)]
    words = [x.attr for x in nodes if isinstance(x, ast.Attribute)]
    earlier = [node for statement in before for node in ast.walk(statement)]
    closures = [
        x for x in earlier if isinstance(x, ast.FunctionDef | ast.Lambda | ast.GeneratorExp)
    ]
    later = [node for rest in cutter.rests for node in ast.walk(rest)]
    assigned = [x for x in later if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)]
    return bool(
        any(word.startswith("__") and not word.endswith("__") for word in words)
        or any(isinstance(node, ast.Nonlocal | ast.Global) for node in nodes)
        # The output is built anew from its keys, and would lose an attribute.
        or _names(assigned, ast.Load) - {cutter.owner}
        or _names(before, ast.Del) & cutter.live
        or _names(closures, ast.Load) & _names(cutter.rests, ast.Store)
    )


def _around(wrapper: Any, function: FunctionType) -> Any:
    """The same decorators around another function. None if one holds the old one out of reach."""
    wrapped = getattr(wrapper, "__wrapped__", None)
    if wrapped is None:
        function.__defaults__, function.__kwdefaults__ = (
            wrapper.__defaults__,
            wrapper.__kwdefaults__,
        )
        return function
    cells, inner = getattr(wrapper, "__closure__", None) or (), _around(wrapped, function)
    if inner is None or not any(cell.cell_contents is wrapped for cell in cells):
        return None
    closure = tuple(CellType(inner) if x.cell_contents is wrapped else x for x in cells)
    result = FunctionType(
        wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, closure
    )
    result.__kwdefaults__ = wrapper.__kwdefaults__
    return functools.update_wrapper(result, inner)


def cut_at(forward: Any, head: str, finish: Callable[..., Any]) -> Cut | str:
    """Or else why it cannot be cut."""
    function = inspect.unwrap(forward)
    if (definition := _definition(function)) is None:
        return "has a forward whose source cannot be read"
    cutter = _Cutter(function.__code__, head)
    body = cutter.cut(definition.body)
    if not cutter.rests:
        return f"does not call {head} directly"
    if function.__closure__ or _is_entangled(body, cutter):
        return "has a forward whose variables cannot be handed on, as with super() or a closure"
    parameters = [node for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
    # A variable that the rest assigns, or that only one branch does, is passed too.
    unset = sorted(cutter.live - {each.arg for each in parameters})
    definition.body = [*(_parsed(f"{name} = None", definition) for name in unset), *body]
    definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
    definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
    for parameter in parameters:
        parameter.annotation = None
    factory = _parsed(f"def make({_FINISH}): return {definition.name}", definition)
    factory.body[:0] = [*cutter.rests, definition]
    made: dict[str, Any] = {}
    file = function.__code__.co_filename
    code = compile(ast.Module([factory], []), file, "exec", dont_inherit=True)
    exec(code, function.__globals__, made)
    if (decorated := _around(forward, made["make"](finish))) is None:
        return "has a forward with an unusual decorator"
    called = {_called(node, cutter.owner) for rest in cutter.rests for node in ast.walk(rest)}
    return Cut(decorated, tuple(sorted(filter(None, called))))
