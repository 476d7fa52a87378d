import pytest

from model_store.common.errors import UserError
from model_store.common.input_files import files_within, find_files


@pytest.mark.parametrize(
    "name", ["../outside.csv", "{outside}", "link.csv", "*.csv", ".", "absent.csv", "a\0"]
)
def test_a_job_reads_only_inside_the_data_folder(name, tmp_path):
    folder, outside = tmp_path / "data", tmp_path / "outside.csv"
    folder.mkdir()
    outside.touch()
    (folder / "link.csv").symlink_to(outside)
    (folder / "inside.csv").touch()
    assert files_within(folder, ["in*.csv"]) == [folder / "inside.csv"]
    with pytest.raises(UserError, match="no file inside"):
        files_within(folder, [name.format(outside=outside)])


def test_folders_and_globs(tmp_path):
    for name in ("b.csv", "a.csv", "_SUCCESS", ".a.crc"):
        (tmp_path / name).touch()
    both = [tmp_path / "a.csv", tmp_path / "b.csv"]
    assert find_files([tmp_path]) == find_files([tmp_path / "*.csv", both[0]]) == both
    with pytest.raises(UserError, match="No file found"):
        find_files([tmp_path / "c.csv"])
