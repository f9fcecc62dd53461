# Stands in for transformers when pyright checks the examples. Reading the real package would make
# up most of pyright's time.
from typing import Any

def __getattr__(name: str) -> Any: ...
