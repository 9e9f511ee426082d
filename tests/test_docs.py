"""The docs' links lead somewhere, and the files, classes and make targets that they name exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
SOURCE_FOLDERS = ["baton", "benchmarks", "decode_worker", "kv_transfer", "metadata", "prefill_worker", "router"]
REPOSITORY_PATH = re.compile(rf"`((?:{'|'.join([*SOURCE_FOLDERS, 'deploy', 'docs', 'tests'])})/[a-z0-9_./-]*)`")

each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


@each_page
def test_paths_exist(page):
    assert [path for path in REPOSITORY_PATH.findall(prose(page)) if not (ROOT / path).exists()] == []


@each_page
def test_make_targets_exist(page):
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    targets |= {f"bench-{script.stem}" for script in ROOT.glob("benchmarks/figures/*.py")}
    named = re.findall(r"(?:^|`)make ([a-z][a-z_-]*[a-z])(?![\w-])", page.read_text(), re.MULTILINE)
    assert set(named) - targets == set()


def test_the_classes_and_methods_of_the_architecture_page_exist():
    source = "\n".join(file.read_text() for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.py"))
    defined = set(re.findall(r"(?:class|def) (\w+)", source))
    named = re.findall(r"`([A-Z]+[a-z]\w*)(?:\.(\w+))?[`(]", prose(ROOT / "docs/architecture.md"))
    assert {name for pair in named for name in pair if name} - defined == set()
