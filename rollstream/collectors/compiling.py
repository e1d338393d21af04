"""Where a rollout meets `compile_policy`."""

from __future__ import annotations

from rollstream.collectors.loop import StepLoop
from rollstream.policies.calling import Values
from rollstream.policies.compiled.checking import cloned


class _Seen(BaseException):
    """Leaves a step loop before any env is stepped."""


def peek(loop: StepLoop) -> Values:
    """What the policy will be shown next. It costs only the resets that are due anyway."""
    seen: Values = {}

    def look(observed: Values) -> Values:
        seen.update(cloned(observed))
        raise _Seen

    overrides = vars(loop.agent)
    overrides["act"] = look
    try:
        loop.run(False)
    except _Seen:
        pass
    finally:
        del overrides["act"]
    return seen
