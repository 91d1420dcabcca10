"""Runs studies side by side, saves them, and sets the sources' claims beside the results."""

import threading
import time
from pathlib import Path

import pandas
from rich.console import Console
from rich.table import Table

from .._base.host import cores
from .._base.progress import progress_bar
from .._io.result_tables import write_csv
from .._jobs.devices import in_parallel
from .._studies import STUDIES, load
from .._studies.study import Claim


def run_studies(names: list[str], out: Path) -> None:
    console, drawing, began = (
        Console(stderr=True, highlight=False),
        threading.Lock(),
        time.monotonic(),
    )
    studies, claims = {name: load(name) for name in names}, {}
    # The studies of one module share compiled programs, so they share a thread.
    families = {}
    for name in reversed(STUDIES):
        if name in names:
            families.setdefault(STUDIES[name][0], []).insert(0, name)

    def work(family: list[str], cancelled: threading.Event) -> None:
        for name in family:
            if cancelled.is_set():
                return
            study = studies[name]()
            with drawing:
                study.save(out / name)
                claims[name] = study.claims
                seconds = time.monotonic() - began
                console.print(
                    f"[{len(claims)}/{len(names)}] {seconds:3.0f} s  {out / name}.png",
                    markup=False,
                    soft_wrap=True,
                )
            tick(1)

    console.print(f"Computing {', '.join(names)}. Most of the time is compilation.")
    with progress_bar("studies", len(names), None) as tick:
        tick(0)
        in_parallel(work, families.values(), cores())
    _report([(name, *claim) for name in names for claim in claims[name]], out / "claims.csv")


def _report(rows: list[tuple[str, ...]], path: Path) -> None:
    """Prints the claims and saves them."""
    columns = ["study", *Claim._fields]
    if not rows:
        return
    table = Table(*columns, show_lines=True)
    for row in rows:
        table.add_row(*row)
    Console().print(table)
    write_csv(pandas.DataFrame(rows, columns=columns), path)
