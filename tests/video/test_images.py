import numpy as np
import pytest
from PIL import Image

from tests.video.videos import drawn_number, ffmpeg, make_video
from tmask_cache.errors import VideoError
from tmask_cache.manifest.footage import source_files
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.pixels import Resizer, upright
from tmask_cache.video.timeline import scan


def pictures(folder, frames):
    with FrameReader(folder, scan(folder)) as reader:
        return list(reader.read(frames))


def blank(folder, *names):
    for name in names:
        Image.new("RGB", (8, 8)).save(folder / name)


@pytest.mark.parametrize("pattern", ["%d.png", "cam2_%05d.jpg", "frame %d.BMP", "%d.tiff", "%d.pgm"])
def test_numbered_images_are_a_video_at_30_fps(pattern, tmp_path):
    ffmpeg("-i", make_video(tmp_path / "source.mp4", 12), tmp_path / pattern)
    (tmp_path / f"._{pattern % 1}").write_text("a resource fork")
    assert [file.name for file in source_files(tmp_path)] == [pattern % number for number in range(1, 13)]
    assert scan(tmp_path).microseconds.tolist() == [round(number * 1e6 / 30) for number in range(12)]
    assert [drawn_number(upright(picture)) for picture in pictures(tmp_path, [1, 9, 11])] == [1, 9, 11]


@pytest.mark.parametrize("name", ["1.png", "1.tif", "1.pgm"])
def test_16_bit_grey_is_scaled_and_not_clipped(name, tmp_path):
    levels = np.arange(256).reshape(16, 16)
    Image.fromarray((levels * 257).astype(np.uint16)).save(tmp_path / name)
    assert np.abs(Resizer(16, "crop")(pictures(tmp_path, [0])[0]) - levels[..., None]).max() <= 1


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
def test_every_8_bit_mode_gives_pillows_rgb(mode, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8)).convert(mode)
    image.save(tmp_path / "1.png")
    assert np.array_equal(upright(pictures(tmp_path, [0])[0]), image.convert("RGB"))


def test_exif_orientation_is_applied(tmp_path):
    rgb = np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(rgb).save(tmp_path / "1.png", exif=exif)
    assert np.array_equal(upright(pictures(tmp_path, [0])[0]), np.rot90(rgb, -1))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ((), "holds no images"),
        (("1.png", "2.png", "preview.png"), "more than one series of images: 1.png, preview.png"),
        (("img_1.jpg", "mask_1.jpg"), "more than one series"),
        (("1.png", "01.jpg"), "two images for one frame"),
    ],
)
def test_a_folder_with_no_clear_order_is_refused(names, cause, tmp_path):
    blank(tmp_path, *names)
    with pytest.raises(VideoError, match=cause):
        scan(tmp_path)


@pytest.mark.parametrize("name", ["2.png", "2.jpg"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_an_empty_or_truncated_image_is_named(name, kept, tmp_path):
    blank(tmp_path, "1.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(tmp_path / name)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(VideoError, match=f"{name} cannot be read as an image"):
        pictures(tmp_path, [1])


def test_oversized_and_floating_point_images_are_refused(tmp_path):
    Image.new("L", (8200, 1)).save(tmp_path / "1.tif")
    with pytest.raises(VideoError, match="the limit is 8192"):
        scan(tmp_path)
    Image.new("F", (8, 8)).save(tmp_path / "1.tif")
    with pytest.raises(VideoError, match="floating-point"):
        pictures(tmp_path, [0])


def test_a_folder_that_lost_an_image_is_noticed(tmp_path):
    blank(tmp_path, "1.png", "2.png", "3.png")
    timeline = scan(tmp_path)
    (tmp_path / "2.png").unlink()
    with pytest.raises(VideoError, match="has changed"):
        FrameReader(tmp_path, timeline)


def save_stack(path, numbers, **options):
    first, *rest = (Image.new("L", (8, 8), number) for number in numbers)
    first.save(path, save_all=True, append_images=rest, **options)


def test_every_page_of_tiff_stacks_is_a_frame(tmp_path):
    for name, numbers in {"r_2.tif": range(4), "r_9.tif": [4], "r_10.tif": range(5, 12)}.items():
        save_stack(tmp_path / name, numbers)
    assert [len(scan(path).microseconds) for path in (tmp_path, tmp_path / "r_10.tif")] == [12, 7]
    assert [upright(one)[0, 0, 0] for one in pictures(tmp_path, [0, 3, 4, 5, 7, 11])] == [0, 3, 4, 5, 7, 11]
    assert [upright(one)[0, 0, 0] for one in pictures(tmp_path / "r_10.tif", [0, 6])] == [5, 11]


def test_a_tiffs_thumbnail_is_no_frame(tmp_path):
    thumbnail = Image.new("L", (4, 4))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    Image.new("L", (8, 8)).save(tmp_path / "1.tif", save_all=True, append_images=[thumbnail])
    assert len(scan(tmp_path).microseconds) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_stack_that_lacks_pages_is_refused(tmp_path, compression):
    Image.new("L", (8, 8)).save(tmp_path / "1.tif", description="ImageJ=1.54\nimages=900\n")
    with pytest.raises(VideoError, match="describes 900 images"):
        scan(tmp_path)
    save_stack(tmp_path / "1.tif", range(4), compression=compression)
    content = (tmp_path / "1.tif").read_bytes()
    for kept in range(len(content) // 2, len(content) - 30):
        (tmp_path / "1.tif").write_bytes(content[:kept])
        with pytest.raises(VideoError, match="cannot be read"):
            pictures(tmp_path, range(len(scan(tmp_path).microseconds)))


def test_optical_flow_beside_the_frames_is_passed_over(tmp_path):
    blank(tmp_path, *(f"{series}_{number:05}.jpg" for series in ("img", "flow_x", "flow_y") for number in (1, 2)))
    assert [file.name for file in source_files(tmp_path)] == ["img_00001.jpg", "img_00002.jpg"]
