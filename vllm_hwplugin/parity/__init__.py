"""The parity table: one list of cases, run by the test suite and by `vllm-hwplugin parity`."""
