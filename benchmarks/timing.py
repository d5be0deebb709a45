"""Time lowdim and its peers in alternation, and score their results."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.peer_worker import PeerMethod, call_in_worker

Row = dict[str, str]
Method = Callable[[Any], Any]
Scorer = Callable[[Any], dict[str, float]]

RUN_COUNT = 3  # The minimum for which the median rejects one outlier.
WARMUP_ROW_COUNT = 5000  # Fewer warm up faster, but may skip compiling the large-data path.
_COOLDOWN_SECONDS = 0.3  # Lets the previous method's threads stop spinning.
_MIN_TOTAL_SECONDS = 0.15  # Enough repeats of a short call for a stable median.


def time_call(method: Method, X: Any) -> tuple[float, Any]:
    """Return the seconds that a method takes, and its result. A peer is timed in the worker."""
    if isinstance(method, PeerMethod):
        return call_in_worker(time_call, method.function, X)
    time.sleep(_COOLDOWN_SECONDS)
    start = time.perf_counter()
    result = method(X)
    return time.perf_counter() - start, result


def time_repeated(prepare_call: Callable[[], Callable[[], Any]] | PeerMethod) -> float:
    """Return the median seconds of the call that `prepare_call` returns, once it is compiled.

    The call is repeated for `_MIN_TOTAL_SECONDS`, and at least 3 times unless that exceeds 1 s.
    """
    from numba.core import event

    if isinstance(prepare_call, PeerMethod):
        return call_in_worker(time_repeated, prepare_call.function)
    call, times = prepare_call(), []
    while sum(times) < _MIN_TOTAL_SECONDS or (len(times) < 3 and sum(times) < 1):
        with event.install_recorder("numba:compiler_lock") as compilations:
            start = time.perf_counter()
            call()
            seconds = time.perf_counter() - start
        times += [] if compilations.buffer else [seconds]
    return statistics.median(times)


def format_number(value: float) -> str:
    """Format a number with three significant digits, or as an integer from 100 up."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _format_mean_score(values: list[float]) -> str:
    mean = statistics.mean(values)
    return f"{mean:.4f}" if 0.998 < mean < 1 else f"{mean:.3f}"


def compare_methods(
    workload: str,
    X: Any,
    lowdim_method: Method,
    peers: dict[str, Method],
    compute_scores: Scorer,
    run_count: int = RUN_COUNT,
    warmup_row_count: int = WARMUP_ROW_COUNT,
    report_all_peers: bool = False,
) -> Iterator[Row]:
    """Yield a table row with the median time and mean scores of lowdim, then of the fastest peer.

    Each method first runs untimed on `warmup_row_count` rows. One run of each peer determines the
    fastest. With `report_all_peers`, the other peers get a row for that run.
    """
    for method in (lowdim_method, *peers.values()):
        method(X[:warmup_row_count].copy())
    trials = {name: time_call(method, X.copy()) for name, method in peers.items()}
    fastest_peer = min(trials, key=lambda name: trials[name][0])
    results = {"lowdim": [time_call(lowdim_method, X)], fastest_peer: [trials[fastest_peer]]}
    if report_all_peers:
        results |= {name: [trial] for name, trial in trials.items()}
    for _ in range(run_count - 1):
        results[fastest_peer].append(time_call(peers[fastest_peer], X.copy()))
        results["lowdim"].append(time_call(lowdim_method, X))
    seconds = {
        name: statistics.median(elapsed for elapsed, _ in runs) for name, runs in results.items()
    }
    for name, runs in results.items():
        scores = [compute_scores(result) for _, result in runs]
        is_lowdim = name == "lowdim"
        yield {
            "Work": workload if is_lowdim else "",
            "Method": name,
            "Seconds": format_number(seconds[name]),
            "Ratio": f"**{seconds[fastest_peer] / seconds[name]:.1f}x**" if is_lowdim else "",
            **{key: _format_mean_score([s[key] for s in scores]) for key in scores[0]},
        }
