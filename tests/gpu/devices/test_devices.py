import pytest
import torch

from outsize.devices import choice, state
from outsize.devices.lists import parse_gpus
from outsize.devices.transfers import link
from outsize.errors import ArgumentError, UnsupportedError


@pytest.mark.parametrize(
    ("given", "numbers"), [("0,1, 3", (0, 1, 3)), (2, (2,)), ([1, 0], (1, 0)), (" ALL", None)]
)
def test_lists_of_gpus(given, numbers):
    assert parse_gpus(given) == numbers


@pytest.mark.parametrize("given", ["", "0,", "-1", "cuda:0", [], True, 0.5, "0,0"])
def test_a_wrong_list_is_echoed(given):
    with pytest.raises(ArgumentError) as caught:
        parse_gpus(given)
    assert repr(given) in str(caught.value)


def test_devices_by_any_name(gpu, gpu_count):
    assert [choice.checked(name) for name in (0, gpu, gpu.type, str(gpu))] == [gpu] * 4
    assert choice.checked(None) == choice.checked("cpu") == torch.device("cpu")
    assert [device.index for device in choice.gpus("all")] == list(range(gpu_count))


def test_a_device_that_is_not_there(gpu_count):
    with pytest.raises(ArgumentError, match=f"GPU {gpu_count} does not exist: torch finds"):
        choice.gpus(f"0,{gpu_count}")
    with pytest.raises(ArgumentError, match="'gpu' is not a device"):
        choice.checked("gpu")
    with pytest.raises(UnsupportedError, match="mps"):
        choice.checked("mps")


def test_a_round_trip_keeps_values_and_layout(gpu):
    source = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    expected = source * 2
    arrival = link(gpu).up(source)
    source.zero_()
    back = link(gpu).down(arrival.get() * 2).get()
    assert torch.equal(back, expected)
    assert back.is_pinned()
    assert back.stride() == expected.stride()


def test_the_generator_is_restored(gpu):
    saved = state.generator_state(gpu)
    first = torch.rand(4, device=gpu)
    state.set_generator_state(gpu, saved)
    assert torch.equal(torch.rand(4, device=gpu), first)


def test_tf32_is_off_only_for_the_block(gpu):
    before = torch.backends.cudnn.conv.fp32_precision
    image, kernel = torch.randn(1, 64, 32, 32), torch.randn(64, 64, 3, 3)
    with state.exact_float32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert not torch.backends.cudnn.allow_tf32
        found = torch.conv2d(image.to(gpu), kernel.to(gpu)).cpu()
    assert torch.backends.cudnn.conv.fp32_precision == before
    assert torch.backends.cudnn.allow_tf32
    assert (found - torch.conv2d(image.double(), kernel.double())).abs().max() < 1e-3
