"""Every code block of the README and docs/ runs, or is marked as not run where the reader sees it."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest import mock

import pytest
import yaml

from support.docs import BLOCK_MARK, PAGE_MARKS, PAGES, ROOT, blocks

SMALLER = {"budget=3m": "budget=40s", 'budget="3m"': 'budget="40s"'}
"""Replaced in every block. Each job of a search counts as a second, so a busy machine changes nothing."""
ADDED = {"serve": ["port=0"], "bench": ["rounds=2", "requests=2"], "verify": ["tolerance=0.99"]}
"""Added to these commands. The tolerance keeps the clock out of the verdict."""
SPACE = "{mode: [ar, sd], draft_length: [2, 3], draft_placement: [shared], tiles: [default]}"
"""Hides the default space, so that a search loads one engine."""
ADDRESS = "http://127.0.0.1:8000/v1"
_OURS = re.compile(r"(?:ssd-tune|\S+ -m ssd_tune) (.*)")


class Reader:
    """Follows the docs in the working directory. A command that several pages give runs once."""

    def __init__(self, cli, servers):
        self._cli, self._servers = cli, servers
        self._replacements, self._printed = dict(SMALLER), {}

    def follow(self, page):
        names = {}
        for block in blocks(page):
            try:
                self._follow(block, names)
            except Exception as error:
                error.add_note(f"In the block at {block.place}")
                raise

    def _follow(self, block, names):
        code = block.code
        for written, used in self._replacements.items():
            code = code.replace(written, used)
        if block.language == "sh":
            subprocess.run(["bash", "-n"], input=code, text=True, check=True)
            lines = filter(None, code.replace("\\\n", "").splitlines())
            if block.is_marked:
                for line in lines:
                    self._parse(line)
            else:
                printed = "".join(map(self._run, lines))
                assert _words(block.output) in _words(printed), f"It now prints:\n{printed}"
        elif block.language == "python":
            compiled = compile(code, block.place, "exec")
            if not block.is_marked:
                exec(compiled, names)
        elif block.language == "yaml":
            assert list(yaml.safe_load_all(code))
            if not block.is_marked:
                path = Path(re.match(r"# (\S+\.yaml)\n", code)[1])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(code)
        else:
            assert block.language == "text" or block.is_marked, f"Mark it with {BLOCK_MARK!r}"

    def _parse(self, line):
        if ours := _OURS.match(line):
            words = shlex.split(ours[1], comments=True)
            with mock.patch(f"ssd_tune.cli.commands.{words[0]}.run", return_value=0):
                result = self._cli(*words)
            assert result.status == 0, result.err
        elif module := re.match(r"python -m (benchmarks\S+)", line):
            path = ROOT / module[1].replace(".", "/")
            assert path.with_suffix(".py").is_file() or (path / "__main__.py").is_file(), line

    def _run(self, line):
        program, command, *words = shlex.split(line, comments=True)
        assert program == "ssd-tune", f"The tests cannot run {program}. Mark the block with {BLOCK_MARK!r}"
        words = (command, *words, *ADDED.get(command, ()))
        if words not in self._printed:
            self._printed[words] = self._serve(words) if command == "serve" else self._finish(words)
        return self._printed[words]

    def _finish(self, words):
        result = self._cli(*words)
        assert result.status == 0, result.out + result.err
        return result.out

    def _serve(self, words):
        server = subprocess.Popen(
            [sys.executable, "-m", "ssd_tune", *words], stdout=subprocess.PIPE, text=True
        )
        self._servers.enter_context(server)
        self._servers.callback(server.terminate)
        printed = server.stdout.readline()
        self._replacements[ADDRESS] = re.search(r"http://127\.0\.0\.1:\d+/v1", printed)[0]
        return printed


def _words(text):
    return " ".join(text.replace("─", "").split())


@pytest.fixture(scope="module")
def reader(cli, tiny_target, tiny_draft, tmp_path_factory, budget_counts_jobs):
    """One who has done the tutorial. A folder wins over a hub id, so tiny models stand in for SmolLM2."""
    folder = tmp_path_factory.mktemp("docs")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "HuggingFaceTB").mkdir()
    for size, model in (("1.7B", tiny_target), ("360M", tiny_target), ("135M", tiny_draft)):
        (folder / "HuggingFaceTB" / f"SmolLM2-{size}-Instruct").symlink_to(model)
    (folder / "search_spaces").mkdir()
    (folder / "search_spaces" / "default.yaml").write_text(SPACE)
    with chdir(folder), ExitStack() as servers:
        reader = Reader(cli, servers)
        reader.follow(ROOT / "docs" / "tutorial.md")
        yield reader


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_works_as_written(reader, page):
    reader.follow(page)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```sh\ncurl example\n```", "cannot run curl"),
        (f"    curl example\n\n<!-- {BLOCK_MARK} -->\n\nText <!-- {PAGE_MARKS[0]} -->", "cannot run curl"),
        ("```rust\nfn main() {}\n```", "Mark it"),
        ("```sh\nssd-tune report absent\n```", "absent"),
        (f"```sh\nssd-tune search modle=smollm2\n```\n\n*{BLOCK_MARK}.*", "Unknown setting"),
        (f"{PAGE_MARKS[0]}.\n\n    python -m benchmarks.absent", "absent"),
        ("```sh\nssd-tune help\n```\n\n```text\nNo such line\n```", "It now prints"),
        ("```python\nassert 'run' == 'wrong', 'it ran'\n```", "it ran"),
    ],
)
def test_a_faulty_page_fails(cli, tmp_path, text, error):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=error):
        Reader(cli, None).follow(tmp_path / "page.md")
