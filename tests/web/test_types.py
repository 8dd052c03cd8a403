"""The page's types are the server's models."""

import importlib.util
import re
from collections import Counter

import pytest
from pydantic import BaseModel, create_model

from harness.processes import ROOT


@pytest.fixture
def generator():
    spec = importlib.util.spec_from_file_location("generator", ROOT / "web" / "generate_types.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_committed_types_are_those_of_the_server_s_models(generator):
    advice = f"The page's types are out of date. Run `{generator.COMMAND}`, and commit the result."

    assert generator.TYPES.read_text(encoding="utf-8") == generator.generate(), advice


def test_a_default_is_always_there_from_the_server_and_optional_from_the_page(generator):
    class Told(BaseModel):
        pair: tuple[int, str] | None = None

    class Asked(BaseModel):
        must: int
        may: int = 0

    generator.FEED_TO_PAGE.append(Told)
    generator.FEED_FROM_PAGE.append(Asked)

    text = " ".join(generator.generate().split())

    assert "export interface Told { pair: [number, string] | null; }" in text
    assert "export interface Asked { must: number; may?: number; }" in text


def test_two_models_of_one_name_are_refused(generator):
    generator.FEED_TO_PAGE.append(create_model("Rights", other=(int, ...)))

    with pytest.raises(ValueError, match="Rights would mean two things"):
        generator.generate()


def test_no_name_is_exported_twice():
    exported = r"^export (?:async )?(?:type|interface|class|function|const) (\w+)"
    names = Counter(
        name
        for path in (ROOT / "web" / "src").rglob("*.ts*")
        for name in re.findall(exported, path.read_text(encoding="utf-8"), re.MULTILINE)
    )

    assert "RunState" in names
    assert [name for name, count in names.items() if count > 1] == []
