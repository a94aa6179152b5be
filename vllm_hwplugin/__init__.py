"""The two entry points through which vLLM loads the plugin. Importing this changes nothing."""


def register_platform() -> str | None:
    return None


def register_overrides() -> None:
    return None
