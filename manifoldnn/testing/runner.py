"""Runs laws on generated cases, and reports the smallest failing case of each."""

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from torch import Tensor

from manifoldnn.testing.strategies import Case, Cases


class LawViolation(AssertionError):
    """One or more failed laws. The message reports all of them.

    Attributes:
        law: The name of the first law that failed.
        case: The smallest inputs found on which it fails, by name.
        violations: One `LawViolation` per failed law, starting with that one.
    """

    def __init__(
        self,
        subject: object,
        law: str,
        case: Case,
        error: BaseException,
        others: Sequence[LawViolation] = (),
    ) -> None:
        self.law, self.case, self.violations = law, case, [self, *others]
        inputs = "\n".join(f"  {name} = {value}" for name, value in case.items())
        report = (
            f"{subject} breaks the law '{law}'.\nSmallest failing case:\n{inputs}\n"
            f"{type(error).__name__}: {error}"
        )
        if others:
            names = ", ".join(repr(violation.law) for violation in self.violations)
            report = f"{len(self.violations)} laws failed: {names}.\n\n{report}"
        super().__init__("\n\n".join([report, *map(str, others)]))


@dataclass(frozen=True)
class Law:
    """One law, bound to a copy of a geometry or layer. `str(law)` is its name.

    Attributes:
        name: The law's name, as in `skip` and `LawViolation.law`.
    """

    name: str
    _assertion: Callable[..., None] = field(repr=False)  # Called with the subject and a case.
    _subject: object = field(repr=False)
    _cases: Cases = field(repr=False)
    _is_applicable: bool = field(default=True, repr=False)
    _max_examples: int = field(default=1, repr=False)

    def __str__(self) -> str:
        return self.name

    def check(self) -> None:
        """Test the law on seeded cases.

        Raises:
            LawViolation: With the smallest failing case.
        """
        last_case: Case = {}

        def check_case(case: Case) -> None:
            last_case.update(case)  # Hypothesis replays the smallest failing case last.
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.default_generator.manual_seed(0)
                self._assertion(self._subject, **copy.deepcopy(case))

        configure = settings(
            max_examples=self._max_examples,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        check_generated_cases = configure(given(self._cases.strategy)(check_case))
        try:
            check_generated_cases()
            # Hypothesis starts with empty graphs and zeros, so short runs need fixed cases.
            for case in self._cases.fixed:
                check_case(case)
        except Exception as error:
            raise LawViolation(self._subject, self.name, last_case, error) from error


def select_laws(laws: Sequence[Law], skip: str | Collection[str], max_examples: int) -> list[Law]:
    """Return the applicable laws whose names are not in `skip`."""
    skipped = {skip} if isinstance(skip, str) else set(skip)
    names = [law.name for law in laws]
    if unknown := skipped.difference(names):
        raise ValueError(f"skip contains unknown laws: {sorted(unknown)}. The laws are {names}.")
    if max_examples < 1:
        raise ValueError(f"max_examples must be at least 1, but is {max_examples}.")
    selected = [law for law in laws if law._is_applicable and law.name not in skipped]
    return [replace(law, _max_examples=max_examples) for law in selected]


def check_laws(laws: Iterable[Law]) -> None:
    """Check all `laws`, and raise one `LawViolation` that reports every failure."""
    failures = []
    for law in laws:
        try:
            law.check()
        except LawViolation as violation:
            failures.append((law, violation))
    if failures:
        (law, first), others = failures[0], [violation for _, violation in failures[1:]]
        error = first.__cause__ or first
        raise LawViolation(law._subject, law.name, first.case, error, others) from error


@dataclass(frozen=True)
class Subject[M: torch.nn.Module]:
    """The module under test, and the tolerances for its float64 results."""

    module: M
    rtol: float
    atol: float

    def __str__(self) -> str:
        return str(self.module)

    def assert_close(self, actual: Tensor, expected: Tensor) -> None:
        """Assert equal shapes and dtypes, and values that are equal within the tolerances."""
        torch.testing.assert_close(actual, expected, rtol=self.rtol, atol=self.atol)

    def assert_close_with_gradients(
        self, actual: Tensor, expected: Tensor, inputs: Iterable[Tensor]
    ) -> None:
        """Assert that two results are close, and their gradients with respect to `inputs`."""
        self.assert_close(actual, expected)
        inputs, grad_output = list(inputs), torch.rand_like(expected)
        gradients = (compute_gradients(out, inputs, grad_output) for out in (actual, expected))
        for actual_gradient, expected_gradient in zip(*gradients, strict=True):
            self.assert_close(actual_gradient, expected_gradient)


def compute_gradients(
    out: Tensor, inputs: Iterable[Tensor], grad_output: Tensor
) -> tuple[Tensor, ...]:
    """Return the gradient for each input that requires one; zero if `out` does not depend on it."""
    leaves = [x for x in inputs if x.requires_grad]
    if not out.requires_grad:
        return tuple(map(torch.zeros_like, leaves))
    return torch.autograd.grad(out, leaves, grad_output, retain_graph=True, materialize_grads=True)


def assert_finite_with_gradients(out: Tensor, *inputs: Tensor) -> None:
    """Assert that `out` and its gradients with respect to `inputs` are finite."""
    assert out.isfinite().all(), f"the result is {out}"
    for gradient in compute_gradients(out, inputs, torch.rand_like(out)):
        assert gradient.isfinite().all(), f"a gradient is {gradient}"
