"""The names, parameters and command-line flags that programs can rely on."""

import enum
import importlib
import inspect

import typer

from emery.cli.main import app

_MODULES = (
    "emery",
    "emery.batch",
    "emery.compat.onnx_backend",
    "emery.compat.onnxruntime",
    "emery.functional",
    "emery.onednn",
)
# Users get these from other calls, and never construct them.
_RETURNED_ONLY = ("BoundModel", "Model", "Profile", "State", "Stream", "VariableProfileTable")


def _parameters(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    return " ".join(p.name for p in parameters if p.kind is not p.POSITIONAL_ONLY)


def _members(name, item):
    is_made_by_users = name.removeprefix("emery.") not in _RETURNED_ONLY
    is_enum = isinstance(item, enum.EnumType)
    yield name, _parameters(item) if is_made_by_users and not is_enum else ""
    for owner in item.__mro__ if inspect.isclass(item) else ():
        for key in vars(owner) if owner.__module__.startswith("emery") else ():
            if not key.startswith("_"):
                yield f"{name}.{key}", _parameters(inspect.getattr_static(item, key))


def public_surface():
    """For each public name, its parameters in order; for each command, its flags."""
    surface = {}
    for module in map(importlib.import_module, _MODULES):
        own = (
            name
            for name, item in vars(module).items()
            if not name.startswith("_") and getattr(item, "__module__", "") == module.__name__
        )
        for name in getattr(module, "__all__", own):
            surface.update(_members(f"{module.__name__}.{name}", getattr(module, name)))
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for item in command.params for flag in (*item.opts, *item.secondary_opts))
        surface[f"emery {name}"] = " ".join(sorted(flag for flag in flags if flag[0] == "-"))
    return surface
