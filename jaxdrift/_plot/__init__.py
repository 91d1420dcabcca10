"""The figures behind `jaxdrift.plot`, and the styles, labels and legends that they share."""
