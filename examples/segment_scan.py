"""Train a network on patches of a brain, and segment the scan as NIfTI and as DICOM.

The folder holds t1.nii.gz, grey.nii.gz and white.nii.gz: the ICBM152 2009a template and its tissue
maps, as nilearn ships them. Copyright (C) 1993-2004 Louis Collins, McConnell Brain Imaging Centre,
Montreal Neurological Institute, McGill University.

The front and the back of the head are the two training scans. The band of coronal slices between
them is held out. It crosses both hemispheres, because the template is symmetric.
"""

import argparse
import shlex
import subprocess
import sys
import time
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

FILES = ("t1.nii.gz", "grey.nii.gz", "white.nii.gz")
TISSUES = {"grey matter": 1, "white matter": 2}
JOB = """\
out = "model"
steps = {steps}
batch_size = 2
loss = "dice_cross_entropy"
model = "net.py:UNet"
optimizer = {{ name = "adam", lr = 0.01 }}
schedule = "cosine"

[data]
source = "scans"
path = "train"
patch = {patch}
foreground = 0.5

[valid]
path = "valid"
every = {steps}
"""
NETWORK = """\
from torch import nn


def block(inputs, outputs, stride=1):
    convolution = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = block(1, 8)
        self.lower = nn.Sequential(block(8, 16, 2), block(16, 16), nn.ConvTranspose3d(16, 8, 2, 2))
        self.last = nn.Sequential(block(8, 8), nn.Conv3d(8, 3, 1))

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.lower(x))
"""


def read(folder: Path) -> tuple[nibabel.Nifti1Image, nibabel.Nifti1Image]:
    """Return the scan in 12 bits, as a scanner gives it, and each voxel's likeliest tissue."""
    files = [nibabel.load(folder / name) for name in FILES]
    image, grey, white = (array / array.max() for array in (f.get_fdata() for f in files))
    labels = np.argmax([1 - grey - white, grey, white], 0).astype(np.uint8)
    image = (4095 * image.clip(0)).round().astype(np.uint16)
    return nibabel.Nifti1Image(image, files[0].affine), nibabel.Nifti1Image(labels, files[0].affine)


def write_dicom(scan: nibabel.Nifti1Image, folder: Path) -> None:
    """One file for each axial slice. DICOM's first two coordinates run against NIfTI's."""
    affine = np.diag([-1, -1, 1, 1]) @ scan.affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    shared = {f"{kind}UID": generate_uid() for kind in ("StudyInstance", "SeriesInstance")}
    folder.mkdir()
    for number, pixels in enumerate(np.asarray(scan.dataobj).T):
        file = pydicom.Dataset()
        file.update(shared | {"SOPClassUID": MRImageStorage, "Modality": "MR"})
        file.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 16)
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        file.PixelSpacing = spacing[1::-1].round(6).tolist()
        file.ImageOrientationPatient = (affine[:3, :2] / spacing[:2]).T.round(6).ravel().tolist()
        file.ImagePositionPatient = (affine @ [0, 0, number, 1])[:3].round(6).tolist()
        file.save_as(folder / f"{number}.dcm", enforce_file_format=True)


def outsize(command: str, folder: Path) -> None:
    print(f"$ outsize {command}", flush=True)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "outsize", *shlex.split(command)], cwd=folder, check=True)
    print(f"took {time.perf_counter() - start:.0f} s")


def main(arguments: list[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--patch", type=int, default=32, help="an even number")
    parser.add_argument("--out", type=Path, default=Path("segment_scan"), help="a new folder")
    options = parser.parse_args(arguments)
    if missing := [name for name in FILES if not (options.folder / name).is_file()]:
        parser.error(f"{options.folder} lacks {', '.join(missing)}")
    if (out := options.out).exists():
        parser.error(f"{out} exists already. Name a new folder with --out.")

    scan, labels = read(options.folder)
    band = slice(scan.shape[1] * 2 // 5, scan.shape[1] * 3 // 5)
    parts = [("train", "back", slice(band.start)), ("train", "front", slice(band.stop, None))]
    for use, name, rows in [*parts, ("valid", "band", band)]:
        for kind, volume in (("images", scan), ("labels", labels)):
            (out / use / kind).mkdir(parents=True, exist_ok=True)
            nibabel.save(volume.slicer[:, rows], out / use / kind / f"{name}.nii.gz")
    nibabel.save(scan, out / "scan.nii.gz")
    write_dicom(scan, out / "series")
    (out / "net.py").write_text(NETWORK)
    (out / "job.toml").write_text(JOB.format(steps=options.steps, patch=options.patch))

    outsize("train job.toml", out)
    for source, name in (("scan.nii.gz", "from_nifti"), ("series", "from_dicom")):
        outsize(f"apply model {source} {name}.nii.gz --argmax --preview {name}.png", out)

    nifti, dicom = (nibabel.load(out / f"from_{name}.nii.gz") for name in ("nifti", "dicom"))
    found, wanted = np.asarray(nifti.dataobj), np.asarray(labels.dataobj)
    lie_on_scan = all(np.allclose(one.affine, scan.affine, atol=1e-3) for one in (nifti, dicom))
    if not (lie_on_scan and np.array_equal(found, dicom.dataobj)):
        sys.exit("the labels from NIfTI and from DICOM differ, or do not lie on the scan.")
    print("The labels from NIfTI and from DICOM are equal, and lie where the scan lies.")
    scores = []
    for tissue, label in TISSUES.items():
        ours, theirs = found[:, band] == label, wanted[:, band] == label
        scores.append(f"{tissue} {2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()):.3f}")
    print(f"Dice on the held-out band: {', '.join(scores)}")


if __name__ == "__main__":
    main()
