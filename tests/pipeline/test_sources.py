"""However the same rows are stored, they give the same fit."""

import decimal
import re
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import passglm
from support import SHARED, assert_same_estimates, logistic, needs_shared, refusal, write


@pytest.fixture
def lake(frame, tmp_path):
    for number, start in enumerate(range(0, len(frame), 500)):
        write(frame[start : start + 500], tmp_path / "lake" / f"part-{number}.parquet", row_group_size=170)
    return tmp_path / "lake"


def test_every_kind_of_source(frame, lake):
    files = sorted(lake.iterdir())
    for source in (
        lake,
        str(lake),
        f"{lake}/*.parquet",
        f"{lake.parent}/**/*",
        files,
        [lake, files[0]],
        pa.table(frame),
    ):
        assert_same_estimates(logistic(source), logistic(frame))


def test_what_writers_leave_behind_is_passed_over(frame, lake):
    for name in ("_temporary/0/part-9.parquet", ".part-0.parquet.crc", "part-8.parquet.tmp", "_metadata"):
        write(frame, lake / name)
    (lake / "_SUCCESS").touch()
    (lake / "empty.parquet").touch()
    (lake / "README.md").write_text("notes")
    write(frame[:0], lake / "no-rows.parquet")
    (lake / "part-1.parquet").rename(lake / "000001_0")
    for source in (lake, f"{lake}/*"):
        assert logistic(source).rows == len(frame)


def test_types_and_column_order_may_differ_between_files(frame, tmp_path):
    frame["b"] = frame["b"].round()
    first, second, third = frame[:700], frame[700:1400], frame[1400:]
    write(first.astype({"b": "int8", "y": bool, "g": "category"}), tmp_path / "0.parquet")
    write(second[second.columns[::-1]].assign(extra=[[1]] * 700), tmp_path / "1.parquet", use_dictionary=False,
          column_encoding={"g": "DELTA_BYTE_ARRAY"})  # fmt: skip
    write(third.assign(b=[decimal.Decimal(value) for value in third["b"]]), tmp_path / "2.parquet")
    assert_same_estimates(logistic(tmp_path), logistic(frame))


@pytest.mark.parametrize(
    "types",
    [
        {"y": "boolean", "a": "Float64", "g": "string"},
        {"y": "uint8", "g": object},
        {"y": "int64[pyarrow]", "a": "double[pyarrow]", "g": "category"},
    ],
)
def test_pandas_types(frame, types):
    assert_same_estimates(logistic(frame.astype(types)), logistic(frame))


def test_sliced_and_chunked_tables(frame):
    table = pa.concat_tables([pa.table(frame[:900]).slice(3), pa.table(frame[900:].reset_index(drop=True))])
    assert_same_estimates(logistic(table), logistic(frame[3:]))


def test_dot_leaves_out_a_pandas_index(frame, tmp_path):
    frame.sample(frac=1, random_state=0).to_parquet(tmp_path / "shuffled.parquet")
    assert_same_estimates(logistic(tmp_path, "y ~ ."), logistic(frame))


def test_nulls_and_nans_are_dropped_and_counted_by_column(frame, tmp_path):
    index = np.arange(len(frame))
    columns = {
        "y": pa.array(frame["y"], mask=index < 10),
        "a": pa.array(np.where((index >= 5) & (index < 30), np.nan, frame["a"])),
        "b": pa.array(frame["b"], mask=index == 100),
        "g": pa.array(frame["g"].to_numpy(), mask=(index == 200) | (index == 201)),
        "unused": pa.nulls(len(frame)),
    }
    fit = logistic(write(columns, tmp_path / "data.parquet"))
    assert fit.dropped == {"missing": {"y": 10, "a": 20, "b": 1, "g": 2}}
    assert fit.rows == len(frame) - 33
    assert_same_estimates(fit, logistic(frame.drop([*range(30), 100, 200, 201])))


def test_a_file_whose_column_is_all_null(frame, lake):
    write(frame.assign(g=None), lake / "untyped.parquet")
    write(frame.assign(a=None), lake / "untyped-too.parquet")
    fit = logistic(lake, allow_missing=True)
    assert fit.dropped == {"missing": {"a": len(frame), "g": len(frame)}}
    assert_same_estimates(fit, logistic(frame))


def test_usable_rows_that_the_sample_does_not_reach(frame, tmp_path):
    padded = pd.concat([frame.assign(a=np.nan)] * 20 + [frame])
    fit = logistic(write(padded, tmp_path / "data.parquet"), witnesses=1_000, allow_missing=True)
    assert_same_estimates(fit, logistic(frame), sd=0.02)


@pytest.mark.parametrize(
    ("labels", "names", "kind"),
    [
        (["1", "2", "-10"], ["k"], "integer"),
        (["7", "007", "8"], ["k[T.7]", "k[T.8]"], "text"),
        (["1", "2", "2.5"], ["k[T.2]", "k[T.2.5]"], "text"),
        (["a", "b%20c", "d%2Fe"], ["k[T.b c]", "k[T.d/e]"], "text"),
        (["1", "2", "__HIVE_DEFAULT_PARTITION__"], ["k"], "integer"),
    ],
)
def test_hive_columns(frame, labels, names, kind, tmp_path):
    for label in labels:
        write(frame, tmp_path / f"k={label}" / "part.parquet")
    fit = logistic(tmp_path, "y ~ k")
    assert fit.names == ["Intercept", *names]
    assert fit.to_dict()["design"]["partitions"] == {"k": kind}
    assert fit.dropped == ({"missing": {"k": len(frame)}} if "HIVE" in labels[-1] else {})


def test_a_lake_partitioned_by_pandas(frame, tmp_path):
    frame.to_parquet(tmp_path / "lake", partition_cols=["g", "y"])
    assert_same_estimates(logistic(tmp_path / "lake"), logistic(frame))


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/00000.json", "Delta Lake"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_a_table_is_never_read_as_plain_parquet(frame, marker, name, tmp_path):
    file = write(frame, tmp_path / "table" / "data" / "part.parquet")
    (tmp_path / "table" / marker).parent.mkdir()
    (tmp_path / "table" / marker).write_text("{}")
    for source in (tmp_path, file.parent, file, f"{tmp_path}/**/*.parquet"):
        assert name in refusal(source)


def test_a_file_replaced_in_mid_job_is_not_mixed_with_its_old_version(frame, lake, monkeypatch):
    from passglm.driver.job import Job

    start = Job.start

    def start_then_replace(job):
        started = start(job)
        write(frame, lake / "part-2.parquet")
        return started

    monkeypatch.setattr(Job, "start", start_then_replace)
    with pytest.raises(passglm.TransientError, match=r"part-2\.parquet changed while the job was running"):
        logistic(lake, witnesses=1_000)


def _outside_files():
    return sorted(path.name for path in (SHARED / "parquet-testing").glob("*.parquet"))


@needs_shared
@pytest.mark.parametrize("name", _outside_files())
def test_files_of_other_writers_give_pyarrows_values(name, tmp_path):
    path = shutil.copy(SHARED / "parquet-testing" / name, tmp_path)
    table, checked = pq.read_table(path), 0
    for column in table.column_names[:12]:
        kind, values = table[column].type, table[column].drop_null()
        if not len(values):
            assert "No row is left" in refusal(path, f"I(`{column}` == '') ~ 1", "gaussian")
            continue
        if pa.types.is_string(kind) or pa.types.is_binary(kind):
            label = values[0].cast(pa.string()).as_py()
            response, numbers = f"I(`{column}` == {label!r})", np.array(values.cast(pa.string())) == label
        elif pa.types.is_nested(kind) or pa.types.is_temporal(kind) or pa.types.is_fixed_size_binary(kind):
            if not pa.types.is_decimal(kind):
                assert re.search("has the type|a time|holds lists", refusal(path, f"`{column}` ~ 1", "gaussian"))
                continue
            response, numbers = f"`{column}`", values.cast(pa.float64()).to_numpy()
        else:
            response, numbers = f"`{column}`", np.array(values.to_pylist(), float)
        numbers = numbers[~np.isnan(numbers)].astype(float)
        checked += 1
        if np.ptp(numbers) == 0:
            assert "constant" in refusal(path, f"{response} ~ 1", "gaussian")
            continue
        fit = passglm.fit(f"{response} ~ 1", path, family="gaussian", prior="flat")
        assert fit.rows == len(numbers)
        assert fit.coefficients["mode"].item() == pytest.approx(numbers.mean(), abs=1e-9 * np.abs(numbers).max())
    assert checked
