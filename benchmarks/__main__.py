"""Run the benchmarks, all or those named, and fail if a figure is over its limit."""

import pkgutil
import sys
from importlib import import_module

import benchmarks
from benchmarks.measure import Skipped


def main(wanted: list[str]) -> int:
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if not module.name.startswith("_")]
    runnable = {name: module for name in names if callable(getattr(module := _load(name), "measure", None))}
    if unknown := set(wanted) - runnable.keys():
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(runnable)}.")
    over = 0
    for name in wanted or runnable:
        print(name, flush=True)
        try:
            measurements = runnable[name].measure()
        except Skipped as reason:
            print(f"  skipped: {reason}")
            continue
        for figure in measurements:
            over += figure.value > figure.limit
            verdict = "OVER" if figure.value > figure.limit else "ok"
            print(f"  {verdict:4} {figure.name}: {figure.value:.3g} {figure.unit} (limit {figure.limit:.3g})", end="")
            print(f"; {figure.detail}" if figure.detail else "", flush=True)
    return int(over > 0)


def _load(name: str) -> object:
    return import_module(f"benchmarks.{name}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
