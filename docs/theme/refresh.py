"""Run a tutorial, and put what it prints and plots into its page.

From the repository's root: python -m docs.theme.refresh engineer
"""

import io
import re
import shutil
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

DOCS = Path(__file__).resolve().parents[1]
CODE_AND_OUTPUT = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?P<output>\n```text\n.*?^```\n)?", re.DOTALL | re.MULTILINE
)


def refresh(page: Path) -> None:
    """Run the page's Python in an empty folder, and replace its outputs and images."""
    names = {"__name__": "__main__"}

    def run(block: re.Match[str]) -> str:
        printed = io.StringIO()
        with redirect_stdout(printed):
            exec(block["code"], names)
        code = f"```python\n{block['code']}```\n"
        if not printed.getvalue():
            return code
        lines = [line.rstrip() for line in printed.getvalue().splitlines()]
        return "\n".join([code, "```text", *lines, "```\n"])

    with TemporaryDirectory() as folder, chdir(folder):
        text = CODE_AND_OUTPUT.sub(run, page.read_text(encoding="utf-8"))
        for plot in Path(folder).glob("*.png"):
            shutil.copy(plot, DOCS / "images")
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        refresh(DOCS / "tutorials" / f"{name}.md")
