import csv
import re
from html.parser import HTMLParser

import pytest
from PIL import Image

from maskedrl.errors import UserError
from maskedrl.report import compare, write_report
from tests.report.made_up import write_run
from tests.training.storage.stored.make import HERE as STORED

HOSTILE = ['"><script>alert(1)</script>', "$\\nope{$", "=1+1", "{{ 7 * 7 }} #0072b2"]
SUFFIXES = (".html", ".csv", ".png")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.words = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key.endswith(("href", "src"))]

    def handle_data(self, data):
        self.words.append(data.strip())


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_all(folders, out):
    paths = [out / f"report{suffix}" for suffix in SUFFIXES]
    write_report(compare(folders), *paths)
    return paths


def test_text_stays_text_and_the_page_stands_alone(tmp_path):
    scores = [[None] * task + [-12.25 * (task + 1)] * (4 - task) for task in range(4)]
    runs = [write_run(tmp_path / f"<b>{i}", scores, names=HOSTILE, method=HOSTILE[i]) for i in range(3)]
    html, sheet, picture = write_all(runs, tmp_path / "new folder")

    page = Page(html)
    assert set(HOSTILE) <= set(page.words)
    assert "\N{MINUS SIGN}49.0" in page.words
    assert page.tags.count("svg") == 6
    assert not {"script", "link", "img"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert not re.search(r"https?:|url\((?!#)|@import", html.read_text(encoding="utf-8"))

    table = rows(sheet)
    assert not any(cell.startswith("=") for row in table for cell in row.values())
    scored = {(row["task"], row["value"]) for row in table if row["unit"] == "normalized"}
    assert ("'=1+1", "-36.75") in scored
    assert {row["value"] for row in table if row["metric"] == "forgetting"} == {"0.0"}
    with Image.open(picture) as image:
        assert image.convert("L").getextrema()[0] < 64


def test_runs_with_little_to_show(tmp_path):
    begun = write_run(tmp_path / "begun", [[], []])
    (begun / "results.json").unlink()
    (begun / "metrics.jsonl").unlink()
    html, sheet, _ = write_all([begun, STORED / "format1-vqcd"], tmp_path)
    text = " ".join(Page(html).words)
    assert all(words in text for words in ("2 suites", "There are no scores", "0 of 2 tasks", "diffuser"))
    assert {row["metric"] for row in rows(sheet)} >= {"updates", "seconds"}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_a_report_is_overwritten(tmp_path, suffix):
    suites, path = compare(write_run(tmp_path / "run", [[1.0]])), tmp_path / f"report{suffix}"
    write_report(suites, path)
    first = path.read_bytes()
    write_report(suites, path)
    assert path.read_bytes() == first

    path.write_text("my own")
    with pytest.raises(UserError, match="never overwritten"):
        write_report(suites, tmp_path / "other.csv", path)
    with pytest.raises(UserError, match="ends in"):
        write_report(suites, tmp_path / "report.pdf")
    assert path.read_text() == "my own"
    assert {each.name for each in tmp_path.iterdir()} == {"run", path.name}
