"""The benchmark's model, for MLServer, which joins the requests itself."""

import torch
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Chain(MLModel):
    async def load(self):
        torch.set_num_threads(1)
        self.forward = torch.export.load(self.settings.parameters.uri).module().forward
        return True

    async def predict(self, payload):
        x = NumpyCodec.decode_input(payload.inputs[0])
        with torch.no_grad():
            y = self.forward(torch.from_numpy(x))["y"].numpy()
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])
