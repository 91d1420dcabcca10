"""The verbs that vary a model's fields: `optimize`, `optimize_schedule`, `fit` and `sweep`."""
