"""Set up Triton's interpreter, which runs the kernels where there is no GPU."""

import importlib
import os
import pkgutil


def install():
    # Triton chooses its interpreter when a kernel is defined. Our ops read the variable again at each call, so one
    # process can then test both paths.
    os.environ["TRITON_INTERPRET"] = "1"
    for module in pkgutil.iter_modules(importlib.import_module("liger_dist_kernels").__path__):
        importlib.import_module(f"liger_dist_kernels.{module.name}")
    del os.environ["TRITON_INTERPRET"]

    interpreter = importlib.import_module("triton.runtime.interpreter")
    _patch_once_a_launch(interpreter)
    if importlib.import_module("triton").__version__.startswith("3.6."):
        _read_bounds_as_items(interpreter)


def _patch_once_a_launch(interpreter):
    """Each call of a device function patches its module's view of the language anew, which is half a kernel's time."""
    launch, patch, scopes = interpreter.GridExecutor.__call__, interpreter._patch_lang, {}

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    def patch_once(function):
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once


def _read_bounds_as_items(interpreter):
    """Triton 3.6 reads a loop's bounds with `int(array)`, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too
