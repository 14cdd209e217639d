"""What an audit found, and how it is printed."""

import textwrap
from dataclasses import dataclass, field


class CannotAuditError(Exception):
    """Ends an audit early. Its message goes into the report as the reason."""


@dataclass
class AuditReport:
    """The result of `raypack.audit`. Printing it gives all of it in words."""

    problems: dict[str, str] = field(default_factory=dict)  # by kind: what is wrong, its size and its remedy
    unchecked: dict[str, str] = field(default_factory=dict)  # by kind of problem: why it could not be looked for
    notes: list[str] = field(default_factory=list)  # how the step differed from training, and other information
    step: str = ""  # what the step held
    loss: float | None = None  # the trainer's
    expected_loss: float | None = None  # the mean over the trained tokens, with each example run alone
    gradient_error: float | None = None  # the norm of the two gradients' difference, over that of the expected one
    example: str = ""  # with its trained tokens between ⟦ and ⟧

    @property
    def ok(self) -> bool:
        """Whether every check was made, and none found a problem."""
        return not self.problems and not self.unchecked

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.problems:
            lines = [f"The audit found problems: {', '.join(self.problems)}."]
        else:
            lines = ["The audit is incomplete." if self.unchecked else "The audit found no problem."]
        if self.step:
            lines.append(f"The first step has {self.step}.")
        if self.gradient_error is not None:
            lines.append(
                f"Its loss is {self.loss:.5g}, and {self.expected_loss:.5g} with each example alone. "
                f"The gradients differ by {self.gradient_error:.2%}."
            )
        lines += [f"Problem ({kind}): {words}" for kind, words in self.problems.items()]
        for reason in dict.fromkeys(self.unchecked.values()):
            kinds = [kind for kind, words in self.unchecked.items() if words == reason]
            lines.append(f"Not checked ({', '.join(kinds)}): {reason}")
        lines += [f"Note: {note}" for note in self.notes]
        lines = [textwrap.fill(line, 116, subsequent_indent="  ", break_on_hyphens=False) for line in lines]
        if self.example:
            lines += ["An example, with the trained tokens ⟦between these marks⟧:", f"  {self.example}"]
        return "\n".join(lines)
