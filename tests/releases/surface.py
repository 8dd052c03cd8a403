"""What a program can use of a tree: its functions, classes, commands and routes.

A surface is a dict with an entry for each such thing, holding the arguments that it takes.
"""

import argparse
import inspect
import json
import re
from importlib import import_module
from types import ModuleType
from typing import NamedTuple
from unittest import mock

# docs/formats/feed.md says that these serve the page of the same release, and may change with it.
_PAGE_ONLY = r"/api/search|/api/comparison.*|/api/runs/\{\}/(health|draws/.*|leaf\.npy)"
_PROTOCOLS = ("__enter__", "__exit__", "__call__", "__iter__", "_repr_html_")


class Argument(NamedTuple):
    name: str | None
    """None if it cannot be passed by name."""
    position: int | None = None
    """None if it cannot be passed by position."""
    required: bool = False
    default: str | None = None
    form: str = ""
    """Whatever else must stay, such as how many values it takes."""


def breaks(old, new):
    """Each way in which a program written against ``old`` could fail with ``new``."""
    for thing, before in old.items():
        if thing not in new:
            yield f"{thing} is gone"
            continue
        left = [Argument(*argument) for argument in new[thing]]
        for was in (Argument(*argument) for argument in before):
            now = next((each for each in left if _answers_to(each, was)), None)
            if now is None:
                yield f"{thing} no longer takes {was.name or f'argument {was.position}'} as it did"
                continue
            left.remove(now)
            kept = was.required or (not now.required and now.default == was.default)
            if not kept or now.form != was.form:
                yield f"{thing} had {was}, and has {now}"
        yield from (f"{thing} now needs {each}" for each in left if each.required)


def _answers_to(now, was):
    return was.name in (None, now.name) and was.position in (None, now.position)


def main():
    """Prints the surface of the packages that this process imports, but for the routes."""
    client = dict(_module(import_module("monitor_client"), "mc"))
    print(json.dumps(client | dict(_command(_parser(), "jax-monitor"))))


def _module(module, prefix):
    for name in module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}"
        if isinstance(value, ModuleType):
            yield from _module(value, path)
        elif inspect.isclass(value):
            yield from _class(value, path)
        else:
            yield path, arguments_of(value) if callable(value) else []
            made = getattr(value, "__annotations__", {}).get("return")
            if inspect.isclass(made) and _is_ours(made):
                yield from _class(made, f"{path}()")


def _is_ours(kind):
    return kind.__module__.startswith(("monitor_client", "monitor_core"))


def _class(kind, path):
    # A class that is more than a record is made by a function, from parts that are not public.
    is_record = hasattr(kind, "_fields") or hasattr(kind, "__dataclass_fields__")
    yield path, arguments_of(kind) if is_record else []
    for base in kind.__mro__:
        if base.__module__ == "builtins":
            yield f"{path} as a {base.__name__}", []
        for name, member in vars(base).items() if _is_ours(base) else ():
            if not name.startswith("_") or name in _PROTOCOLS:
                is_method = inspect.isfunction(member) and name not in _PROTOCOLS
                yield f"{path}.{name}", arguments_of(getattr(kind, name)) if is_method else []


def arguments_of(function):
    def argument(position, each):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            return Argument(each.kind.description)
        return Argument(
            name=None if each.kind == each.POSITIONAL_ONLY else each.name,
            position=None if each.kind == each.KEYWORD_ONLY else position,
            required=each.default is each.empty,
            default=re.sub(r" at 0x\w+", "", repr(each.default)),
        )

    return [argument(*each) for each in enumerate(inspect.signature(function).parameters.values())]


def _parser():
    """The command's parser, caught as it is about to parse."""
    from monitor_server.cli import main

    class CaughtError(Exception):
        pass

    def catch(parser, *_):
        raise CaughtError(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch):
        try:
            main([])
        except CaughtError as caught:
            return caught.args[0]
    raise AssertionError("The command no longer uses argparse.")


def _command(parser, path):
    arguments, positions = [], 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from _command(command, f"{path} {name}")
            continue
        rest = action.required, repr(action.default), f"{type(action).__name__} {action.nargs}"
        arguments += [Argument(flag, None, *rest) for flag in action.option_strings]
        if not action.option_strings:
            arguments.append(Argument(None, positions, *rest))
            positions += 1
        for choice in action.choices or ():
            yield " ".join([path, *action.option_strings[-1:], str(choice)]), []
    yield path, arguments


def routes(document):
    """The surface in an OpenAPI document, with an entry for each field of an answer."""
    found, schemas = {}, document["components"]["schemas"]
    for path, methods in document["paths"].items():
        path = re.sub(r"\{.*?\}", "{}", path)
        for method, route in methods.items():
            name = f"{method.upper()} {path}"
            found[name] = []
            if re.fullmatch(_PAGE_ONLY, path):
                continue
            for each in route.get("parameters", ()):
                if each["in"] != "path":
                    default = repr(each["schema"].get("default"))
                    found[name].append(Argument(each["name"], None, each["required"], default))
            body = _resolved(_json_schema(route.get("requestBody", {})), schemas)
            for key in body.get("properties", ()):
                found[name].append(Argument(key, None, key in body.get("required", ())))
            for status, answer in route["responses"].items():
                if status.startswith("2"):
                    fields = ["", *_fields(_json_schema(answer), schemas)]
                    found |= {f"{name} {status}{field}": [] for field in fields}
    return found


def _json_schema(message):
    return message.get("content", {}).get("application/json", {}).get("schema", {})


def _resolved(schema, schemas):
    return schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _fields(schema, schemas):
    schema = _resolved(schema, schemas)
    for key, field in schema.get("properties", {}).items():
        yield from (f" {key}{rest}" for rest in ["", *_fields(field, schemas)])
    for part in [schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ())]:
        if isinstance(part, dict):
            yield from _fields(part, schemas)
