"""Where arrays live, and how a per-device function is launched."""

from typing import Literal

LayoutName = Literal["data", "pmap", "towers", "hybrid"]
