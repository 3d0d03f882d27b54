"""Models fitted to a log. They give the regression estimate, and Q-hat for the doubly robust estimators."""
