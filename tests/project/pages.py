"""Reads the commands and the output that the manual's pages show."""

import re


def blocks(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def script(page):
    """A page's commands as one script, which fails unless each exits as the page says."""
    return re.sub(
        r"\s+# exits 1$", ' && exit 9 || test "$?" = 1', "".join(blocks(page)), flags=re.M
    )
