"""The base of every group of options that a config file or a flag can set."""

from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Settings(BaseModel):
    """Values arrive as text and each field's type reads them. A field's docstring is its `--help`."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )


def _read_exponent(value: Any) -> Any:
    try:
        number = Decimal(value) if isinstance(value, str) else None
        return int(number) if number is not None and abs(number) < 2**63 and number % 1 == 0 else value
    except (InvalidOperation, ArithmeticError):
        return value


Whole = Annotated[int, Field(ge=0), BeforeValidator(_read_exponent)]
"""A whole number from 0, which may be written as `1e4`."""

Count = Annotated[int, Field(ge=1), BeforeValidator(_read_exponent)]
"""A whole number from 1, which may be written as `1e4`."""
