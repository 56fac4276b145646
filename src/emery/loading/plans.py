"""Run a plan that was made by hand, such as the one that measures a CPU's peak."""

from emery.compiler import GraphCompiler, assemble, runtime_code
from emery.formats.files import MappedFiles
from emery.loading.operators import link_context
from emery.plan.steps import Plan
from emery.runtime.linking import Linker
from emery.runtime.native import native_runtime
from emery.runtime.options import Options
from emery.runtime.program import Program


def link_plan(plan: Plan, options: Options) -> Program:
    """Compile and link a plan, without the cache of models."""
    context = link_context(options)
    compiler = GraphCompiler(MappedFiles(), options, context.constant_pool)
    runtime = native_runtime(lambda: runtime_code(options.target))
    return Linker(context, runtime).link(*compiler.compile(lambda _: plan, assemble))
