"""Supply a model's interface and its specializations, compiling only what is not at hand."""

import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from emery.base.locks import cached_property, import_lock
from emery.base.memory import reporting_out_of_memory
from emery.executable.model import Executable, Interface, RowAnalysis, SpecializationKey
from emery.loading.model_cache import ModelCache, digest_of_value
from emery.loading.operators import link_context
from emery.loading.origin import LoadArguments, Origin
from emery.loading.saved_code import SavedCode
from emery.runtime.constants import ConstantPool
from emery.runtime.linking import LinkContext
from emery.runtime.options import Options
from emery.runtime.specialization import Specialization

if TYPE_CHECKING:
    from emery.compiler import ModelCompiler, SpecializedGraph
    from emery.formats.source import Source


class Supplier:
    """Looks in the model's saved file, then in the cache, and then runs the compiler.

    `saved` is the code of a trusted file, or the reason that its code cannot be used.
    """

    def __init__(
        self,
        origin: Origin,
        arguments: LoadArguments,
        options: Options,
        saved: SavedCode | str | None = None,
        constant_pool: ConstantPool | None = None,
    ) -> None:
        self.origin, self.arguments, self.options = origin, arguments, options
        self.context = link_context(options, constant_pool)
        self._saved = saved if isinstance(saved, SavedCode) else None
        self._warning = "holds no plan for this use" if isinstance(saved, SavedCode) else saved
        self._cache = ModelCache(origin, arguments, options)
        self._graphs = weakref.WeakValueDictionary[SpecializationKey, "SpecializedGraph"]()
        self._inspected: SpecializedGraph | None = None
        self.interface: Interface = (
            self._saved.interface
            if self._saved
            else self.remember("interface", lambda: self.compiler.interface(arguments.outputs))
        )

    @cached_property
    def source(self) -> "Source":
        """The parsed model."""
        if self.origin.files:  # Reading the mapping of a file that has shrunk would crash.
            self.origin.files.mapped.check_unchanged()
        with reporting_out_of_memory("to read the model"):
            return self.origin.open()

    @cached_property
    def compiler(self) -> "ModelCompiler":
        return self.compiler_for(self.options)

    @cached_property
    def row_analysis(self) -> RowAnalysis:
        """Whether independent rows can be run as one batch."""
        key = self.interface.default_key
        return RowAnalysis(*self.remember("rows", lambda: list(self.compiler.analyze_rows(key))))

    def digest(self) -> str:
        """A digest of the model, and of the arguments that change its results."""
        files = self.origin.files
        return digest_of_value(
            [files and files.full_digests(), self.origin.edits, [*self.arguments]]
        )

    def compiler_for(self, options: Options) -> "ModelCompiler":
        with import_lock:
            from emery.base.assumptions import Assumptions
            from emery.compiler import InputTypes, ModelCompiler
        types = InputTypes(self.source, self.arguments.inputs, Assumptions(self.arguments.assume))
        return ModelCompiler(self.source, types, options, self.context.constant_pool)

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """Take plain data that derives from the model from the cache, or compute and cache it."""
        if (value := self._cache.read(name)) is None:
            self._store(name, value := compute())
        return value

    def specialization(self, key: SpecializationKey) -> Specialization:
        """Make the specialization for a key. If it must be compiled, that waits until it is run."""
        if found := (self._saved and self._saved.executable(key)) or self._cache.read(key):
            return Specialization(
                key, found.signature, lambda: found, lambda: found.runtime_code, self.context
            )
        graph = self._graphs[key] = self.compiler.specialize(key)

        def compile_and_cache() -> Executable:
            self._warn_once()
            executable = graph.compile()
            self._store(key, executable, sum(a.nbytes for a in executable.program.constants))
            return executable

        return compiled_on_demand(key, graph, self.context, compile_and_cache)

    def graph(self, key: SpecializationKey) -> "SpecializedGraph":
        """The compiler's side of a specialization, for tools. It is built again if necessary."""
        self._inspected = self._graphs.get(key) or self.compiler.specialize(key)
        return self._graphs.setdefault(key, self._inspected)

    def _store(self, name: Any, value: Any, expected_bytes: int = 0) -> None:
        if self.origin.files:
            self.origin.files.check_unchanged()
        self._cache.write(name, value, expected_bytes)

    def _warn_once(self) -> None:
        reason, self._warning = self._warning, None
        if reason and self.origin.files:
            warnings.warn(
                f"{self.origin.files.label} {reason}, so it is being compiled from its source "
                "model, which makes this start slower",
                stacklevel=2,
            )


def compiled_on_demand(
    key: SpecializationKey,
    graph: "SpecializedGraph",
    context: LinkContext,
    make_executable: Callable[[], Executable],
) -> Specialization:
    """The specialization of a graph that is not compiled yet."""
    return Specialization(key, graph.signature, make_executable, graph.runtime_code, context)
