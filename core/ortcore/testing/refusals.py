"""Telling a provider's refusal from a bug that it wrapped as one."""

import contextlib
import warnings
from collections.abc import Iterator

from ortcore.contract.errors import Fail, FallbackWarning, RuntimeException, bug_behind
from ortcore.planning.settings import STRICT_ENTRY


def is_refusal(error: BaseException) -> bool:
    """Whether a strict session raised `error` because its providers passed work on by choice."""
    return isinstance(error, Fail) and STRICT_ENTRY in str(error) and bug_behind(error) is None


def one_line(error: BaseException) -> str:
    """The error's type and message, after those of any bug behind it."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    bug = bug_behind(error)
    return text if bug is None or bug is error else f"{one_line(bug)}, behind {text}"


@contextlib.contextmanager
def fallbacks_checked() -> Iterator[None]:
    """Shows no warning, and raises RuntimeException at the end if a bug caused a fallback."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    for warning in (each.message for each in seen):
        if isinstance(warning, FallbackWarning) and (bug := warning.__cause__):
            raise RuntimeException(f"A fallback hid {one_line(bug)}. {warning}") from bug
