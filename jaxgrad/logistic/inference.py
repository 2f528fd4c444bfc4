"""`Summary`: the table of an unpenalised fit's coefficients, with their tests and intervals."""

import dataclasses
from typing import TYPE_CHECKING, TypedDict

import numpy as np
from scipy import special

if TYPE_CHECKING:
    import pandas


class FitRecord(TypedDict):
    """What a `Summary` knows beside its table. It is pickled, so it holds plain values."""

    cov: np.ndarray
    rank: int
    weight: float
    classes: list[object]
    firth: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table of coefficients, the intercept first. It prints as one.

    Each class after the first has its rows, as log-odds against the first. A coefficient that the
    data cannot determine has NaN for all that follows from its error.
    """

    names: list[str]
    coef: np.ndarray
    std_err: np.ndarray
    log_likelihood: float  # Summed over the rows.
    rows: int
    # A table stored by 0.1.0 has none of the rest.
    level: float = 0.95
    cov_type: str = "nonrobust"
    _fit: FitRecord | None = None

    @property
    def z(self) -> np.ndarray:
        """Each coefficient over its standard error."""
        return self.coef / self.std_err

    @property
    def p_value(self) -> np.ndarray:
        """Two-sided, from the normal distribution."""
        return 2 * special.ndtr(-np.abs(self.z))

    @property
    def ci(self) -> np.ndarray:
        """The confidence intervals at `level`, shaped (coefficients, 2)."""
        reach = -special.ndtri((1 - self.level) / 2)
        return self.coef[:, None] + np.outer(self.std_err, [-reach, reach])

    @property
    def odds_ratio(self) -> np.ndarray:
        """The factor on the odds for one unit of each column."""
        with np.errstate(over="ignore"):
            return np.exp(self.coef)

    @property
    def cov(self) -> np.ndarray:
        """The covariance of `coef`."""
        return self._known("cov")["cov"]

    @property
    def aic(self) -> float:
        """2 k - 2 `log_likelihood`, for k coefficients that are not redundant."""
        return 2 * self._known("aic")["rank"] - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """k log(n) - 2 `log_likelihood`, for rows of total weight n."""
        fit = self._known("bic")
        return float(fit["rank"] * np.log(fit["weight"]) - 2 * self.log_likelihood)

    def to_frame(self) -> "pandas.DataFrame":
        """Return the table as a pandas frame, indexed by `names`."""
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_frame needs pandas. Run pip install pandas.") from error
        titles = ["coef", "std_err", "z", "p_value", "ci_lower", "ci_upper", "odds_ratio"]
        return pandas.DataFrame(np.c_[self._columns(), self.odds_ratio], self.names, titles)

    def __repr__(self) -> str:
        width, tail = max(map(len, self.names), default=0), 50 * (1 - self.level)
        titles = ["coef", "std err", "z", "p", f"{tail:g}%", f"{100 - tail:g}%"]
        lines = [" " * width + "".join(f"{title:>12}" for title in titles)]
        for name, row in zip(self.names, self._columns(), strict=True):
            lines.append(f"{name:<{width}}" + "".join(f"{value:>12.4g}" for value in row))
        lines.append(f"{self.rows:,} rows, log-likelihood {self.log_likelihood:.4f}")
        if self._fit is not None:
            first, *others = self._fit["classes"]
            modelled = repr(others[0]) if len(others) == 1 else "each class"
            method = ", with Firth's correction" * self._fit["firth"]
            lines.insert(0, f"Log-odds of {modelled} against {first!r}{method}")
            lines.append(f"AIC {self.aic:.2f}, BIC {self.bic:.2f}, {self.cov_type} standard errors")
        return "\n".join(lines)

    def _columns(self) -> np.ndarray:
        return np.column_stack([self.coef, self.std_err, self.z, self.p_value, self.ci])

    def _known(self, name: str) -> FitRecord:
        if self._fit is None:
            raise AttributeError(
                f"This summary was stored by jaxgrad 0.1.0, which kept no {name}. Call the "
                "model's summary again."
            )
        return self._fit
