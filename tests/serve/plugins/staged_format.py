"""A model format for staging races: it multiplies by the number in its folder's file `factor`.

Some inputs make it misbehave. To be held, it connects to the test's gate and waits for a byte.
"""

import json
import os
import signal
import socket

import numpy as np

from outsize.serve.codes import invalid
from outsize.serve.servable import Interface, Port, Signature

HELD, FAULTY, REFUSED, FATAL = -1, -2, -3, -4


class Multiplier:
    def __init__(self, folder):
        self.folder, self.stage = folder, folder.parent.parent
        self.factor = int((folder / "factor").read_text())
        x, total = Port("x", "int64", None), Port("total", "int64", ())
        signatures = {"serving_default": Signature((x,), (x,)), "sum": Signature((x,), (total,))}
        self.interface = Interface("staged", signatures, (folder / "independent").exists())

    def warm(self):
        if (self.folder / "slow").exists():
            self.hold()

    def hold(self):
        with socket.socket(socket.AF_UNIX) as gate:
            gate.connect(str(self.stage / "gate"))
            gate.sendall(b"%10d" % os.getpid())
            gate.recv(1)

    def predict(self, signature, inputs, outputs):
        x = inputs["x"]
        with (self.stage / "calls").open("a") as calls:
            calls.write(json.dumps(x.tolist() if x.size < 100_000 else x.shape) + "\n")
        if HELD in x:
            self.hold()
        if FAULTY in x:
            raise KeyError("a private detail")
        if REFUSED in x:
            raise invalid(f"refused {x.tolist()}")
        if FATAL in x:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"total": np.array(x.sum())} if signature == "sum" else {"x": x * self.factor}


def load(folder, loading):
    return Multiplier(folder)
