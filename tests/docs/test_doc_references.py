"""What the manual points to exists, and it has the whole public API."""

import inspect
import pkgutil
import re
from importlib import import_module

import pytest

import tpembed
from doc_pages import PAGES, headings, text_of
from support import ROOT
from tpembed.models.families import _entries

INTEGRATIONS = [each.name for each in pkgutil.iter_modules(tpembed.integrations.__path__) if each.name[0] != "_"]
# The reference states these once, under the table of the modules that take them.
KEYWORDS_OF_EVERY_MODULE = {"sequence_parallel", "mesh", "device", "dtype"}


def anchors(page):
    """As GitHub makes them."""
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings(page)}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_resolve(page):
    prose, broken = re.sub(r"```.*?```|`[^`]*`", "", text_of(page), flags=re.DOTALL), []
    for link in re.findall(r"\]\((?!\w+://)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    paths = re.findall(r"(?<![\w/])(?:examples|launch|tests|benchmarks|\.ci)/[\w/.]*\w(?![\w/.]*[*{<])", text_of(page))
    assert broken + [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page_and_the_docs_every_example():
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []
    manual = "".join(map(text_of, PAGES))
    programs = [path for path in ROOT.glob("examples/*.py") if f"examples/{path.name}" in path.read_text()]
    assert programs and [path for path in [*programs, *ROOT.glob("launch/*")] if path.name not in manual] == []


def test_the_sample_entry_is_the_familys_own():
    (sample,) = re.findall(r"### Adding a family.*?```text(.*?)```", text_of("docs/architecture.md"), re.DOTALL)
    assert eval(f"{{{sample}}}", dict(vars(_entries))).items() <= _entries.FAMILIES.items()


def as_documented(name, function, implied=()):
    signature = inspect.signature(function)
    shown = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name not in implied]
    return name + str(signature.replace(parameters=shown, return_annotation=signature.empty)).replace("'", '"')


def signatures(name, value):
    if inspect.ismodule(value):
        return [f"tpembed.{name}"]
    if not inspect.isclass(value):
        return [as_documented(name, value)]
    if name in ("ParallelState", "Unpickler"):
        # Only pickle and torch.load call these.
        return [name]
    if name == "GradScaler" or any(base.__module__.startswith("trl.") for base in value.__mro__):
        # Their arguments are PyTorch's or TRL's, and change with its version.
        return [name]
    is_layer = hasattr(value, "forward")
    implied = KEYWORDS_OF_EVERY_MODULE if is_layer else ()
    factories = [key for key in vars(value) if key.startswith("from_")]
    found = [as_documented(f"{name}.{key}", getattr(value, key), implied) for key in factories]
    # A class that has factories and is no layer is made only by them.
    return found if found and not is_layer else [as_documented(name, value, implied), *found]


@pytest.mark.parametrize(
    "module",
    [
        "",
        ".nn",
        ".functional",
        ".checkpoint",
        ".migrate",
        ".optim",
        ".testing",
        *(f".integrations.{name}" for name in INTEGRATIONS),
    ],
)
def test_the_reference_has_every_public_name_with_its_signature(module):
    if module.startswith(".integrations"):
        pytest.importorskip(module.rpartition(".")[2])
    module = import_module(f"tpembed{module}")
    expected = [text for name in module.__all__ for text in signatures(name, getattr(module, name))]
    reference = " ".join(text_of("docs/api.md").split())
    assert [text for text in expected if not re.search(rf"[`.]{re.escape(text)}`", reference)] == []
