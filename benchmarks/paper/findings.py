"""Each finding prints its table and draws its panel. All are at K=3."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from benchmarks.paper.runs import Runs
from benchmarks.tables import print_table
from ssd_runtime.policy import Strategy
from ssd_tune.measure import Interval
from ssd_tune.search.passes.predict.geometric import fit_geometric
from ssd_tune.search.passes.predict.replay import Replayer

ADAPTIVE_24 = Strategy("ssd", 3, "adaptive", 24)
ADAPTIVE_8 = Strategy("ssd", 3, "adaptive", 8)
UNIFORM_12 = Strategy("ssd", 3, "uniform", 12)
REJECTION = replace(UNIFORM_12, acceptance="rejection", saguaro_top=3)


def replayer(runs: Runs, temperature: float) -> Replayer:
    """Returns a Replayer of the answers. It is exact for fixed fan-outs under `coupled`, in every mode."""
    strategy = ADAPTIVE_24 if temperature in (0, 1) else UNIFORM_12
    return Replayer(runs.trace(runs.decode(strategy, temperature)["answers"], temperature))


def hit_rates(runs: Runs, axes: Axes) -> None:
    cases = [(ADAPTIVE_24, 0.0), (ADAPTIVE_24, 1.0), (ADAPTIVE_8, 0.0), (UNIFORM_12, 0.0), (REJECTION, 1.0)]
    results = [
        (strategy.label, f"{temperature:g}", runs.decode(strategy, temperature))
        for strategy, temperature in cases
    ]
    rows = [
        (name, temperature, f"{run['hit_rate']:.1%}", run["lookups"], f"{run['tokens_per_round']:.2f}")
        for name, temperature, run in results
    ]
    print_table(["Setting", "Temperature", "Hits", "Lookups", "Tokens per round"], rows)
    labels = [
        f"{name.removeprefix('SSD K=3 ')}\ntemperature {temperature}" for name, temperature, _ in results
    ]
    axes.bar_label(axes.barh(labels, [100 * run["hit_rate"] for *_, run in results]), fmt="%.0f", padding=2)
    axes.set(title="Hits in the runtime", xlabel="hits (%)", xlim=(0, 105))
    axes.invert_yaxis()


def power_law(runs: Runs, axes: Axes) -> None:
    fan_outs, rows = np.array([1, 2, 3, 4, 6, 8, 12, 16]), []
    for temperature in (0.0, 1.0):
        replay = replayer(runs, temperature).replay
        misses = np.array([1 - replay(Strategy("ssd", 3, (int(each),) * 4)).hit_rate for each in fan_outs])
        slope = np.polyfit(np.log(fan_outs), np.log(misses), 1)[0]
        fit = np.corrcoef(np.log(fan_outs), np.log(misses))[0, 1] ** 2
        rows.append([f"{temperature:g}", *(f"{each:.1%}" for each in misses), f"{-slope:.2f}", f"{fit:.3f}"])
        axes.loglog(fan_outs, 100 * misses, "o-", label=f"temperature {temperature:g}, r = {-slope:.2f}")
    print_table(["Temperature", *(f"F={each}" for each in fan_outs), "r", "R²"], rows)
    axes.set(title="Misses against fan-out", xlabel="guesses at each position, F", ylabel="misses (%)")
    axes.set_xticks(fan_outs, map(str, fan_outs))
    axes.set_yticks([2, 5, 10, 20, 40], ["2", "5", "10", "20", "40"])
    axes.minorticks_off()
    axes.legend()


def hits_by_temperature(runs: Runs, axes: Axes) -> None:
    temperatures = [0.0, 0.5, 1.0]
    coupled = [replayer(runs, temperature).replay(UNIFORM_12).hit_rate for temperature in temperatures]
    rejection = [
        runs.decode(REJECTION if temperature else UNIFORM_12, temperature)["hit_rate"]
        for temperature in temperatures
    ]
    lines = {"coupled": coupled, "rejection": rejection}
    print_table(
        ["Uniform 12", *(f"Temperature {temperature:g}" for temperature in temperatures)],
        ([name, *(f"{hits:.1%}" for hits in line)] for name, line in lines.items()),
    )
    for name, line in lines.items():
        axes.plot(temperatures, [100 * hits for hits in line], "o-", label=name)
    axes.set(title="Hits against temperature (uniform 12)", xlabel="temperature", ylabel="hits (%)")
    axes.legend()


def geometric(runs: Runs, axes: Axes) -> None:
    budgets, rows = [4, 6, 8, 12, 16, 24, 32], []
    for temperature, style in ((0.0, "o-"), (1.0, "s--")):
        traced = replayer(runs, temperature)
        a, r = fit_geometric(traced.outputs)
        for name in ("uniform", "geometric"):
            strategy = Strategy("ssd", 3, name, geometric_a=a, geometric_r=r)
            hits = [traced.replay(replace(strategy, fan_out_budget=each)).hit_rate for each in budgets]
            fitted = f" (a={a}, r={r})" if name == "geometric" else ""
            rows.append([name + fitted, f"{temperature:g}", *(f"{each:.1%}" for each in hits)])
            axes.plot(
                budgets, [100 * each for each in hits], style, label=f"{name}, temperature {temperature:g}"
            )
    print_table(["Fan-out", "Temperature", *(f"B={each}" for each in budgets)], rows)
    axes.set(title="Geometric against uniform", xlabel="fan-out budget, B", ylabel="hits (%)")
    axes.legend()


def saguaro(runs: Runs, axes: Axes) -> None:
    results = {c: runs.decode(replace(REJECTION, saguaro_c=c), 1.0) for c in (1.0, 0.5, 0.2)}
    print_table(
        ["C", "Hits", "Tokens per round"],
        (
            [f"{c:g}", f"{run['hit_rate']:.1%}", f"{run['tokens_per_round']:.2f}"]
            for c, run in results.items()
        ),
    )
    points = {c: (run["tokens_per_round"], 100 * run["hit_rate"]) for c, run in results.items()}
    axes.plot(*zip(*points.values(), strict=True), "o-")
    for c, point in points.items():
        axes.annotate(f"C = {c:g}", point, xytext=(5, 5), textcoords="offset points")
    axes.set(title="Saguaro sampling at temperature 1", xlabel="tokens per round", ylabel="hits (%)")
    axes.margins(0.15)


def fallback(runs: Runs, axes: Axes) -> None:
    results = {batch: runs.fallbacks(ADAPTIVE_8, batch) for batch in (1, 2, 4, 8)}
    speedups = {batch: Interval(run["value"], run["low"], run["high"]) for batch, run in results.items()}
    print_table(
        ["Batch", "`draft`, tok/s", "`ngram`, tok/s", "`ngram` over `draft`"],
        (
            [str(batch), f"{run['draft']:.1f}", f"{run['ngram']:.1f}", speedups[batch].text(2, "×")]
            for batch, run in results.items()
        ),
    )
    axes.semilogx(list(results), [run["value"] for run in results.values()], "o-", base=2)
    axes.vlines(list(results), *([run[end] for run in results.values()] for end in ("low", "high")))
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xticks(list(results), map(str, results))
    axes.set(title="The ngram fallback over draft", xlabel="batch size", ylabel="ratio, with 95% interval")


PLOTS = {"hits": [hit_rates, power_law, hits_by_temperature, geometric, saguaro], "fallback": [fallback]}
