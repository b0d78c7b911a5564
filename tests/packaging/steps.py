"""The commands in docs/install.md and in the changelog."""

import re
import textwrap

from tests.helpers import ROOT

RELEASE_0_1_0, RELEASE_0_3_0 = "8b50840", "8e74b43"  # their commits


def step(words, page="docs/install.md"):
    """Return the one block of shell commands that has `words`."""
    blocks = re.findall("```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if words in block)
    return textwrap.dedent(block)
