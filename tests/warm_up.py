"""The fork server imports this, to do once what every rank would do again. It patches nothing.

It is outside `support`, which imports hfsavefix: a rank must import that itself, and a reload must not have it.
"""

import contextlib
import importlib
import sys

from hfsavefix.shim import fixes, pins

# The libraries import these only when they train or save.
LATE_IMPORTS = ["torch.distributed._tensor", "torch.profiler._cupti_monitor", "torch.utils.serialization", "wrapt"]
if "deepspeed" in sys.modules:
    LATE_IMPORTS += ["deepspeed.module_inject.auto_ep_layer", "deepspeed.runtime.superoffload.superoffload_stage3"]
for name in LATE_IMPORTS:
    with contextlib.suppress(ImportError):  # older releases have fewer
        importlib.import_module(name)

# Fingerprinting the libraries takes a sixth of a short rank's time. Only the module that caches the results stays.
for fix in fixes.FIXES:
    pins.verdict(fix)
for name in list(sys.modules):
    if name.partition(".")[0] == "hfsavefix" and name != "hfsavefix.formats.fingerprints":
        del sys.modules[name]
