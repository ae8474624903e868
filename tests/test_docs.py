"""The docs' Python runs, and their list of operations is complete."""

import re
from pathlib import Path

import pytest
from fuselane._operations import ALL
from fuselane._vocabulary import OPERATIONS

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("python", "reductions", "indexing", "optimizers", "compile"))],
)
def test_the_examples_run(page):
    blocks, namespace = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, namespace)


def test_every_operation_is_listed():
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("operations", "reductions", "indexing"))
    assert [name for name in (*OPERATIONS, *ALL) if not re.search(rf"`(fl\.)?{name}[`(]", pages)] == []
