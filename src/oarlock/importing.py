"""The lock for imports that are put off until they are needed: `with importing: import ...`.

Python locks each module by itself. Threads that enter a package through different modules can each hold one
that the other needs, and get an error or half a module. A child of fork would wait for ever for one that
another thread was importing.
"""

import os
import threading

importing = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
    )
