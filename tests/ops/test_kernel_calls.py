"""Ops reach their kernels by name, where mypy sees nothing, and some of those calls run on no CPU."""

import ast
import inspect
from pathlib import Path

import liger_dist
from liger_dist.ops._dispatch import kernels


def uses_of_kernels():
    """For each `kernels("module").name` in the package: the module, the name, and the call of it if there is one."""
    for path in Path(liger_dist.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            match node:
                case ast.Attribute(ast.Call(ast.Name("kernels"), [ast.Constant(module)]), name):
                    yield module, name, calls.get(node)


def test_each_kernel_that_an_op_names_exists_and_takes_the_arguments_that_it_is_given():
    uses = list(uses_of_kernels())
    assert len(uses) > 50
    for module, name, call in uses:
        found = getattr(kernels(module), name)
        if call is not None:
            positional = [it for it in call.args if not isinstance(it, ast.Starred)]
            keywords = {it.arg: it for it in call.keywords if it.arg}
            signature = inspect.signature(found)
            is_whole = len(positional) + len(keywords) == len(call.args) + len(call.keywords)
            (signature.bind if is_whole else signature.bind_partial)(*positional, **keywords)
