import resource

import transformers

import tmask_cache as tc
from tests.processes import Job
from tests.video.videos import make_video


def peak_of_extracting(workspace, backbone):
    done = tc.extract_tokens(tc.ExtractSettings(backbone=backbone, image_size=224, fps=30), workspace)
    return done.frames_encoded, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def test_a_video_ten_times_as_long_takes_no_more_memory(tmp_path):
    """Holding the long video's pixels would take 300 MB."""
    peaks, backbone = [], str(tmp_path / "model")
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=1, patch_size=56, image_size=224
    )
    transformers.AutoModel.from_config(config).save_pretrained(backbone)
    for frames in (200, 2000):
        make_video(tmp_path / f"{frames}.mp4", frames)
        table, workspace = tmp_path / f"{frames}.csv", tmp_path / str(frames)
        rows = (f"{frames}.mp4,{start % 100},train,{start},{start + 50}\n" for start in range(0, frames, 50))
        table.write_text("video,label,part,start_frame,end_frame\n" + "".join(rows))
        tc.import_csv(table, workspace)
        encoded, peak = Job(peak_of_extracting, workspace=workspace, backbone=backbone).result()
        assert encoded == frames
        peaks.append(peak)
    assert peaks[1] < 1.1 * peaks[0]
