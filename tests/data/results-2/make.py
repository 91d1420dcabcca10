"""Made the file beside it, in results format 2. It is kept as it is, and never made again."""

from pathlib import Path

import jaxdrift as jd

tasks = jd.Tasks([1, jd.schedules.steps([5], [0, 2])], similarity=0.5)
parts = {"drift": jd.Anchored(0.5), "teacher_overlaps": [[1, 0.3], [0.3, 2]], "tasks": tasks}
curve = jd.integrate(jd.LVQ(1, delta=0.1, **parts), range(11))
jd.save(curve, Path(__file__).with_name("curve.nc"))
