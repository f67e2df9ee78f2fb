from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest

from ortcore.contract.options import ProviderOptions, options_as_strings, parse_options
from ortcore.errors import InvalidArgument


@dataclass(frozen=True, kw_only=True)
class Options(ProviderOptions):
    flag: bool = False
    count: int = 0
    mode: Literal["FAST", "SLOW"] = "FAST"
    folder: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self):
        if self.count < 0:
            raise ValueError("count must not be negative")


def test_strings_and_native_values_mean_the_same():
    native = {"flag": True, "count": 3, "mode": "SLOW", "folder": Path("a"), "extra": {"k": 1}}
    text = {"flag": "True", "count": "3", "mode": "slow", "folder": "a", "extra": '{"k": 1}'}
    expected = Options(flag=True, count=3, mode="SLOW", folder="a", extra={"k": 1})
    for given in (native, text, options_as_strings(expected)):
        assert parse_options(Options, given, "P") == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mdoe": 1}, "no option 'mdoe'.*count, exclude_nodes, exclude_ops, extra, flag"),
        ({"mode": "WARP"}, "one of FAST, SLOW"),
        ({"flag": "maybe"}, "True, False"),
        ({"count": 1.5}, "an integer"),
        ({"count": -1}, "must not be negative"),
        ({"extra": "{"}, "JSON object"),
        ({"exclude_ops": [1]}, "list of names"),
    ],
)
def test_a_bad_option_says_what_is_valid(given, message):
    with pytest.raises(InvalidArgument, match=message):
        parse_options(Options, given, "P")
