"""Reading a model's config, and completing it from `auto_complete_config`."""

from typing import Any


class ModelConfig:
    """The argument of a model's `auto_complete_config`. It may add to config.pbtxt, and never contradict it."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if self._config["max_batch_size"] > max_batch_size:
            raise ValueError(
                f"The config's max_batch_size is {self._config['max_batch_size']}, over the model's {max_batch_size}."
            )
        self._config["max_batch_size"] = self._config["max_batch_size"] or max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, bool]) -> None:
        if self._config.setdefault("model_transaction_policy", transaction_policy_dict) != transaction_policy_dict:
            raise ValueError("The config has another model_transaction_policy than the model.")

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output)

    def _add(self, side: str, tensor: dict[str, Any]) -> None:
        missing = {"name", "data_type", "dims"} - set(tensor)
        if missing:
            raise ValueError(f"An {side} needs {', '.join(sorted(missing))}.")
        given = next((entry for entry in self._config[side] if entry["name"] == tensor["name"]), None)
        if given is None:
            self._config[side].append(tensor)
            return
        for key, value in (tensor | {"dims": list(tensor["dims"])}).items():
            if given.get(key) not in (None, value, "TYPE_INVALID", [], False):
                raise ValueError(f"The config gives the {side} {tensor['name']!r} another {key} than the model does.")
            given[key] = value


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("output", ()) if entry["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))
