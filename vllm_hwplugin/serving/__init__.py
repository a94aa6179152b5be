"""Our vLLM platform. Imported only when it is the one chosen."""
