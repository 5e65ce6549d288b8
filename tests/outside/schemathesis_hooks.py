"""Control takes a lone line break for no body, and Schemathesis would call that invalid JSON."""

from typing import Any

import schemathesis


@schemathesis.hook
def filter_case(context: schemathesis.HookContext, case: "schemathesis.Case[Any]") -> bool:
    return not (isinstance(case.body, bytes) and case.body.isspace())
