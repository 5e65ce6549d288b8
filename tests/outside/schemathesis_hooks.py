"""Leaves out the cases that Schemathesis calls invalid and has itself made valid."""

import schemathesis


@schemathesis.hook
def filter_case(context: schemathesis.HookContext, case: schemathesis.Case) -> bool:
    """A value from an earlier response can replace the very one that was spoilt, and the case is still called negative."""
    meta = case.meta
    return meta is None or not (meta.generation.mode.is_negative and meta.semantic_draws)
