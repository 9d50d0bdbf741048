"""A `File` option takes effect, or raises for a format that does not support it."""

import ast
import inspect
from dataclasses import fields

import h5py
import numpy as np
import pandas as pd
import pyreadstat
import pytest
import scipy.io
import scipy.sparse as sp
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import eigenaxis as ea
from eigenaxis.cli import main
from eigenaxis.io.options import scan_paths

DATA = np.random.default_rng(0).normal(size=(12, 3)).round(3)
FRAME = pd.DataFrame(DATA, columns=["mass", "span", "tilt"])
OPTIONS = {
    "sep": ";",
    "decimal": ",",
    "na": "refused",
    "encoding": "cp1252",
    "skip": 0,
    "header": True,
    "sheet": 1,
    "dataset": "emb",
    "skip_lines": [2],
    "keep_lines": [2],
    "quotes": False,
}
LAYOUT = {"na", "decimal", "header", "skip", "skip_lines", "keep_lines"}


def write_hdf5(path):
    with h5py.File(path, "w") as store:
        store["emb"] = DATA


FORMATS = {
    "t.csv": (FRAME.to_csv, LAYOUT | {"sep", "quotes", "encoding"}),
    "t.xlsx": (FRAME.to_excel, LAYOUT | {"sheet"}),
    "t.parquet": (FRAME.to_parquet, set()),
    "t.feather": (FRAME.to_feather, set()),
    "t.npy": (lambda path: np.save(path, DATA), set()),
    "dense.npz": (lambda path: np.savez(path, emb=DATA), {"dataset"}),
    "sparse.npz": (lambda path: sp.save_npz(path, sp.csr_array(DATA)), set()),
    "t.mtx": (lambda path: scipy.io.mmwrite(path, DATA), set()),
    "t.mat": (lambda path: scipy.io.savemat(path, {"emb": DATA}), {"dataset"}),
    "t.h5": (write_hdf5, {"dataset"}),
    "t.sav": (lambda path: pyreadstat.write_sav(FRAME, path), {"na", "encoding"}),
    "t.dta": (lambda path: pyreadstat.write_dta(FRAME, path), {"na", "encoding"}),
    "t.xpt": (lambda path: pyreadstat.write_xport(FRAME, path), {"na", "encoding"}),
}


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("name", FORMATS)
def test_unsupported_option_raises(tmp_path, name):
    write, supported = FORMATS[name]
    write(path := tmp_path / name)
    for option in OPTIONS.keys() - supported:
        with pytest.raises(ea.OptionError, match=rf'{option}=.* does not apply .*{name}". Remove'):
            ea.fit(ea.File(path, **{option: OPTIONS[option]}))
    assert_allclose(ea.fit(path).mean, DATA.mean(axis=0))


@pytest.mark.parametrize("name", FORMATS)
def test_supported_option_is_accepted(tmp_path, name):
    write, supported = FORMATS[name]
    write(path := tmp_path / name)
    options = {option: OPTIONS[option] for option in supported - {"sep", "decimal", "skip_lines"}}
    code = str(DATA[4, 1])
    model = ea.fit(ea.File(path, **options | {"na": code}), missing="drop")
    assert_allclose(model.mean, np.delete(DATA, 4, axis=0).mean(axis=0))


@pytest.mark.parametrize("option", sorted(OPTIONS.keys() - {"encoding"} | {"transpose", "numeric"}))
def test_table_option_raises_for_plink(tmp_path, option):
    value = (OPTIONS | {"transpose": True, "numeric": "rs1", "na": -9})[option]
    with pytest.raises(ea.OptionError, match=f"{option}=.* does not apply"):
        ea.fit(ea.File(tmp_path / "t.bed", **{option: value}))


def test_zero_as_missing_code_raises_for_sparse_data(tmp_path):
    sp.save_npz(path := tmp_path / "t.npz", sp.csr_array(DATA.clip(0)))
    with pytest.raises(ea.OptionError, match=r'na="0".* sparse'):
        ea.fit(ea.File(path, na=0), missing="mean")


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_missing_code_applies_to_supplementary_column(tmp_path, name):
    frame = FRAME.assign(age=[-999, *range(31, 42)])
    getattr(frame, f"to_{name[2:]}")(path := tmp_path / name, index=False)
    analysis = ea.analyze(ea.File(path, na=-999), 2, supplementary=["age"])
    assert_array_equal(analysis.rows.labels["age"], [np.nan, *range(31, 42)])


def test_encoding_overrides_stata_declaration(tmp_path):
    FRAME.assign(site="X").to_stata(path := tmp_path / "t.dta", write_index=False, version=114)
    path.write_bytes(path.read_bytes().replace(b"mass", "вес".encode("cp1251") + b"\0"))
    assert ea.fit(ea.File(path, encoding="cp1251")).features == ("вес", "span", "tilt")


def test_flag_applies_only_to_supporting_inputs(tmp_path):
    FRAME.to_csv(text := tmp_path / "a.csv", sep="!", index=False)
    FRAME.to_parquet(parquet := tmp_path / "b.parquet")
    model = tmp_path / "model.npz"
    assert run_cli("fit", text, parquet, "--sep", "!", "--na", "x", "--model", model).exit_code == 0
    assert ea.load(model).n_samples == 24
    assert run_cli("monitor", parquet, text, "--sep", "!", "-k", 1).exit_code == 0
    result = run_cli("fit", text, parquet, "--sep", "!", "--dataset", "emb")
    assert result.exit_code and "--dataset emb does not apply" in result.stderr


def test_encoding_flag_can_apply_to_sample_sheet_only(tmp_path):
    names = [f"é{row}" for row in range(12)]
    FRAME.assign(name=names).to_parquet(data := tmp_path / "t.parquet")
    sheet = pd.DataFrame({"name": names, "site": ["Sète", "Orléans"] * 6})
    sheet.to_csv(text := tmp_path / "sheet.csv", index=False, encoding="cp1252")
    sheet.to_parquet(parquet := tmp_path / "sheet.parquet")
    assert run_cli("fit", data, "--samples", text, "--encoding", "cp1252").exit_code == 0
    assert run_cli("fit", data, "--samples", parquet).exit_code == 0
    result = run_cli("fit", data, "--samples", parquet, "--encoding", "cp1252")
    assert result.exit_code and "--encoding cp1252 does not apply" in result.stderr


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.xlsx"])
@pytest.mark.parametrize("option", ["skip_lines", "keep_lines"])
def test_line_number_out_of_range_raises(tmp_path, name, option):
    (FRAME.to_excel if name == "t.xlsx" else FRAME.to_csv)(path := tmp_path / name, index=False)
    with pytest.raises(ea.OptionError, match=rf"{option}=\[14\].* is past the end"):
        ea.fit(ea.File(path, **{option: [3, 14]}))
    expected = DATA[:-1] if option == "skip_lines" else DATA
    assert_allclose(ea.fit(ea.File(path, **{option: "13-99"})).mean, expected.mean(axis=0))


def test_skip_lines_accepts_unterminated_last_line_of_any_part(tmp_path):
    FRAME[:4].to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "b.csv").write_text(FRAME[4:].to_csv(index=False).rstrip())
    assert_allclose(ea.fit(ea.File(tmp_path, skip_lines=[9])).mean, DATA[:-1].mean(axis=0))


def test_typed_constructor_declares_every_field():
    declaration = next(
        node
        for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(scan_paths))))
        if isinstance(node, ast.FunctionDef) and node.name == "__init__"
    ).args
    defaults = map(ast.literal_eval, declaration.kw_defaults)
    declared = dict(zip((node.arg for node in declaration.kwonlyargs), defaults, strict=True))
    assert declared == {field.name: field.default for field in fields(ea.File) if field.kw_only}
