"""From a raw frame to a table of coefficients: who expected to vote for Dole in 1996?

The data is the American National Election Study of that year, as statsmodels ships it.
"""

from statsmodels.datasets import anes96

import jaxgrad as jg

survey = anes96.load_pandas().data
# Party identification runs from 0, a strong Democrat, to 6, a strong Republican.
party = {0: "Democrat", 1: "Democrat", 5: "Republican", 6: "Republican"}
frame = survey[["age", "popul", "TVnews", "selfLR"]].assign(
    party=survey["PID"].map(party).fillna("Independent")
)
vote = survey["vote"].map({0: "Clinton", 1: "Dole"})

model = jg.LogisticRegression(alpha=0).fit(frame, vote)
print(
    f"Log-odds of {model.classes_[1]}, which predict {model.score(frame, vote):.1%} of the votes:"
)
print(model.summary(frame, vote))
