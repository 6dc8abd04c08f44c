"""Console output of evaluations, and progress bars on a terminal and in a notebook."""

import errno
import io
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
from rich.console import Console

from grpo.run.display import Display, format_metric_change
from grpo.run.streams import guard_streams, output_closed
from grpo.run.unseen_metrics import select_unseen_metrics

STEP_METRICS = {"step_time": 1.0, "loss": 0.0, "reward": 0.5, "completions/mean_length": 3}
RESULT = {"n": 8, "cut_off": 0.25, "reward": 1.5, "rewards/solved/mean": 2.0, "rewards/length/mean": -0.5}
UNSEEN = {"unseen_n": 3, "unseen": {"n": 3, "reward": -1.0, "rewards/solved/mean": 0.0}}


@pytest.fixture
def notebook(monkeypatch):
    """A fake Jupyter kernel. `outputs` has the current content of each display handle."""
    shell = SimpleNamespace(kernel=object(), execution_count=1, outputs=[])

    def display(content, raw, display_id):
        shell.outputs.append(output := dict(content))
        return SimpleNamespace(update=lambda content, raw: output.update(content))

    ipython = SimpleNamespace(get_ipython=lambda: shell, display=SimpleNamespace(display=display))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    return shell


def show_steps(display, steps):
    """Show each step between `start` and `stop`, as a loop over `Trainer.step` does."""
    for step in steps:
        display.start()
        display.start()
        display.show_step(step, STEP_METRICS)
        display.stop()
        display.stop()


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (RESULT, "reward 1.500 of 8  (solved 2.000, length -0.500)  truncated 25%"),
        (RESULT | UNSEEN, "reward -1.000 of 3  truncated 25%"),
        ({"n": 8, "accuracy": 0.5, "reward": None}, "accuracy 50.0% of 8  reward n/a"),
        (
            {"n": 8, "reward": 1, "sets": {"a": {"accuracy": 0.5, "reward": 0}, "b": {"reward": 2}}},
            "reward 1.000 of 8  a 50.0%  b reward 2.000",
        ),
    ],
)
def test_evaluation_line_shows_rewards(capsys, result, expected):
    Display(0, quiet=False).show_evaluation(3, result)
    assert capsys.readouterr().out == f"eval at step 3  {expected}\n"


@pytest.mark.parametrize(
    ("metric", "fields", "expected"),
    [
        ("reward", {}, "Held-out reward: 1.500 before, 1.500 after"),
        ("rewards/length/mean", {}, "Held-out reward length: -0.500 before, -0.500 after"),
        ("reward", UNSEEN, "Held-out reward, on the 3 problems that are not in the training data: -1.000 before"),
        ("reward", {"unseen_n": 0}, "Reward on problems that are all in the training data: 1.500 before"),
        ("reward", {"reward": float("nan")}, "Held-out reward: n/a before"),
    ],
)
def test_metric_change_line_shows_rewards(metric, fields, expected):
    assert format_metric_change(metric, RESULT | fields, RESULT | fields).startswith(expected)


def test_scores_of_seen_problems_are_never_reported_as_unseen():
    (result,) = select_unseen_metrics([RESULT | UNSEEN | {"accuracy": 1.0, "rewards/margins": 0.1}])
    assert not {"accuracy", "rewards/length/mean"} & result.keys()
    assert (result["evaluated_n"], result["n"], result["reward"], result["rewards/margins"]) == (8, 3, -1, 0.1)


def test_notebook_shows_one_bar_per_cell(notebook, capsys):
    display = Display(4, quiet=False)
    show_steps(display, [1, 2, 3])
    notebook.execution_count += 1
    display.start("Resuming")
    with display.track_task("<b>evaluating", 2):
        assert "&lt;b&gt;evaluating 0/2" in notebook.outputs[-1]["text/html"]
    show_steps(display, [4])
    assert [output["text/plain"][:26] for output in notebook.outputs] == [
        f"training {step}/4  reward 0.500" for step in (3, 4)
    ]
    assert "evaluating" not in str(notebook.outputs) and capsys.readouterr().out == "Resuming\n"


def test_quiet_display_shows_nothing_in_a_notebook(notebook, capsys):
    show_steps(Display(1, quiet=True), [1])
    assert not notebook.outputs and not capsys.readouterr().out


def test_terminal_keeps_only_the_final_bar(monkeypatch):
    console = Console(file=io.StringIO(), force_terminal=True, no_color=True, _environ={"TERM": "xterm"})
    monkeypatch.setattr("grpo.run.display.get_console", lambda: console)
    display, stdout = Display(3, quiet=False), sys.stdout
    show_steps(display, [1, 2, 3])
    display.start()
    display.stop()
    output, cursor_up = console.file.getvalue(), "\x1b[1A"
    assert "3/3" in output and output.count("\n") - output.count(cursor_up) == 1 and sys.stdout is stdout


def test_closed_stream_without_a_descriptor_does_not_raise():
    class ClosedStream(io.StringIO):
        def write(self, text):
            raise OSError(errno.EPIPE, "Broken pipe")

    with redirect_stdout(ClosedStream()), guard_streams():
        print("discarded")
        assert output_closed.is_set()
