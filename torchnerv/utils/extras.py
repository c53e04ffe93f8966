"""Libraries that only some formats need."""

import importlib
from typing import Any

from torchnerv.errors import UserError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this needs {module}: pip install 'torchnerv[{extra}]'") from error
