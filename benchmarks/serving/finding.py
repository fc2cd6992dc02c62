"""One line of the table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    what: str
    measured: str
    target: str = ""
    met: bool = True

    @property
    def row(self) -> str:
        verdict = ("met" if self.met else "MISSED") if self.target else ""
        return f"| {self.what} | {self.measured} | {self.target} | {verdict} |"
