"""Liger's module paths: under `liger_dist.compat`, and under the name `liger_kernel` itself."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder
from importlib.util import module_from_spec
from os import PathLike
from pathlib import Path
from types import ModuleType

from packaging.utils import canonicalize_name

from liger_dist.compat._importers import is_caught, is_import, uncaught_imports

VERSION = "0.8.7"  # of the interface
_LIGER, _OURS = "liger_kernel", "liger_dist.compat"

_SHARED = (
    "cross_entropy dyt fused_add_rms_norm fused_ce_tvd fused_linear_cross_entropy fused_linear_jsd fused_linear_kl_div "
    "fused_linear_score_centering fused_neighborhood_attention geglu group_norm jsd kl_div layer_norm llama4_rope mhc "
    "mlp modulated_rms_norm multi_token_attention poly_norm qwen2vl_mrope relu_squared rms_norm rope softmax sparsemax "
    "swiglu tiled_mlp tvd vocab_parallel_cross_entropy experimental experimental.embedding"
)
# Liger has a module for each op. Here each of those is another name for its package, since no two names collide.
_PATHS = {
    "transformers": f"{_SHARED} auto_model grpo_loss monkey_patch trainer_integration".split(),
    "chunked_loss": [f"{it}_loss" for it in ("cosine_similarity", "cpo", "dpo", "grpo", "jsd", "kto", "orpo", "simpo")],
    "ops": f"{_SHARED} attn_res fused_linear_scaled_cross_entropy fused_moe experimental.mm_int8int2".split(),
}
_MODULES = {
    "transformers.functional": "transformers.functional",
    "transformers.trainer": "transformers.trainer",
    "transformers.trainer.orpo_trainer": "transformers.trainer",
    "chunked_loss.functional": "chunked_loss.functional",
}
# Internals that other trainers import. An installed Liger keeps its own, on which the rest of it is built.
_OF_HELPERS = (
    "chunked_loss.fused_linear_distillation ops.backends ops.backends.registry ops.configure ops.grpo_loss "
    "transformers.model transformers.model.loss_utils utils"
)
_INTERNALS = {"ops.utils": "_kernel_helpers"} | dict.fromkeys(_OF_HELPERS.split(), "_helpers")
_WITH_INTERNALS = {"ops.fused_linear_cross_entropy": "_helpers"}  # a public module that holds some of them too
_PUBLIC = _MODULES | {f"{it}{path and '.'}{path}": it for it, paths in _PATHS.items() for path in ("", *paths)}
_HOMES = _PUBLIC | _INTERNALS


def add_paths(package: str) -> None:
    """Register Liger's module paths under `package`. Each of the three packages calls this as it is imported."""
    module = sys.modules[package]
    for path in _PATHS[package.rpartition(".")[2]]:
        sys.modules[f"{package}.{path}"] = module
        setattr(module, path.rpartition(".")[2], module)


def serve_liger(even_if_installed: bool) -> None:
    """Make `import liger_kernel...` find our names. The others are an installed Liger's, if there is one."""
    if _FINDER in sys.meta_path or (not even_if_installed and _installed(_LIGER, None)):
        return
    sys.meta_path.insert(0, _FINDER)
    if stale := [f"{_LIGER}.{path}" for path in _PUBLIC if f"{_LIGER}.{path}" in sys.modules]:
        warnings.warn(
            "names already imported from liger_kernel stay Liger's; call compat.install() first", stacklevel=3
        )
    for name in stale:
        _FINDER.originals[name] = sys.modules.pop(name)
    for name in sorted(stale):
        import_module(name)
    if (utilities := sys.modules.get("transformers.utils")) is not None:
        getattr(utilities.is_liger_kernel_available, "cache_clear", bool)()


def _installed(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    finders = [it for it in sys.meta_path if it is not _FINDER] if path is None else [PathFinder]
    return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


def _absent(name: str) -> ModuleNotFoundError:
    """Return the error that Python raises without Liger. Code that runs without Liger may be ready for no other."""
    return ModuleNotFoundError(
        f"No module named {_LIGER!r}: liger-dist stands in for it, and has no {name}; run `pip install liger-kernel`",
        name=_LIGER,
    )


def _sources(path: str) -> list[ModuleType]:
    """Our modules that hold the names of Liger's module at `path`."""
    internals = [_WITH_INTERNALS[path]] if path in _WITH_INTERNALS and not _installed(_LIGER, None) else []
    return [import_module(f"{_OURS}.{name}") for name in (_HOMES[path], *internals)]


def _serves(module: str, names: tuple[str, ...]) -> bool:
    """Whether the stand-in has these names in that module."""
    path = module.partition(".")[2]
    if not path:
        return all(it in ("*", "__version__") or it in _HOMES for it in names)
    if path not in _HOMES:
        return False
    try:
        sources = _sources(path)
    except ImportError:
        return False
    return all(it == "*" or f"{path}.{it}" in _HOMES or any(hasattr(ours, it) for ours in sources) for it in names)


def _satisfies_caller() -> bool:
    """Whether the stand-in has all that the code on the stack imports, which it may do once it has found Liger."""
    return all(_serves(*it) for it in uncaught_imports(_LIGER))


class _Metadata(Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: {_LIGER}\nVersion: {VERSION}\nSummary: liger-dist's stand-in\n"
        return fields if filename == "METADATA" else None

    def locate_file(self, path: str | PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _StandIn(ModuleType):
    """A module that copies each assignment to an installed Liger's own module, which Liger's internals read."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if not name.startswith("__") and (theirs := _FINDER.originals.get(self.__name__)) is not None:
            setattr(theirs, name, value)


class _Finder(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.originals: dict[str, ModuleType] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        root, _, rest = name.partition(".")
        if root != _LIGER or (rest in _INTERNALS and _installed(_LIGER, None)):
            return None
        if rest and rest not in _HOMES:  # `from ... import` comes here too, for a name that the module lacks
            if is_import() and not _installed(_LIGER, None):
                raise _absent(name)
            return None
        theirs = _installed(name, path)
        if not rest and (theirs is not None or ((not is_import() or is_caught()) and not _satisfies_caller())):
            return theirs
        spec = ModuleSpec(name, self, loader_state=theirs, is_package=True)
        spec.submodule_search_locations = list((theirs and theirs.submodule_search_locations) or ())
        return spec

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Distribution]:
        """For `importlib.metadata`, when that asks by name. A list of what is installed leaves the stand-in out."""
        asked = canonicalize_name(context.name or "") == canonicalize_name(_LIGER)
        if asked and not _installed(_LIGER, None) and _satisfies_caller():
            yield _Metadata()

    def exec_module(self, module: ModuleType) -> None:
        name, theirs = module.__name__, getattr(module.__spec__, "loader_state", None)
        if name == _LIGER:
            vars(module)["__version__"] = VERSION
            return
        try:
            sources = _sources(name.partition(".")[2])
        except ImportError as error:  # the trainer needs TRL
            raise ModuleNotFoundError(str(error), name=_LIGER) from error

        def find(attribute: str) -> object:
            if (path := f"{name}.{attribute}").partition(".")[2] in _HOMES:
                return import_module(path)
            for ours in sources:
                if attribute == "__all__" or (not attribute.startswith("__") and hasattr(ours, attribute)):
                    return getattr(ours, attribute)
            if theirs is None or attribute.startswith("__") or PathFinder.find_spec(path, module.__path__):
                raise AttributeError(f"liger-dist stands in for {name}, and has no {attribute!r} there")
            if name not in self.originals:
                theirs.loader.exec_module(self.originals.setdefault(name, module_from_spec(theirs)))
                vars(self.originals[name]).update(it for it in vars(module).items() if not it[0].startswith("__"))
            return getattr(self.originals[name], attribute)

        vars(module).update(__getattr__=find, __dir__=lambda: dir(sources[0]))
        module.__class__ = _StandIn


_FINDER = _Finder()
