"""`trntensor doctor` drives every kernel through the XLA launch code."""

import re
from dataclasses import replace

from trntensor import doctor


def test_every_kernel_and_workload(chip, capsys, monkeypatch):
    small = [
        replace(workload, shapes=tuple(tuple(extent // 16 for extent in shape) for shape in workload.shapes))
        for workload in doctor.WORKLOADS
    ]
    monkeypatch.setattr(doctor, "WORKLOADS", small)
    status, report = doctor.main(), capsys.readouterr().out
    assert status == 0, report
    assert "on torch device xla:0 (trn2, lnc=2)" in report
    assert len(re.findall(r"\| ok +\|", report)) == len(doctor.every_probe())
    assert len(re.findall(r"( +\| \d+\.\d+){3}", report)) == len(small)
