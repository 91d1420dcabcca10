"""Times every verb for every built-in learner, optimiser and world, and lists the worst gaps.

Each case has a new process and an empty cache. From Python, "first" is the first call with the
imports, and "later" the best further call in that process. From the command line they are two whole
runs of one experiment. A gap is a case's time over that of the base model, for the same verb, size
and interface. All 1,600 cases take hours, so choose among them.
"""

import argparse
import contextlib
import itertools
import json
import pkgutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from first_call import environment
from report import pin, report
from rich.console import Console
from rich.table import Table as RichTable
from survey_cases import ADAM, BASE, SIZES, TANH, Table, models, stream, verbs

INTERFACES = "python", "command"
TIMES = "first (s)", "later (s)"
# Later calls are repeated this often, unless they have together taken this many seconds.
REPEATS, ENOUGH_SECONDS = 5, 2
WORST = 20  # gaps that are listed
LONGEST_REASON = 120  # characters of a message


class Case(NamedTuple):
    size: str
    verb: str
    interface: str
    part: str

    @property
    def function(self) -> str:
        return self.verb.partition("-")[0]

    def tables(self) -> tuple[Table, Table]:
        """The model, and the verb's arguments."""
        model = models(SIZES[self.size])[self.part]
        return model, verbs(SIZES[self.size], model)[self.verb]


def to_python(value: Any) -> Any:
    """The object for which a value of a table stands."""
    import jaxdrift as jd

    if isinstance(value, list):
        return list(map(to_python, value))
    if not isinstance(value, dict):
        if value == ADAM:
            return jd.Optax(pkgutil.resolve_name(ADAM))
        return pkgutil.resolve_name(value) if value == TANH else value
    fields = {key: to_python(x) for key, x in value.items()}
    if "schedule" in fields:
        return getattr(jd.schedules, fields.pop("schedule"))(**fields)
    return getattr(jd, fields.pop("kind"))(**fields) if "kind" in fields else fields


def to_toml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(to_toml, value))}]"
    if not isinstance(value, dict):
        return json.dumps(value)
    # In a file, the key alone tells these kinds.
    is_implied = value.get("kind") in ("State", "Switch")
    kept = {key: x for key, x in value.items() if not (is_implied and key == "kind")}
    return "{" + ", ".join(f"{key} = {to_toml(x)}" for key, x in kept.items()) + "}"


def call_in_this_process(case: Case) -> None:
    """Prints a line of JSON after each call, so that a time limit loses only the last."""
    model_table, table = case.tables()
    data = stream(SIZES[case.size], model_table) if case.verb == "replay" else ()
    began = time.perf_counter()
    import jax

    import jaxdrift as jd

    def call() -> str:
        model, arguments = to_python(model_table), {} if data else to_python(table)
        if case.verb == "sweep":
            arguments |= {"fn": getattr(jd, arguments["fn"])}
            result = jd.sweep(model=model, **arguments)
        else:
            result = getattr(jd, case.function)(model, *data, **arguments)
        jax.block_until_ready(result)
        return "ok"

    later = []
    for count in range(1 + REPEATS):
        try:
            outcome = call()
        except jd.SolveError as error:
            outcome = f"no answer: {error.status}"
        except (ValueError, TypeError) as error:
            print(json.dumps({"outcome": f"refused: {error}"}))
            return
        seconds = time.perf_counter() - began
        if count:
            later.append(seconds)
        times = {TIMES[1]: min(later)} if later else {TIMES[0]: seconds}
        print(json.dumps({"outcome": outcome, **times}), flush=True)
        if sum(later) > ENOUGH_SECONDS:
            return
        began = time.perf_counter()


def run(arguments: list[str], folder: Path, limit: float) -> tuple[int | None, str, str]:
    """Python's exit status, or None after the time limit; its output; and its last complaint."""
    variables = environment(folder / "cache") | {"PYTHONSAFEPATH": ""}
    try:
        ended = subprocess.run(
            [sys.executable, *arguments],
            env=variables,
            cwd=folder,
            capture_output=True,
            timeout=limit,
        )
        status, output, errors = ended.returncode, ended.stdout, ended.stderr
    except subprocess.TimeoutExpired as expired:
        status, output, errors = None, expired.stdout or b"", b""
    return status, output.decode(), errors.decode().strip().rpartition("\n")[2]


def time_from_python(case: Case, folder: Path, limit: float) -> dict[str, Any]:
    status, output, complaint = run([str(Path(__file__).resolve()), "--case", *case], folder, limit)
    found = {key: x for line in output.splitlines() for key, x in json.loads(line).items()}
    if status is None and TIMES[1] not in found:
        found["outcome"] = "out of time"
    elif status:
        found["outcome"] = f"crashed: {complaint}"
    return found


def time_from_command_line(case: Case, folder: Path, limit: float) -> dict[str, Any]:
    model, table = case.tables()
    if any(value in (TANH, ADAM) for value in model.values()):
        return {"outcome": "refused: a function needs Python"}
    text = f"model = {to_toml(model)}\n{case.function} = {to_toml(table)}\n"
    (folder / "case.toml").write_text(text)
    if case.verb == "replay":
        X, y = stream(SIZES[case.size], model)
        header = ",".join([*(f"x{i}" for i in range(X.shape[1])), "y"])
        rows = np.column_stack([X, y])
        np.savetxt(folder / "stream.csv", rows, "%g", ",", header=header, comments="")
    found = {}
    for column in TIMES:
        began = time.perf_counter()
        status, _, complaint = run(["-m", "jaxdrift", "run", "case.toml"], folder, limit)
        if status is None:
            return found | {"outcome": "out of time"}
        # Python also exits with 1 after a traceback, whose last line is not one of ours.
        if status and not complaint.startswith("jaxdrift: "):
            return found | {"outcome": f"crashed: {complaint}"}
        reason = complaint.removeprefix("jaxdrift: ")
        if status == 2:
            return {"outcome": f"refused: {reason}"}
        outcome = f"no answer: {reason}" if status else "ok"
        found |= {"outcome": outcome, column: time.perf_counter() - began}
    return found


def time_case(case: Case, limit: float) -> dict[str, Any]:
    measure = time_from_python if case.interface == "python" else time_from_command_line
    with tempfile.TemporaryDirectory() as folder:
        found = measure(case, Path(folder), limit)
    return case._asdict() | found | {"outcome": found["outcome"][:LONGEST_REASON]}


class Gap(NamedTuple):
    ratio: float
    is_lower_bound: bool  # since the case ran out of time
    case: Case
    column: str


def gaps(rows: list[dict[str, Any]], limit: float) -> list[Gap]:
    """Each time over that of the base model. Those beyond the time limit come first."""
    by_case, found = {Case(*map(row.get, Case._fields)): row for row in rows}, []
    for case, row in by_case.items():
        base = by_case[case._replace(part=BASE)]
        for column in TIMES:
            if column in row:
                if column in base and case.part != BASE:
                    found.append(Gap(row[column] / base[column], False, case, column))
            elif row["outcome"] == "out of time":
                # In Python the first call has used up a part of the limit.
                left = limit - (row.get(TIMES[0], 0) if case.interface == "python" else 0)
                found.append(Gap(left / base.get(column, np.nan), True, case, column))
                break
    return sorted(found, key=lambda gap: (gap.is_lower_bound, np.nan_to_num(gap.ratio)))[::-1]


def print_worst(found: list[Gap]) -> None:
    table = RichTable("times the base model's", "call", *Case._fields, title="The worst gaps")
    for ratio, is_lower_bound, case, column in found[:WORST]:
        text = f"{'over ' if is_lower_bound else ''}{ratio:,.1f}"
        table.add_row("out of time" if np.isnan(ratio) else text, column.split()[0], *case)
    Console(width=130).print(table)


def parse_arguments() -> argparse.Namespace:
    small = models(SIZES["small"])
    parser = argparse.ArgumentParser(description=__doc__)
    for name, allowed in {
        "verbs": verbs(SIZES["small"], small[BASE]),
        "parts": small,
        "sizes": SIZES,
        "interfaces": INTERFACES,
    }.items():
        choices = {"choices": allowed, "default": list(allowed), "metavar": "NAME"}
        parser.add_argument(f"--{name}", nargs="+", help=f"of {', '.join(allowed)}", **choices)
    parser.add_argument("--limit", type=float, default=120, help="seconds for one process")
    parser.add_argument("--cores", type=int, default=1, help="how many cores to use (default 1)")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--case", nargs=len(Case._fields), help=argparse.SUPPRESS)
    return parser.parse_args()


def survey(args: argparse.Namespace) -> None:
    pin(args.cores)
    parts, rows = dict.fromkeys([BASE, *args.parts]), []
    cases = list(itertools.product(args.sizes, args.verbs, args.interfaces, parts))
    with contextlib.suppress(KeyboardInterrupt):  # the cases so far are still reported
        for case in itertools.starmap(Case, cases):
            rows.append(row := time_case(case, args.limit))
            times = (f"{row[column]:.3g} s" for column in TIMES if column in row)
            print(f"[{len(rows)}/{len(cases)}]", *case, *times, row["outcome"], flush=True)
            args.out.write_text(json.dumps({"rows": rows}, indent=1))
    report(rows, args)
    print_worst(gaps(rows, args.limit))


if __name__ == "__main__":
    args = parse_arguments()
    if args.case:
        call_in_this_process(Case(*args.case))
    else:
        survey(args)
