"""The published studies, written with the public interface alone.

This file imports none of them, so that the command line can check their names at once.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .study import Study

# Each study's module and subject.
STUDIES = {
    "fig1": ("paper_lvq", "the clustered inputs"),
    "fig2": ("paper_lvq", "LVQ1 under drift: learning curves and the learning rate"),
    "fig3": ("paper_lvq", "LVQ1: the best error, and weight decay"),
    "fig4": ("paper_scm", "the erf machine under drift: learning curves"),
    "fig5": ("paper_scm", "the erf machine: plateau and asymptote"),
    "slides-curves": ("slides", "erf and ReLU at small η: learning curves"),
    "slides-drift": ("slides", "erf and ReLU at small η: drift and the plateau"),
    "slides-decay": ("slides", "erf and ReLU at small η: weight decay"),
    "phases": ("phases", "the (η, δ) and (δ, γ) planes of erf and ReLU"),
    "bifurcations": ("hysteresis", "diagrams for K = 2, 3, 4 and LVQ1, and runs with hysteresis"),
    "plateau-length": ("plateau_length", "when runs leave a plateau, from N = 10² to 10⁸"),
    "virtual-drift": ("changing_worlds", "LVQ1 under linear, sudden and periodic changes of prior"),
    "optimal-schedules": ("changing_worlds", "the best η(α) and γ(α): a plateau, and a switch"),
    "lvq-rules": ("outlook_rules", "which rule tracks best, each at its best η and γ"),
    "student-size": ("outlook_sizes", "K below, at and above M, for erf, ReLU and tanh"),
    "drifts": ("drifts", "the least error against δ, for each kind of drift"),
    "forgetting": ("forgetting", "forgetting and transfer between two tasks, and the best replay"),
    "optimizers": ("optimizers", "which optimiser tracks random drift, rotation and switches best"),
    "tracking": ("best_tracker", "Adam and four others against δ, beside the Kalman filter"),
    "detection": ("detection", "a change of task in the running loss: delay and false alarms"),
    "prototypes": ("several_prototypes", "what a third and a fourth prototype gain under drift"),
    "scaling-laws": ("scaling_laws", "power laws of the error in α and δ, for power-law spectra"),
    "learnt-rules": ("learnt_rules", "networks trained as the rule of a perceptron and of LVQ"),
}


def load(name: str) -> Callable[[], "Study"]:
    module = importlib.import_module(f".{STUDIES[name][0]}", __name__)
    return getattr(module, name.replace("-", "_"))
