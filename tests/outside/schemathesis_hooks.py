"""Leaves out the cases that Schemathesis calls invalid and that control is right to accept."""

from typing import Any

import schemathesis


@schemathesis.hook
def filter_case(context: schemathesis.HookContext, case: "schemathesis.Case[Any]") -> bool:
    if case.meta is None or not case.meta.generation.mode.is_negative:
        return True
    # A value from an earlier response can replace the very one that was spoilt.
    is_mended = bool(case.meta.semantic_draws)
    # Control takes a lone line break for no body.
    is_blank = isinstance(case.body, bytes) and case.body.isspace()
    return not (is_mended or is_blank)
