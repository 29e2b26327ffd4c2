"""Imported by the fork server alone, before anything else: it prepares the process that jobs are forked from."""

import atexit
import gc
import os
import signal

from perdure.system.processes import avoid_leaked_semaphores

# Out of reach of the terminal's signals and of a blanket SIGTERM: only this process can report how a job
# ended. It ends by itself once the sweep and its jobs are gone.
os.setsid()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
atexit.register(os._exit, 0)  # it has nothing to save, and unloading torch takes a second
avoid_leaked_semaphores()

# Asking the CUDA runtime whether there is a GPU would leave every forked job unable to use one.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

# The imports make millions of objects that all stay. Collecting takes a quarter of their time, and in a job it
# would copy the pages that the job shares with this process.
gc.disable()
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
