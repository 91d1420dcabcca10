"""How averaging.nc was made. Never run this again: the file stands for what users have stored."""

from pathlib import Path

import jaxdrift as jd

model = jd.SCM(1, delta=0.002, noise_std=0.3, optimizer=jd.Averaging(5, pull=0.1))
start = jd.State([[0.3, 0.05], [0.1, 0.2]], [[0.6, 0.1], [0.1, 0.4]])
jd.save(jd.integrate(model, [5], start=start), Path(__file__).with_name("averaging.nc"))
