"""Every file is found once: in archives, through symbolic links, and in object stores."""

import gzip
import io
import shutil
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dist_logreg import train
from dist_logreg.io.files import find_files
from tests.io.support import read_rows
from tests.table_support import assert_same_model, make_customers

pytestmark = pytest.mark.usefixtures("working_directory")


def write_file(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"x,y\n{value},a\n")


def read_values(path):
    return [int(row[0]) for row in read_rows(path)]


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "xztar"])
def test_every_member_is_read(archive_format):
    for path, value in ("part.10", 3), ("part.2", 2), ("__MACOSX/part.2", 0), (".notes", 0):
        write_file(f"source/{path}", value)
    Path("source/_SUCCESS").touch()
    Path("source/a.csv.gz").write_bytes(gzip.compress(b"x,y\n1,a\n"))
    write_file("inner/a.csv", 4)
    write_file("inner/b.csv", 5)
    shutil.make_archive("source/zipped", "zip", "inner")
    archive = shutil.make_archive("archives/data", archive_format, "source")
    assert read_values(archive) == read_values("archives") == [1, 2, 3, 4, 5]


@pytest.mark.usefixtures("backend")
def test_model_from_an_archive_of_partitions():
    frame = make_customers()
    frame.to_parquet("table", partition_cols=["plan"])
    shutil.make_archive("data", "zip", "table")
    assert_same_model(train("data.zip", "left", tol=1e-10), train(frame, "left", tol=1e-10))
    with pytest.raises(ValueError, match="would overwrite the data"):
        train("data.zip", "left", report="data.zip")


def test_tar_url_is_read_by_several_threads():
    for value in range(8):
        Path("source").mkdir(exist_ok=True)
        Path(f"source/{value}.csv").write_text(f"{value}\n" * 20_000)
    shutil.make_archive("data", "tar", "source")

    def read_lines(file):
        with file.open_stream() as stream:
            return list(stream)

    with ThreadPoolExecutor(4) as pool:
        inspected_file = list(pool.map(read_lines, find_files(["tar://**/*.csv::data.tar"], None)))
    assert inspected_file == [[b"%d\n" % value] * 20_000 for value in range(8)]


def test_tar_member_appended_again_replaces_the_first():
    with tarfile.open("data.tar", "w") as archive:
        for value in 1, 2:
            write_file("a.csv", value)
            archive.add("a.csv")
    assert read_values("data.tar") == [2]


def test_truncated_archive_is_an_error():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", "x,y\n1,a\n")
    Path("data.zip").write_bytes(content.getvalue()[:-30])
    with pytest.raises(OSError, match=r"cannot read data\.zip"):
        read_rows("data.zip")


@pytest.mark.parametrize(
    "pattern", ["data", "data/*", "data/*/*.csv", "data/**/*.csv", "data/**", "d*/*/part.csv"]
)
def test_symbolic_links_are_followed_once(pattern):
    write_file("data/a/part.csv", 1)
    write_file("outside/part.csv", 2)
    Path("data/b").symlink_to("../outside")
    Path("data/latest").symlink_to("a")
    Path("data/a/cycle").symlink_to("..")
    assert read_values(pattern) == [1, 2]


class CachedListingFileSystem(MemoryFileSystem):
    """Caches its listings until they are invalidated, as s3fs does."""

    protocol = "cachedlisting"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("cachedlisting://"))

    def ls(self, path, detail=True, **options):
        if path not in self.dircache:
            self.dircache[path] = super().ls(path, detail=True)
        return [info if detail else info["name"] for info in self.dircache[path]]

    def find(self, *arguments, **options):
        return fsspec.AbstractFileSystem.find(self, *arguments, **options)

    def invalidate_cache(self, path=None):
        if path is None:
            self.dircache.clear()


@pytest.mark.parametrize("pattern", ["", "/*.csv"])
def test_upload_after_a_cached_listing(working_directory, pattern):
    fsspec.register_implementation("cachedlisting", CachedListingFileSystem, clobber=True)
    for value in 1, 2:
        fsspec.filesystem("memory").pipe(
            f"/{working_directory.name}/{value}.csv", b"x,y\n%d,a\n" % value
        )
        assert read_values(f"cachedlisting://{working_directory.name}{pattern}") == [1, 2][:value]


def test_files_are_ordered_by_number_and_then_by_code_point():
    names = ["city=Paris/part.2", "city=Paris/part.10", "city=Zug/part.1", "city=Évry/part.1"]
    for value, name in enumerate(names):
        write_file(f"data/{name}", value)
    assert read_values("data") == [0, 1, 2, 3]
