"""The code in the docs, and what its comments say that it prints."""

import re

from tests.support.servers import ROOT


def blocks(page, language):
    return "".join(
        re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    )


def printed(code):
    return re.findall(r"^print\(.*\)  # (.*)$", code, re.M)
