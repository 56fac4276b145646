"""Make a program from an executable: load its code, and find its operators and its constants."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from emery.executable.code import CodeImage, LoadedCode
from emery.executable.programs import (
    BodyData,
    LiveObject,
    NumpyStepData,
    ProgramData,
    SegmentData,
    Stage,
    Variables,
)
from emery.runtime.bodies import CompiledBody, DeferredBody
from emery.runtime.constants import ConstantPool
from emery.runtime.native import NativeRuntime
from emery.runtime.numpy_steps import BodyBinder, Implementation, InterpretedStep, SizeTensorStep
from emery.runtime.options import Options
from emery.runtime.program import LinkedStage, Program
from emery.runtime.random_states import SeedSource, random_state
from emery.runtime.segment import DebugSegment, NativeSegment


class LinkContext(NamedTuple):
    """What the programs of one model share.

    Attributes:
        find_operator: gives the NumPy implementation of an operator, by name.
        make_generator: gives the generator of a random operator, for its seed.
        variables: the values of the model's variables, which its runs read and write.
        generators: those of the seeded random nodes, whose series go on in each specialization.
    """

    options: Options
    constant_pool: ConstantPool
    find_operator: Callable[[str], Implementation]
    make_generator: Callable[[Any], Any]
    variables: dict[Any, np.ndarray]
    generators: dict[Hashable, Any]


class Linker:
    """Links one specialization's program, and its bodies."""

    def __init__(self, context: LinkContext, runtime: NativeRuntime) -> None:
        self._context, self._runtime = context, runtime
        self._seeds = SeedSource(context.options.seed)
        self._seed_uses, self._deferred_numbers = Counter[Any](), itertools.count()
        self._scope: tuple[int, ...] = ()  # The numbers of the deferred bodies around this program.

    def link(self, data: ProgramData, image: CodeImage) -> Program:
        return self._program(data, LoadedCode(image))

    def _program(self, data: ProgramData, code: LoadedCode) -> Program:
        constants = self._context.constant_pool.share(data.constants)
        states = {n: self._generator(random_state, s) for n, s in data.random_states.items()}
        stages = [self._stage(stage, constants, code) for stage in data.stages]
        return Program(data, constants, stages, states)

    def _stage(self, data: Stage, constants: list[np.ndarray], code: LoadedCode) -> LinkedStage:
        options = self._context.options
        if isinstance(data, SegmentData):
            kind = DebugSegment if options.debugs_arena else NativeSegment
            return kind(data, constants, code, self._runtime, options.threads)
        if isinstance(data, NumpyStepData):
            return self._numpy_step(data, code)
        return SizeTensorStep(data, self._runtime)

    def _numpy_step(self, data: NumpyStepData, code: LoadedCode) -> InterpretedStep:
        context, attributes, bodies = self._context, dict[str, Any](), dict[str, BodyBinder]()
        for name, item in data.attributes.items():
            if isinstance(item, BodyData):
                bodies[name] = self._body(item, code)
            elif isinstance(item, LiveObject):
                link = partial(self._deferred_body, next(self._deferred_numbers))
                bodies[name] = DeferredBody(item.value, link)
            elif isinstance(item, Variables):
                for key, initial in item.initial.items():
                    context.variables.setdefault(key, initial)
                attributes[name] = context.variables
            else:
                attributes[name] = item
        if data.is_random:
            attributes["seed"] = self._generator(context.make_generator, attributes["seed"])
        operator = data.operator
        run = context.find_operator(operator) if isinstance(operator, str) else operator.value
        return InterpretedStep(data, run, attributes, bodies, self._runtime)

    def _generator(self, make: Callable[[Any], Any], own_seed: Any) -> Any:
        """Make a random node's generator, or find the one that it has in another specialization."""
        if (seed := self._seeds.seed_for(own_seed)) is None:
            return make(None)
        self._seed_uses[seed] += 1
        key = make, seed, self._scope, self._seed_uses[seed]
        return self._context.generators.setdefault(key, make(seed))

    def _deferred_body(self, number: int, data: BodyData, image: CodeImage) -> CompiledBody:
        """Link one compilation of a deferred body. All of them share its seeded generators."""
        linker = copy.copy(self)
        linker._seed_uses, linker._deferred_numbers = Counter(), itertools.count()
        linker._scope = (*self._scope, number)
        return linker._body(data, LoadedCode(image))

    def _body(self, data: BodyData, code: LoadedCode) -> CompiledBody:
        return CompiledBody(data, self._program(data.program, code), self._runtime)
