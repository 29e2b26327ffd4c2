"""`method=a+b`: several methods at once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import reduce, wraps
from itertools import permutations
from operator import or_

from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from perdure.lightning.learner import Learner, context_of
from perdure.method_api.method import Method
from perdure.replay.buffer import Rehearsal
from perdure.settings.combinations import member_key
from perdure.system.errors import InputError
from perdure.system.warning_log import warn
from perdure.training.settings import ReplaySettings

_TRUE_IF_ANY = ("trains_all_heads", "replaces_weights", "adapter_per_task", "keeps_architecture", "without_dropout")
_FOR_EACH_MEMBER = (
    *(hook for hook in vars(Callback) if hook.startswith("on_") or hook in ("setup", "teardown")),
    *("prepare", "check", "check_tasks", "on_task_start", "on_task_end", "on_growth", "move_to"),
)


class Combined(Method):
    """Several methods as one. Each hook goes to the members in turn, and a member's terms are named `member/term`.

    Args:
        **members: The methods, by the names that their terms and state go under.

    Raises:
        InputError: If two of them would undo each other's work.
    """

    def __init__(self, **members: Method) -> None:
        self.members = members
        _check_compatible(members)
        vars(self).update({flag: any(getattr(one, flag) for one in members.values()) for flag in _TRUE_IF_ANY})
        vars(self).update(
            needs=reduce(or_, (one.needs for one in members.values())),
            regulariser=all(one.regulariser for one in members.values()),
        )

    def rehearsal(self, settings: ReplaySettings) -> Rehearsal:
        choosing = [one for one in self.members.values() if has_own(one, "rehearsal")]
        return choosing[0].rehearsal(settings) if choosing else Rehearsal(settings)

    @contextmanager
    def serving(self, learner: LightningModule, task: str) -> Iterator[bool]:
        with ExitStack() as stack:
            ready = [stack.enter_context(one.serving(learner, task)) for one in self.members.values()]
            yield all(ready)

    def state_dict(self) -> dict[str, object]:
        return {name: one.state_dict() for name, one in self.members.items()}

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        for name, one in self.members.items():
            if isinstance(state := state_dict.get(name), dict) and state:
                one.load_state_dict(state)

    def state_bytes(self, learner: LightningModule) -> int:
        return sum(one.state_bytes(learner) for one in self.members.values())

    def artifacts(self) -> dict[str, dict[str, Tensor]]:
        found: dict[str, dict[str, Tensor]] = {}
        for name, one in self.members.items():
            found |= {f"{file}-{name}" if file in found else file: content for file, content in one.artifacts().items()}
        return found

    def is_shipped(self) -> bool:
        return all(one.is_shipped() for one in self.members.values())


def _for_each_member(hook: str) -> Callable[..., None]:
    @wraps(getattr(Method, hook))
    def call(self: Combined, *arguments: object, **keywords: object) -> None:
        learner = next((argument for argument in arguments if isinstance(argument, Learner)), None)
        for name, member in self.members.items():
            with context_of(learner).engine.owned_by(name) if learner else nullcontext():
                getattr(member, hook)(*arguments, **keywords)

    return call


for _hook in _FOR_EACH_MEMBER:
    setattr(Combined, _hook, _for_each_member(_hook))


def members_of(method: Method) -> dict[str, Method]:
    """A combination's members, or the method itself, by config key: "method.lwf", or "method"."""
    members = method.members if isinstance(method, Combined) else {"": method}
    return {member_key(name): one for name, one in members.items()}


def has_own(method: Method, *hooks: str) -> bool:
    """Whether its class has its own version of any of these hooks."""
    return any(getattr(type(method), hook) is not getattr(Method, hook) for hook in hooks)


def _has_state(method: Method) -> bool:
    return bool(method.saved_attributes) or has_own(method, "state_dict")


def _check_compatible(members: Mapping[str, Method]) -> None:
    for (name, one), (other_name, other) in permutations(members.items(), 2):
        reason, stale = None, f"replaces the weights between tasks, so what {other_name} keeps of them would be wrong"
        if has_own(one, "stage"):
            reason = "chooses which tasks are trained at once"
        elif has_own(one, "rehearsal") and has_own(other, "rehearsal"):
            reason = f"and {other_name} each use the one replay buffer in their own way"
        elif one.replaces_weights and (other.regulariser or other.replaces_weights):
            reason = stale
        elif one.replaces_weights and not other.is_shipped() and _has_state(other):
            warn(f"{name} {stale}, if it keeps any.")
        if reason:
            raise InputError(f"{'+'.join(members)} cannot be combined: {name} {reason}. Use them in separate runs.")
