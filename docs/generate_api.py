"""Writes docs/api.md from the public docstrings: ``python -m docs.generate_api``.

It reads the source and imports none of it, so it needs none of the integrations' libraries.
"""

import re
from pathlib import Path

import griffe

TARGET = Path(__file__).with_name("api.md")
_PACKAGES = ("monitor_client", "monitor_core")
_SECTION = griffe.DocstringSectionKind
_OPENING = """# API reference

<!-- Made from the docstrings by docs/generate_api.py. -->

These are all the public names, where `mc` is `monitor_client`. Anything else may change without
notice. The [tutorial](tutorial.md) shows them at work, and the [glossary](glossary.md) explains the
terms.
"""


def reference():
    loader = griffe.GriffeLoader(search_paths=[TARGET.parents[1]], allow_inspection=False)
    package, _ = map(loader.load, _PACKAGES)
    public = dict(_exports(package, "mc"))
    returned = {kind.name: kind for kind in _returned(public.values())}
    public |= {name: kind for name, kind in returned.items() if f"mc.{name}" not in public}
    index = ",\n".join(_link(name, each) for name, each in public.items())
    sections = (part for name, each in public.items() for part in _section(name, each, "##"))
    return "\n\n".join([_OPENING.strip(), index, *sections]) + "\n"


def _exports(module, prefix):
    """Functions first, then classes, then what the submodules export."""
    members = {name: module.members[name] for name in module.exports}
    for name in sorted(
        members, key=lambda name: (members[name].is_module, name[0].isupper(), name)
    ):
        if members[name].is_module:
            yield from _exports(members[name], f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", members[name]


def _returned(things):
    """Our own classes that users get from a function, and need not import."""
    for function in (each for each in things if each.is_function):
        parts = function.returns.iterate() if isinstance(function.returns, griffe.Expr) else ()
        for kind in filter(None, (_ours(part, function) for part in parts)):
            if kind.is_class and not kind.is_private:
                yield kind


def _ours(expression, user):
    """What a name in the source stands for, if that is in this package."""
    is_name = isinstance(expression, griffe.ExprName | griffe.ExprAttribute)
    if is_name and expression.canonical_path.startswith(_PACKAGES):
        return user.modules_collection[expression.canonical_path]
    return None


def _section(name, thing, level):
    yield f"{level} {_title(name, thing)}"
    if thing.is_function or _is_made_by_users(thing):
        yield f"```python\n{_signature(name, thing)}\n```"
    described = set()
    for part in thing.docstring.parse("google", warnings=False) if thing.docstring else ():
        if part.kind is _SECTION.text:
            yield from map(_paragraph, re.split(r"\n\n+", part.value))
        else:
            described |= {each.name for each in part.value}
            heading = "attribute" if part.kind is _SECTION.attributes else "argument"
            yield _table(heading, [(each.name, each.description) for each in part.value])
    if thing.is_class:
        members = {n: each for n, each in thing.members.items() if not n.startswith("_")}
        fields = {
            n: each for n, each in members.items() if each.is_attribute and n not in described
        }
        if told := [(n, each.docstring.value) for n, each in fields.items() if each.docstring]:
            yield _table("attribute", told)
        for method, each in members.items():
            if each.is_function and each.docstring:
                yield from _section(f"{thing.name}.{method}", each, "###")


def _is_made_by_users(kind):
    return kind.is_class and "\nArgs:" in kind.docstring.value


def _signature(name, thing):
    parts, kinds = [], griffe.ParameterKind
    for each in _parameters(thing):
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        has_default = each.default is not None and not stars
        parts.append(f"{stars}{each.name}" + f"={_default(each.default, thing)}" * has_default)
    return f"{name}({', '.join(parts)})".replace("'", '"')


def _parameters(thing):
    """A named tuple has no ``__init__``, and takes its fields, which may be those of its base."""
    if thing.is_class and not thing.parameters:
        record = thing.resolved_bases[0] if thing.resolved_bases else thing
        fields = record.attributes.items()
        return [griffe.Parameter(name, default=each.value) for name, each in fields]
    return [each for each in thing.parameters if each.name != "self"]


def _default(value, thing):
    """A constant's name would tell a reader nothing, nor would a private class around a value."""
    value = getattr(_ours(value, thing), "value", value)
    is_wrapped = isinstance(value, griffe.ExprCall) and str(value).startswith("_")
    return value.arguments[0] if is_wrapped else value


def _paragraph(text):
    return f"```pycon\n{text}\n```" if text.startswith(">>>") else text.replace("``", "`")


def _table(heading, rows):
    lines = (f"| `{name}` | {_cell(text)} |" for name, text in rows)
    return "\n".join([f"| {heading} | meaning |", "| --- | --- |", *lines])


def _cell(text):
    return " ".join(text.split()).replace("``", "`").replace("|", r"\|")


def _title(name, thing):
    """The word keeps the anchors of ``mc.run`` and ``mc.Run`` apart."""
    return f"class {name}" if thing.is_class else name


def _link(name, thing):
    return f"[`{name}`](#{_title(name, thing).replace('.', '').replace(' ', '-').lower()})"


if __name__ == "__main__":
    TARGET.write_text(reference(), encoding="utf-8")
