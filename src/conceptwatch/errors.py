"""The errors that conceptwatch raises."""


class SetupError(ValueError):
    """The model, batch or arguments cannot be used as given. The message names the fix."""


class NoRuleError(SetupError):
    """An operation between the image and the class score has no relevance rule."""


class BiasCheckError(RuntimeError):
    """With ``fail_on_alert=True``: a class has an alert, or the test could not be run."""


def require_counts(**counts: object) -> None:
    """None passes, and stands for the default."""
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise SetupError(f"{name} must be a whole number of at least 1, not {count!r}.")
