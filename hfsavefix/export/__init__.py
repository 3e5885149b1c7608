"""Layout, write, verify, publish. Nothing here knows a backend."""
