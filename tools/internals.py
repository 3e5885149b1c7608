"""Records the torch and DeepSpeed of this environment in hfsavefix/backends/internals.json.

    python tools/internals.py

The backends then read that release's private attributes. Keep the change only if the tests pass with it.
"""

import importlib.metadata
import json

from hfsavefix import backends
from hfsavefix.backends import internals
from hfsavefix.formats.fingerprints import ABSENT


def main():
    table = json.loads(internals.TABLE.read_text())
    for backend in backends.ALL:
        found = internals.installed(backend.INTERNALS)
        if set(found.split()) - {ABSENT}:
            package = backend.INTERNALS[0].partition(".")[0]
            release = f"{package} {importlib.metadata.version(package).partition('+')[0]}"
            table.setdefault(release, {})[backend.__name__.rpartition(".")[2]] = found
    internals.TABLE.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
