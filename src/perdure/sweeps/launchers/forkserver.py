"""Fresh processes that start with the heavy libraries already imported."""

import multiprocessing
import multiprocessing.forkserver
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from perdure.system.errors import InputError, RunError
from perdure.system.warning_log import print_warnings

_ALWAYS = ["perdure.sweeps.launchers.preload", "perdure.launch.start", "torch._dynamo"]
# What a component imports only when it is used, by the end of its `_target_`.
_ON_DEMAND = {
    "PermutedDigits": ["sklearn.datasets"],
    "HuggingFace": [
        "bs4.dammit",
        "datasets",
        "transformers.modeling_utils",
        "transformers.modeling_layers",
        "transformers.models.auto.tokenization_auto",
    ],
}


def warm_up(targets: Sequence[str]) -> None:
    """Start importing, in the background, what jobs with these components will need."""
    extra = [module for target in targets for module in _ON_DEMAND.get(target.rpartition(".")[2], ())]
    multiprocessing.set_forkserver_preload([*_ALWAYS, *dict.fromkeys(extra)])
    multiprocessing.forkserver.ensure_running()


def start(function: Callable[..., Any], *arguments: Any) -> BaseProcess:
    process = multiprocessing.get_context("forkserver").Process(target=function, args=arguments)
    process.start()
    return process


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """The value of `function`, computed in a process of its own. An InputError is raised here."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = start(_answer, sender, function, arguments)
    sender.close()
    try:
        answer = receiver.recv()
    except EOFError:
        raise RunError("The check of the jobs crashed; its error is above.") from None
    finally:
        process.kill()
        process.join()
    if isinstance(answer, InputError):
        raise answer
    return answer


def _answer(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    print_warnings()
    try:
        sender.send(function(*arguments))
    except InputError as error:
        sender.send(error)
