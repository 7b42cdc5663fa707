"""What log_metrics and should_stop cost a rank, and what a million points cost their readers."""

import time

from measure import in_turn, show

from launchlib import Launcher, log_metrics, should_stop
from launchlib.display.curves import Curves

POINTS = 1_000_000


def cpu_seconds(action):
    began = time.process_time()
    action()
    return time.process_time() - began


def costs(calls=20_000):
    import torch

    tensor = torch.tensor(0.5, requires_grad=True) * 2
    work = {
        "log_metrics(step=, loss=), plain numbers": lambda step: log_metrics(step=step, loss=1 / (step + 1)),
        "the same with a tensor": lambda step: log_metrics(step=step, loss=tensor),
        "should_stop()": lambda step: should_stop(),
    }
    return {label: cpu_seconds(lambda f=f: [*map(f, range(calls))]) / calls for label, f in work.items()}


def flood():
    for step in range(POINTS):
        log_metrics(step=step, loss=1 / (step + 1))
    return time.process_time()


def metrics(repeats):
    launcher = Launcher("localhost:1", via="direct", backend=None, echo=False, warm=False)
    runs = [launcher.call(costs)[0] for _ in range(repeats)]
    show("One call in a rank: CPU time", {label: [run[label] for run in runs] for label in runs[0]}, "us")

    def one_flood():
        began, results, points, curves = time.perf_counter(), [], [], Curves()
        figures = {"the caller, with echo=False": cpu_seconds(lambda: results.append(launcher.run(flood)))}
        figures["the rank"] = results[0].values[0]
        figures["the whole job, by the clock"] = time.perf_counter() - began
        figures["Result.metrics"] = cpu_seconds(lambda: points.extend(results[0].metrics))
        figures["taking them into the view"] = cpu_seconds(lambda: [*map(curves.take, points)])
        print(f"{len(points):,} of {POINTS:,} points were kept")
        return figures, curves

    runs, views = zip(*(one_flood() for _ in range(repeats)), strict=True)
    show("A flood: CPU time", {label: [run[label] for run in runs] for label in runs[0]})
    plot = views[0].html
    redraw = in_turn({f"{len(plot()):,} characters": lambda: cpu_seconds(plot)}, repeats)
    show("Drawing its plot: CPU time", redraw, "ms")
