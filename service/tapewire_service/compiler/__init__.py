"""From a def and its shapes to a straight-line plan. Pure: a device supplies the backend.

`plan.compile_plan` lists the passes in order.
"""
