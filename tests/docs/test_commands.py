"""The manual's commands, typed into a shell beside files that have the names it uses."""

import random
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
import trustme
from PIL import Image

from outsize.train.jobs.job_file import job_from_file
from outsize.train.jobs.running import run_job

ROOT = Path(__file__).parents[2]
OUTSIZE = shlex.join([sys.executable, "-m", "outsize"])
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def blocks(page, kind):
    return re.findall(rf"```(?:{kind})\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page, gpu=False):
    """tests/cluster runs torchrun between hosts, and tests/gpu asks for those with `--gpu`."""
    text = "".join(blocks(page, "sh|console")).replace("\\\n", "")
    found = re.findall(r"^(?:\$ )?((?:outsize|curl|openssl) .*)", text, re.MULTILINE)
    return [command for command in found if ("--gpu " in command) == gpu]


def write_ratings():
    rows = [(user, item, (user + item) % 5) for user in range(20) for item in range(104250, 104260)]
    lines = "".join(f"{user},{item},{rating}\n" for user, item, rating in rows)
    for name in ("ratings.csv", "test.csv", "today.csv"):
        Path(name).write_text(f"user,item,rating\n{lines}")


def write_clicks():
    draw = random.Random(0).randrange
    lines = "".join("\t".join(str(draw(2)) for _ in range(40)) + "\n" for _ in range(200))
    Path("days").mkdir(exist_ok=True)
    for name in ("train.tsv", "days/1.tsv"):
        Path(name).write_text(lines)


def write_stream():
    Path("clicks").mkdir()
    lines = "".join(f"u{row % 7},{row % 2}\n" for row in range(50))
    Path("clicks/1.csv").write_text(f"user,clicked\n{lines}")


def write_job():
    page = ROOT / "docs/jobs.md"
    Path("job.toml").write_text(blocks(page, "toml")[0])
    Path("net.py").write_text(blocks(page, "python")[0])
    for part in ("train", "valid"):
        for number, colour in enumerate(["red", "green"] * 4):
            Path("images", part, colour).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8), colour).save(f"images/{part}/{colour}/{number}.png")


def write_scan():
    scan = np.random.default_rng(0).random((12, 12, 12), dtype=np.float32)
    nibabel.save(nibabel.Nifti1Image(scan, np.eye(4)), "scan.nii.gz")
    program = torch.export.export(torch.nn.Conv3d(1, 2, 1), (torch.tensor(scan)[None, None],))
    torch.export.save(program, "model.pt2")


def write_scans():
    write_scan()
    Path("scans").mkdir()
    for name in ("a", "b"):
        shutil.copy("scan.nii.gz", f"scans/{name}.nii.gz")
    Path("unet.py").write_text("import torch\ndef make(): return torch.nn.Conv3d(1, 2, 1)")
    weights = torch.nn.ModuleDict({"net": torch.nn.Conv3d(1, 2, 1)}).state_dict()
    torch.save({"epoch": 3, "state_dict": weights}, "unet.ckpt")


def write_nnunet():
    plans = {
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [8, 8, 8],
        "spacing": [2, 1, 1],
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
        "configurations": {"3d_fullres": {}},
    }
    for name in ("resampling_fn_data", "resampling_fn_probabilities"):
        plans |= {name: "resample_data_or_seg_to_shape", f"{name}_kwargs": {"order": 1}}
    dataset = {"labels": {"background": 0, "liver": 1}}
    given = {"plans": plans, "configuration": "3d_fullres", "dataset_json": dataset}
    weights = torch.nn.Conv3d(1, 2, 1).state_dict()
    torch.save({"network_weights": weights, "init_args": given}, "checkpoint_final.pth")


def write_segmentation():
    page = ROOT / "docs/volume-training.md"
    Path("segment.toml").write_text(blocks(page, "toml")[0].replace("epochs = 100", "epochs = 1"))
    Path("segmenter.py").write_text(blocks(page, "python")[0])
    write_scan()
    labels = nibabel.Nifti1Image(np.ones((12, 12, 12), np.uint8), np.eye(4))
    for part in ("images", "labels"):
        Path("brains", part).mkdir(parents=True)
    for name in ("a", "b"):
        shutil.copy("scan.nii.gz", f"brains/images/{name}.nii.gz")
        nibabel.save(labels, f"brains/labels/{name}.nii.gz")


def train_ratings():
    write_ratings()
    job = 'out = "models/ratings"\nepochs = 1\ndata = { path = "ratings.csv", label = "rating" }'
    Path("ratings.toml").write_text(job)
    run_job(job_from_file(Path("ratings.toml"), {}), resume=False, folder=Path())


def write_config():
    train_ratings()
    config = 'model_config_list { config { name: "ratings" base_path: "models/ratings" } }'
    Path("models.config").write_text(config)


def write_certificate():
    authority = trustme.CA()
    authority.cert_pem.write_to_path("authority.pem")
    certificate = authority.issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path("cert.pem")
    certificate.private_key_pem.write_to_path("key.pem")


FILES = {
    "ratings.csv": write_ratings,
    "train.tsv": write_clicks,
    "clicks/": write_stream,
    "job.toml": write_job,
    "segment.toml": write_segmentation,
    "unet.py": write_scans,
    "checkpoint_final.pth": write_nnunet,
    "scan.nii.gz": write_scan,
    "=models/ratings": train_ratings,
    "--model_repository=models": train_ratings,
    "models.config": write_config,
    "cert.pem": write_certificate,
}


def free_ports():
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        return first.getsockname()[1], second.getsockname()[1]


def on_loopback(command, grpc, rest):
    if command.startswith("outsize serve"):
        return f"exec {command} --host=127.0.0.1 --port={grpc} --rest_api_port={rest}"
    if command.startswith("curl"):
        command = re.sub(r"[\w.]+:8501", f"localhost:{rest}", command)
        assert f"localhost:{rest}" in command
        return command.replace("curl", "curl --fail-with-body --noproxy '*'", 1)
    return command.replace("--follow", "--follow --steps 1")  # Otherwise it has no end.


def wait_for(server, port):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.05)
    pytest.fail("the server did not open its port")


def run_commands(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CURL_CA_BUNDLE", "authority.pem")
    grpc, rest = free_ports()
    with ExitStack() as stack:
        for command in typed:
            for name, write in FILES.items():
                if name in command and not Path(name.lstrip("=")).exists():
                    write()
            shell = ["bash", "-ec", on_loopback(command, grpc, rest).replace("outsize", OUTSIZE, 1)]
            if command.startswith("outsize serve"):
                stack.close()
                server = stack.enter_context(subprocess.Popen(shell))
                stack.callback(server.kill)
                wait_for(server, rest)
            else:
                subprocess.run(shell, check=True, timeout=300)


def case(page):
    """Compiling every kernel takes minutes, and quicker tests do what the other two pages show."""
    is_big = page.name in ("kernels.md", "columns.md", "following.md")
    return pytest.param(page, id=page.name, marks=[pytest.mark.big] * is_big)


@pytest.mark.parametrize("page", [*map(case, filter(commands, PAGES))])
def test_commands_run(page, tmp_path, monkeypatch):
    run_commands(commands(page), tmp_path, monkeypatch)


def test_the_job_for_a_built_in_model_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clicks()
    [job] = [block for block in blocks(ROOT / "docs/jobs.md", "toml") if "dlrm" in block]
    Path("job.toml").write_text(job)
    outcome = run_job(job_from_file(Path("job.toml"), {}), resume=False, folder=tmp_path)
    assert outcome.version.resolve() == tmp_path / "models/clicks/1"
