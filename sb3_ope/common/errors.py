"""The package's error and warning categories."""


class InputError(ValueError):
    """Data, a policy or an option cannot be used. The message names the cause and the remedy."""


class EvaluationWarning(UserWarning):
    """A caveat on a recording or a result. A result also keeps the text, in ``.warnings``."""


class NotApplicableError(InputError):
    """The input is sound, but this estimator cannot judge this policy from it. Another one may."""
