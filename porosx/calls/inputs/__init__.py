"""From whatever the user gives as `inputs` to groups of real example calls."""

from porosx.calls.inputs.examples import concrete_calls, gather_examples, made_up, with_static_optima
from porosx.calls.inputs.ladder import ladder
from porosx.calls.inputs.spec import Input

__all__ = ["Input", "concrete_calls", "gather_examples", "ladder", "made_up", "with_static_optima"]
