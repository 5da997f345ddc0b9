import triton
from triton.runtime import interpreter

if triton.__version__.startswith("3.6."):
    # Its interpreter reads a loop's bounds with `int(array)`, which NumPy 2.4 refuses. Later versions don't.
    _patch_tensor = interpreter._patch_lang_tensor

    def _patch_index_too(tensor, scope):
        _patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = _patch_index_too
