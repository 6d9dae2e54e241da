import io
import pickle
import struct

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image

from outsize.errors import DataError
from outsize.feed import CaffeLMDB, Feed

PIXELS = np.arange(24, dtype=np.uint8).reshape(3, 2, 4)
# Protobuf's wire format, spelt out: channels 3, height 2, width 4.
SHAPE = b"\x08\x03\x10\x02\x18\x04"


def data(raw):
    assert len(raw) < 128
    return b"\x22" + bytes([len(raw)]) + raw


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return data(file.getvalue()) + b"\x38\x01"


def write(path, records):
    with (
        lmdb.open(str(path), lock=False, sync=False) as database,
        database.begin(write=True) as put,
    ):
        for at, record in reversed(list(enumerate(records))):
            put.put(b"%02d" % at + b"_" * at, record + bytes([0x28, at]))
    return path


def test_raw_float_and_encoded_records_give_caffe_s_values(tmp_path):
    floats = b"".join(b"\x35" + struct.pack("<f", value / 2) for value in PIXELS.flat)
    rgb = PIXELS[::-1].transpose(1, 2, 0)
    write(
        tmp_path, [SHAPE + data(PIXELS.tobytes()), SHAPE + floats, encoded(rgb), encoded(PIXELS[0])]
    )
    dataset = CaffeLMDB(tmp_path)
    expected = [PIXELS, PIXELS / 2, PIXELS, PIXELS[:1]]
    for at, (image, label) in enumerate(pickle.loads(pickle.dumps(dataset))):
        assert (image.dtype, image.tolist(), label) == (torch.float32, expected[at].tolist(), at)
    assert at == 3

    again = CaffeLMDB(tmp_path / "data.mdb", torch.sum)
    sums = torch.cat([images for images, _ in Feed(again, 3, readers=2)])
    assert sums.tolist() == [pixels.sum() for pixels in expected]
    assert [path.name for path in tmp_path.iterdir()] == ["data.mdb"]  # and no lock


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (b"\xff" * 20, "is not a Caffe Datum"),
        (SHAPE + data(b"abc"), r"has 3 values for the shape \(3, 2, 4\)"),
        (data(b"abc") + b"\x38\x01", "cannot be read as an image"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, cause):
    with pytest.raises(DataError, match=f'sample 0: .*key "00" .*{cause}'):
        list(Feed(CaffeLMDB(write(tmp_path, [record])), 1))


def test_a_database_that_is_absent_cut_or_of_another_kind_is_named(tmp_path):
    (tmp_path / "CURRENT").touch()
    with pytest.raises(DataError, match=r"data\.mdb does not exist\. This is a LevelDB"):
        CaffeLMDB(tmp_path)
    whole = (write(tmp_path, [bytes(9000)] * 9) / "data.mdb").read_bytes()
    for name, content in {
        "cut": whole[: len(whole) // 2],
        "text": b"x" * 9000,
        "none": b"",
    }.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match=f"{name} cannot be read as LMDB"):
            CaffeLMDB(tmp_path / name)


def test_a_database_that_caffe_s_tools_wrote(real_data):
    dataset = CaffeLMDB(real_data / "caffe-lmdb")
    ((images, labels),) = Feed(dataset, 400, readers=1)
    assert (images.shape, labels.shape) == ((380, 3, 32, 32), (380,))
    file = (real_data / "caffe-lmdb/data.mdb").read_bytes()
    assert all(image.byte().numpy().tobytes() in file for image in images[::38])
    assert len(images.unique(dim=0)) > 190
