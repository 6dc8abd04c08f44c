"""User-configurable rules for answer equivalence."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal


@dataclass(frozen=True)
class Rules:
    """Tolerances and options of the answer checker. docs/checker.md describes each field."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    rounding: int | None = 3  # minimum significant digits of a rounded decimal; None disables rounding
    rel_tol: float = 0.0
    abs_tol: float = 0.0
    modulus: int | None = None  # integers are compared modulo this value
    percent: Literal["either", "fraction"] = "either"  # 25% always matches 0.25; with "either" it also matches 25
    units: Literal["convert", "require", "ignore"] = "convert"  # "convert" allows one side to omit its unit
    ordered: bool = False  # require the gold's order in a list without brackets, even if the problem does not
    worked_out: bool = True  # reject unevaluated answers such as 23 + 45 for 68, which can be copied from the problem
    exact: bool = True  # enable the exact text match; disable it only to measure the other levels

    def __post_init__(self) -> None:
        if self.percent not in ("either", "fraction"):
            raise ValueError(f"percent={self.percent!r} must be 'either' or 'fraction'")
        if self.units not in ("convert", "require", "ignore"):
            raise ValueError(f"units={self.units!r} must be 'convert', 'require' or 'ignore'")
        for name, tolerance in (("rel_tol", self.rel_tol), ("abs_tol", self.abs_tol)):
            if not 0 <= tolerance < math.inf:
                raise ValueError(f"{name}={tolerance} must be finite and at least 0")
        for name, value in (("rounding", self.rounding), ("modulus", self.modulus)):
            if value is not None and value < 1:
                raise ValueError(f"{name}={value} must be at least 1, or null to disable it")
