"""`generate --input` when it is cut short, and `--output`. The model recites the alphabet."""

import errno
import fcntl
import json
import os
import signal
import sys
from functools import partial
from subprocess import PIPE

import pytest

from jaxllm.cli import main
from jaxllm.launch import Client
from tests.server.harness import PATIENCE, running
from tests.server.reciter import Reciter, alphabet, write_model

ENDLESS = 32_000
LENGTHS = [20, ENDLESS, 1, 2, 3, 4]  # by step 30, all but line 2 have finished


class Scripted(Reciter):
    """A reciting executor that calls `at_step_30`, and records its prompts."""

    def __init__(self):
        super().__init__()
        self.at_step_30 = lambda: None
        self.steps = self.prompts = 0

    def dispatch(self, plan):
        self.steps += 1
        self.prompts += len(plan.admissions)
        if self.steps == 30:
            self.at_step_30()
        return super().dispatch(plan)


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def die():
    raise RuntimeError("the device is lost")


def lines(*lengths):
    records = [
        {"id": f"q{n}", "prompt": "Hi", "max_tokens": each} for n, each in enumerate(lengths)
    ]
    return "".join(json.dumps(record) + "\n" for record in records)


def answers(text):
    records = map(json.loads, text.splitlines())
    return [
        (each["line"], each["outputs"][0]["text"] if "outputs" in each else None)
        for each in records
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("reciter"))


@pytest.fixture
def generate(jaxllm, folder, tmp_path, monkeypatch):
    """Return a function that writes `text` to in.jsonl and runs `generate` on it."""
    monkeypatch.chdir(tmp_path)
    in_thread = Client.in_thread

    def run(text, *flags, at_step_30=None, **how):
        reciter = Scripted()
        reciter.at_step_30 = at_step_30 or reciter.at_step_30
        create = partial(in_thread, create_executor=lambda *_, **__: reciter)
        monkeypatch.setattr(Client, "in_thread", create)
        (tmp_path / "in.jsonl").write_text(text)
        common = [f"--model={folder}", "--load-format=dummy", "--raw", "--input=in.jsonl"]
        result = jaxllm("generate", *common, *flags, **how)
        result.prompts = reciter.prompts
        return result

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.mark.parametrize(("end", "status"), [(ctrl_c, 130), (die, 1)])
def test_finished_answers_are_printed_in_order_when_a_batch_is_cut_short(generate, end, status):
    result = generate(lines(*LENGTHS), "--json", at_step_30=end)
    assert result.status == status
    assert answers(result.out) == [(1, alphabet(20)), (3, "a"), (4, "ab"), (5, "abc"), (6, "abcd")]


def test_the_lines_that_paragraphs_leave_out_are_named(generate):
    result = generate(lines(ENDLESS, 1, ENDLESS, ENDLESS, 2), at_step_30=ctrl_c)
    assert (result.status, result.out) == (130, "a\n\nab\n")
    assert "left out: 1, 3-4." in result.err


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_signal_still_gives_its_exit_status(folder, tmp_path, number, status):
    (tmp_path / "in.jsonl").write_text(lines(*LENGTHS))
    command = ["generate", f"--model={folder}", "--json", "--input", tmp_path / "in.jsonl"]
    program = [sys.executable, "-m", __name__]
    with running(*command, program=program, stdout=PIPE, text=True) as process:
        first = process.stdout.readline()
        process.send_signal(number)
        assert [line for line, _ in answers(first + process.stdout.read())] == [1, 3, 4, 5, 6]
        assert process.wait(PATIENCE) == status


def test_each_answer_is_in_the_file_as_it_finishes_and_a_rerun_adds_the_rest(generate, out):
    result = generate(lines(*LENGTHS), "--output", out, at_step_30=ctrl_c)
    assert (result.status, result.out) == (130, "")
    first = out.read_text()
    assert [line for line, _ in answers(first)] == [3, 4, 5, 6, 1]

    # A line that has no answer may change, and new ones may follow.
    more = lines(20, 7, 1, 2, 3, 4, 8)
    result = generate(more, "--output", out, "--max-num-seqs=3")
    assert (result.status, result.prompts) == (0, 2)
    assert answers(out.read_text().removeprefix(first)) == [(2, alphabet(7)), (7, alphabet(8))]

    whole = out.read_text()
    result = generate(more, "--output", out)
    assert (result.status, result.prompts, out.read_text()) == (0, 0, whole)


def test_the_file_has_what_json_prints(generate, out):
    flags = ("--logprobs=0", "--n=2")
    printed = json.loads(generate(lines(3), "--json", *flags).out)
    generate(lines(3), "--output", out, *flags)
    written = json.loads(out.read_text())
    assert written.pop("request_hash") and written == printed


@pytest.mark.parametrize(
    ("cut", "runs"),
    [
        (lambda data: data[:-1], 0),
        (lambda data: data[:-30], 1),
        (lambda data: data[:-30] + "é".encode()[:1], 1),
        (lambda data: data[: data.index(b"\n") + 1] + bytes(50), 1),
        (lambda data: data[:40], 2),
        (lambda data: data[:4], 2),
        (lambda data: data.replace(b"\n", b"\r\n"), 0),
    ],
)
def test_a_last_line_that_a_kill_has_torn_is_run_again(generate, out, cut, runs):
    generate(lines(1, 2), "--output", out)
    out.write_bytes(cut(out.read_bytes()))
    result = generate(lines(1, 2, 3), "--output", out)
    assert (result.status, result.prompts) == (0, runs + 1)
    assert answers(out.read_text()) == [(1, "a"), (2, "ab"), (3, "abc")]


def test_a_failed_line_is_retried_and_its_error_record_removed(generate, out, tmp_path):
    out.symlink_to("real.jsonl")
    for _ in range(2):
        assert generate(lines(1, -5, 3), "--output", out).status == 1
        assert sorted(answers(out.read_text())) == [(1, "a"), (2, None), (3, "abc")]
    out.chmod(0o640)
    result = generate(lines(1, 2, 3), "--output", out)
    assert (result.status, result.prompts) == (0, 1)
    assert answers(out.read_text()) == [(1, "a"), (3, "abc"), (2, "ab")]
    assert out.is_symlink() and out.stat().st_mode & 0o777 == 0o640
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "real.jsonl"}


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        (lines(1, 2).replace("Hi", "Ho"), "--json"),
        (lines(1, 2).replace("q1", "q9"), "--json"),
        (lines(1, 3), "--json"),
        (lines(1), "--json"),
        ("\n" + lines(1, 2), "--json"),
        *((lines(1, 2), flag) for flag in ("--top-k=2", "--seed=0", "--no-raw", "--model=other")),
    ],
)
def test_the_answers_to_other_requests_are_refused_and_kept(generate, out, text, flag):
    generate(lines(1, 2, -1), "--output", out)
    out.write_bytes(before := out.read_bytes() + b'{"line":')
    result = generate(text, "--output", out, flag)
    assert (result.status, result.prompts, out.read_bytes()) == (1, 0, before)
    assert "another request" in result.errors[0]


def test_the_same_requests_are_known_however_they_arrive(generate, out, folder):
    generate(lines(1, 2), "--output", out)
    piped = lines(1.0, 2.0).replace("\n", "\r\n").encode("utf-16")
    flags = ("--input=-", f"--model={os.path.relpath(folder)}", "--dtype=auto", "--max-tokens=9")
    result = generate("", "--output", out, *flags, stdin=piped)
    assert (result.status, result.prompts) == (0, 0)


@pytest.mark.parametrize(
    "data",
    [b"my notes", b"a\nb\n", b'{"line":1}', b'{"line":1,"outputs":[]}\n', b'{"a": 1', bytes(9)],
)
def test_another_file_is_never_changed(generate, out, data):
    out.write_bytes(data)
    result = generate(lines(1), "--output", out)
    assert (result.status, out.read_bytes()) == (1, data)
    assert "not one that --output writes" in result.errors[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("in.jsonl", "is the input"),
        ("link", "is the input"),
        (".", "regular file"),
        ("-", "use --json"),
        ("absent/out.jsonl", "No such file"),
    ],
)
def test_a_name_that_cannot_take_answers_is_refused(generate, tmp_path, name, message):
    (tmp_path / "link").symlink_to("in.jsonl")
    result = generate(lines(1), "--output", name)
    assert (result.status, result.prompts) == (1, 0) and message in result.errors[0]
    assert (tmp_path / "in.jsonl").read_text() == lines(1)


def test_a_second_run_on_one_file_is_refused(generate, out):
    with out.open("a") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        result = generate(lines(1), "--output", out)
    assert result.status == 1 and "Another process" in result.errors[0]


def test_the_file_stays_locked_after_its_error_records_are_removed(generate, out):
    def try_to_lock():
        with out.open() as other, pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        ctrl_c()

    generate(lines(1, -1), "--output", out)
    assert generate(lines(1, ENDLESS), "--output", out, at_step_30=try_to_lock).status == 130


def test_a_full_disk_ends_the_run_and_leaves_whole_lines(generate, out, monkeypatch):
    def write_until_full(file, data):
        if file.write(data[: 400 - file.tell()]) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.cli.batch.output_file.write_whole", write_until_full)
        result = generate(lines(1, 2, ENDLESS), "--output", out)
    assert result.status == 1 and "No space left" in result.errors[0]
    assert answers(out.read_text()) == [(1, "a")]
    assert generate(lines(1, 2), "--output", out).prompts == 1


if __name__ == "__main__":
    Client.in_thread = partial(Client.in_thread, create_executor=Reciter)
    sys.exit(main([*sys.argv[1:], "--load-format=dummy"]))
