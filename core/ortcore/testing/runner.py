"""Running node cases, in a process of their own so that a crash is only a result."""

import functools
import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

from ortcore.testing.cases import NodeCase, node_cases
from ortcore.testing.compare import mismatch
from ortcore.testing.models import run_model
from ortcore.testing.refusals import fallbacks_checked, is_refusal, one_line

_SECONDS_PER_CASE = 120


class Outcome(NamedTuple):
    """A case that raises is "declined" if a strict session refused it, else an "error".

    A bug that a provider wraps as a refusal is an "error", even if the next provider then passes.
    """

    name: str
    status: Literal["passed", "declined", "wrong", "error", "crashed"]
    detail: str = ""


def run_case(
    case: NodeCase, providers: Sequence[Any], *, strict: bool = False, tolerance: float = 0.0
) -> Outcome:
    """`tolerance` raises the case's own relative and absolute tolerances to at least that."""
    try:
        with fallbacks_checked():
            actual = run_model(case.model, case.feed, providers, strict=strict)
    except Exception as error:
        return Outcome(case.name, "declined" if is_refusal(error) else "error", one_line(error))
    fault = mismatch(actual, case.expected, max(case.rtol, tolerance), max(case.atol, tolerance))
    return Outcome(case.name, "wrong", fault) if fault else Outcome(case.name, "passed")


def run_cases(
    providers: Sequence[Any],
    cases: Iterable[NodeCase] | None = None,
    *,
    strict: bool = False,
    tolerance: float = 0.0,
    setup: Callable[[], object] | None = None,
) -> list[Outcome]:
    """Run `cases`, by default all. Each worker first calls `setup`, which must pickle."""
    run = functools.partial(run_case, providers=providers, strict=strict, tolerance=tolerance)
    pending = list(node_cases() if cases is None else cases)[::-1]
    outcomes: list[Outcome] = []
    while pending:
        spawn = multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        worker = spawn.Process(target=_serve, args=(theirs, run, setup))
        worker.start()
        theirs.close()
        try:
            ours.recv()
            while pending:
                case = pending.pop()
                try:
                    ours.send(case)
                    if not ours.poll(_SECONDS_PER_CASE):
                        raise TimeoutError
                    outcomes.append(ours.recv())
                except (EOFError, OSError):
                    worker.join(5)
                    how = "hung" if worker.is_alive() else f"exit code {worker.exitcode}"
                    outcomes.append(Outcome(case.name, "crashed", how))
                    break
        finally:
            ours.close()
            worker.join(5)
            worker.kill()
            worker.join()
    return outcomes


def print_outcomes(outcomes: Sequence[Outcome], *, declined: bool = False, width: int = 300) -> int:
    """List the faults, and if asked the `declined` cases, then the counts. Gives an exit status."""
    faults = [o for o in outcomes if o.status not in ("passed", "declined")]
    for outcome in faults + [o for o in outcomes if o.status == "declined" and declined]:
        print(f"{outcome.status:8} {outcome.name}: {outcome.detail[:width]}")
    counts = Counter(outcome.status for outcome in outcomes)
    print(f"{len(outcomes)} cases:", ", ".join(f"{n} {status}" for status, n in counts.items()))
    return int(bool(faults))


def _serve(
    connection: Connection, run: Callable[[NodeCase], Outcome], setup: Callable[[], object] | None
) -> None:
    if setup:
        setup()
    connection.send("ready")
    while True:
        try:
            case = connection.recv()
        except EOFError:
            return
        connection.send(run(case))
