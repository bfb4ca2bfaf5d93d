"""The page of `report --html`: what it holds, and what a real browser makes of it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import records
from harness import ROOT, need
from records import entries, failure, long_run, plan, train

from launch_safe.cli import runs
from launch_safe.protocol.events import End, Progress
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import state_folder

MARKUP = "</title><img src=x onerror=\"document.title='ran'\"><script>alert(1)</script>&amp;é'"
ODD = [(0, plan(MARKUP.replace("/", ""))), (1, train(0)), (2, Progress(1, 5, 3.0))]
ODD += [
    (3, Progress(1, 9, None, True)),
    (4, failure(9, MARKUP, "x" * 300, "\udcff.py")),
    (4, End(1, 9)),
]
RECORDS = {
    "one": lambda: long_run(1),
    "hundred": lambda: long_run(100),
    "released": lambda: state_folder.load(ROOT / "tests/support/data/events-v1.jsonl"),
    "odd": lambda: entries(ODD),
}
# It shows the page in a frame of each width, and writes down what it measures there.
PROBE = """<body><script>
function measure(frame) {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect(), width = page.documentElement.clientWidth;
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const labels = all("text").map(box), bands = all(".timeline > svg:first-child path").map(box);
  const pre = document.createElement("pre");
  pre.textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - width,
    outside: all("text, circle, .curve").map(box).filter(b => b.left < 0 || b.right > width).length,
    overlaps: labels.filter((a, n) => labels.slice(0, n).some(b => meet(a, b))).length,
    filled: (Math.max(...bands.map(b => b.right)) - Math.min(...bands.map(b => b.left)))
      / box(page.querySelector(".timeline")).width,
    falls: all(".curve.useful").map(c => c.getPointAtLength(1e9).y > c.getPointAtLength(0).y),
    rows: all("td.bar").length,
    failures: all(".timeline a").map(a => page.querySelector(a.getAttribute("href")).innerText),
    foreign: all("img, script").length + frame.contentWindow.performance.getEntriesByType("resource").length,
  });
  document.body.append(pre);
}
</script>""" + "".join(
    f'<iframe src="page.html" width="{width}" onload="measure(this)"></iframe>'
    for width in (420, 1200)
)


def page_of(folder, found):
    runs.run_report(["--html", str(folder / "page.html"), str(records.write(folder, found))])
    return (folder / "page.html").read_text()


def test_users_text_stays_text(tmp_path):
    page = page_of(tmp_path, entries(ODD))
    assert "<img" not in page and "<script" not in page
    assert html.escape(MARKUP, quote=False) in page
    assert "NaN or infinite at step 9" in page


def test_a_released_record_gives_a_page(tmp_path):
    page = page_of(tmp_path, RECORDS["released"]())
    assert "ValueError at train.py:27" in page and "holds no loss" in page


def test_a_file_that_is_no_page_is_not_replaced(tmp_path):
    assert page_of(tmp_path, entries(ODD)) == page_of(tmp_path, entries(ODD))
    before = (path := tmp_path / state_folder.FILE).read_text()
    with pytest.raises(LaunchError, match="is no web page"):
        runs.run_report(["--html", str(path), str(path)])
    with pytest.raises(LaunchError, match=r"cannot write .*: No such file"):
        runs.run_report(["--html", str(tmp_path / "no/page.html"), str(path)])
    assert path.read_text() == before


@pytest.mark.matrix
@pytest.mark.parametrize("name", RECORDS)
def test_in_a_browser(tmp_path, name):
    need(shutil.which("chromium"), "this test needs chromium")
    found = RECORDS[name]()
    assert len(page_of(tmp_path, found)) < 400_000
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync allow-file-access-from-files dump-dom".split()
    flags += [f"user-data-dir={tmp_path}/profile", "host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["no-sandbox"] * (os.geteuid() == 0)
    argv = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "probe.html").as_uri()]
    shown = subprocess.run(argv, capture_output=True, text=True, timeout=120, check=True).stdout
    measured = [json.loads(html.unescape(text)) for text in re.findall("<pre>(.*?)</pre>", shown)]
    assert len(measured) == 2
    reasons = [entry.event.reason for entry in found if entry.event.name == "failure"]
    for each in measured:
        assert [each[key] for key in ("overflow", "outside", "overlaps", "foreign")] == [0] * 4
        assert each["filled"] == pytest.approx(1, abs=0.01)
        assert each["rows"] == found[-1].attempt + 1
        assert each["falls"] == {"released": [], "odd": []}.get(name, [True])
        assert len(each["failures"]) == len(reasons)
        assert all(reason in row for reason, row in zip(reasons, each["failures"]))
