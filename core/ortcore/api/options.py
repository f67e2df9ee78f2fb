"""SessionOptions."""

from ortcore.engine import Settings


class SessionOptions:
    def __init__(self) -> None:
        self.intra_op_num_threads = 0
        self._config: dict[str, str] = {}
        self._dimensions: dict[str, int] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._config:
            raise RuntimeError(f"SessionOptions does not have configuration with key: {key}")
        return self._config[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dimensions[name] = size

    def _settings(self) -> Settings:
        return Settings(
            dict(self._config), self.intra_op_num_threads, dimensions=dict(self._dimensions)
        )
