"""A server's settings. Each comes from its flag, else from its `TAPEWIRE_*` variable."""

from __future__ import annotations

import os
from pathlib import Path

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TAPEWIRE_", env_ignore_empty=True, hide_input_in_errors=True
    )

    host: str = "127.0.0.1"
    port: int = Field(default=8470, ge=0, le=65535)
    data_dir: Path | None = None
    devices: str = ""
    gpu_memory: float = Field(default=0.9, gt=0, le=1)
    token: SecretStr | None = None  # it has no flag, as other users can read a command line

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not all("!" <= x <= "~" for x in token.get_secret_value()):
            raise ValueError("a token is printable ASCII without spaces")
        return token

    @property
    def device_names(self) -> list[str]:
        return [name.strip() for name in self.devices.split(",") if name.strip()]

    @property
    def kernel_cache(self) -> Path:
        user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return (self.data_dir or Path(user_cache, "tapewire")).absolute() / "kernels"
