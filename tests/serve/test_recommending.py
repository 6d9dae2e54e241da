"""A model that recommends answers with original ids, over every protocol."""

import numpy as np
import tritonclient.grpc as triton

from outsize import bundles
from outsize.bundles.recommender import Recommender
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.running import run_job


def test_the_server_answers_as_the_command_does(tmp_path, start_server, tfs):
    rows = "".join(f"{n % 31},00{n * n % 47}\n" for n in range(200))
    (file := tmp_path / "clicks.csv").write_text(f"who,film\n{rows}")
    flags = {"--user": "who", "--item": "film", "--dim": 8, "--table-dtype": "int8"}
    version = run_job(job_from_flags([file], flags | {"--out": tmp_path / "m"})).version
    model = Recommender(bundles.load(version))
    items, scores = model.recommend([3, "stranger"])
    assert all(item.startswith("00") for item in items.flat)
    server = start_server({"m": tmp_path / "m"})

    def ask(**body):
        return server.json("m:predict", body)[1]

    answers = ask(instances=[{"who": 3}, {"who": "stranger"}])["predictions"]
    assert [each["items"] for each in answers] == items.tolist()
    np.testing.assert_allclose([each["scores"] for each in answers], scores, rtol=1e-6)
    given = {"who": [3, "stranger"], "top": 2, "exclude": [items[0, :2].tolist(), []]}
    assert ask(inputs=given)["outputs"]["items"] == [items[0, 2:4].tolist(), items[1, :2].tolist()]
    [fresh] = ask(instances=[{"who": 3, "exclude_seen": True}])["predictions"]
    assert fresh["items"] == model.recommend([3], exclude_seen=True)[0][0].tolist()
    assert "at least 1" in ask(inputs={"who": [3], "top": 0})["error"]
    assert "a list for each" in ask(inputs={"who": [3], "exclude": [[], []]})["error"]

    reply = tfs.Prediction(server.channel).Predict(tfs.request({"who": np.array([3])}))
    assert [each.decode() for each in reply.outputs["items"].string_val] == items[0].tolist()
    given = [triton.InferInput("who", [1], "BYTES"), triton.InferInput("top", [1], "INT32")]
    given[0].set_data_from_numpy(np.array([b"3"], object))
    given[1].set_data_from_numpy(np.array([4], np.int32))
    with triton.InferenceServerClient(server.target) as client:
        found = client.infer("m", given).as_numpy("items")
    assert [each.decode() for each in found[0]] == items[0, :4].tolist()
    inputs = [{"name": "who", "shape": [1], "datatype": "BYTES", "data": ["3"]}]
    outputs = server.json("/v2/models/m/infer", {"inputs": inputs})[1]["outputs"]
    assert outputs[0]["data"] == items[0].tolist()
